"""Sample, mutate and cross genomes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, pairwise
from random import Random
from typing import Any

from deap import tools

from menndl.genome.genes import STAGE, Gene, Genome, Setting, Training
from menndl.genome.layers import CUSTOM_LAYERS, LAYER_TYPES
from menndl.genome.repair import repair
from menndl.genome.space import OPTIONAL, SEARCHED_TRAINING, Problem, SearchSpace, neighbour
from menndl.support.deap_random import drawing_from

Mutation = Callable[[Genome, SearchSpace, Random], Genome]
_DEEPEST_FOUNDER = 8
# How often a random genome turns an optional setting on.
_OPTIONAL_CHANCE = 0.25
# Larger layers are reached by mutation and scaling. Drawn at random, they would only be shrunk again.
_MOST_DRAWN = {"channels": 512, "blocks": 2}


def random_gene(kind: str, gene_id: int, space: SearchSpace, rng: Random, **fixed: Setting) -> Gene:
    def draw(name: str) -> Setting:
        choices = space.choices(name)
        return rng.choice(
            [each for each in choices if each <= _MOST_DRAWN[name]] or choices[:1] if name in _MOST_DRAWN else choices
        )

    return Gene(gene_id, kind, {name: draw(name) for name in LAYER_TYPES[kind].settings} | fixed)


def random_genome(problem: Problem, rng: Random) -> Genome:
    space, ids = problem.space, count()
    depth = rng.randint(
        space.min_convolutions,
        max(space.min_convolutions, min(space.max_convolutions or _DEEPEST_FOUNDER, _DEEPEST_FOUNDER)),
    )
    halvings = max(0, round(math.log2(problem.side(problem.shrink) / rng.choice((2, 4, 8)))))
    halved_after = rng.choices(range(depth), k=halvings)

    def maybe(**chances: float) -> Iterator[Gene]:
        return (random_gene(kind, next(ids), space, rng) for kind, chance in chances.items() if rng.random() < chance)

    def draw(setting: str) -> Any:
        if setting in OPTIONAL and not (space.has(setting) and rng.random() < _OPTIONAL_CHANCE):
            return OPTIONAL[setting]
        return rng.choice(space.choices(setting))

    features = list(maybe(whiten=0.2))
    for position in range(depth):
        pools = halved_after.count(position)
        strided = pools > 0 and rng.random() < 0.25
        features += maybe(residual=0.2 if position else 0)
        features.append(random_gene("conv", next(ids), space, rng, stride=1 + strided, dilation=draw("dilation")))
        features += (random_gene("pool", next(ids), space, rng) for _ in range(pools - strided))
        features += maybe(norm=0.8, activation=0.95, dropout=0.1)
        features += maybe(**{kind: 0.3 for kind in space.layers if kind in CUSTOM_LAYERS})
        features += maybe(**{"squeeze_excite": 0.1} if space.allows("squeeze_excite") else {})
        if space.allows(STAGE) and rng.random() < 0.2:
            features.append(random_gene(STAGE, next(ids), space, rng, stride=1))
    head = list(maybe(dropout=0.2))
    for _ in range(rng.randint(0, min(space.max_dense, 2))):
        head += maybe(dense=1, norm=0.3, activation=0.95, dropout=0.3)
    training = Training(**{name: draw(name) for name in SEARCHED_TRAINING})
    readout = rng.choice(space.readout)
    return repair(Genome(tuple(features), readout, tuple(head), training, draw("padding"), problem.shrink), problem)


def _inserted(genes: tuple[Gene, ...], position: int, *new: Gene) -> tuple[Gene, ...]:
    return (*genes[:position], *new, *genes[position:])


def _random_block(genome: Genome, rng: Random) -> tuple[int, int]:
    """Pick a single convolution, and return its position and that of the next convolution or stage."""
    starts = [position for position, gene in enumerate(genome.features) if gene.convolutions]
    blocks = pairwise([*starts, len(genome.features)])
    return rng.choice([block for block in blocks if genome.features[block[0]].kind == "conv"])


def change_layer(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    gene, setting = rng.choice([(gene, setting) for gene in genome.genes for setting in gene.settings])
    return genome.with_gene(gene.having(**{setting: neighbour(setting, gene.settings[setting], space, rng)}))


def change_width(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    gene = rng.choice([gene for gene in genome.features if gene.convolutions])
    return genome.with_gene(gene.having(channels=neighbour("channels", gene.settings["channels"], space, rng)))


def change_training(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    value = getattr(genome.training, setting := rng.choice(list(filter(space.has, SEARCHED_TRAINING))))
    return replace(genome, training=replace(genome.training, **{setting: neighbour(setting, value, space, rng)}))


def change_readout(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    return replace(genome, readout=neighbour("readout", genome.readout, space, rng))


def add_layer(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    kind = rng.choice([kind for kind in LAYER_TYPES if space.allows(kind)])
    gene, layer = random_gene(kind, genome.next_id(), space, rng), LAYER_TYPES[kind]
    if layer.in_head and (not layer.in_features or rng.random() < 0.3):
        return replace(genome, head=_inserted(genome.head, rng.randint(0, len(genome.head)), gene))
    position = 0 if kind == "whiten" else rng.randint(1, len(genome.features))
    return replace(genome, features=_inserted(genome.features, position, gene))


def remove_layer(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    return genome.without(rng.choice(genome.genes))


def add_block(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    """Add a normalised, activated convolution after an existing block, and as wide as it."""
    start, end = _random_block(genome, rng)
    block = (
        genome.features[start].having(kernel=3, stride=1),
        Gene(0, "norm", {"norm": "batch"}),
        Gene(0, "activation", {"activation": "relu"}),
    )
    numbered = (replace(gene, id=genome.next_id() + offset) for offset, gene in enumerate(block))
    return replace(genome, features=_inserted(genome.features, end, *numbered))


def remove_block(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    """Remove a convolution with what follows it, but for the pooling that later layers count on."""
    start, end = _random_block(genome, rng)
    return genome.without(*(gene for gene in genome.features[start:end] if gene.kind != "pool"))


def change_dilation(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    gene = rng.choice([gene for gene in genome.features if gene.convolutions])
    return genome.with_gene(gene.having(dilation=neighbour("dilation", gene.settings.get("dilation", 1), space, rng)))


def change_padding(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    return replace(genome, padding=neighbour("padding", genome.padding, space, rng))


def change_shrink(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    return replace(genome, shrink=neighbour("shrink", genome.shrink, space, rng))


def change_throughout(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    """Give every layer another activation or kernel, which does more than changing one and so shows through noise."""
    setting = rng.choice(("activation", "kernel"))
    value = rng.choice([each for each in space.choices(setting) if each != 1] or [1])
    return replace(
        genome,
        features=tuple(
            gene.having(**{setting: value}) if setting in gene.settings else gene for gene in genome.features
        ),
    )


def add_stage(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    """Add one block of any type after a convolution, as wide as it, and half of the time in its place."""
    start, end = _random_block(genome, rng)
    convolution = genome.features[start]
    alike = {"channels": convolution.settings["channels"], "kernel": 3, "stride": 1, "blocks": 1}
    stage = random_gene(STAGE, genome.next_id(), space, rng, **alike)
    replaced = [gene for gene in genome.features[start:end] if gene.kind in ("conv", "norm", "activation")]
    grown = replace(genome, features=_inserted(genome.features, end, stage))
    return grown.without(*replaced) if convolution.settings["stride"] == 1 and rng.random() < 0.5 else grown


def mutations_in(space: SearchSpace) -> dict[Mutation, float]:
    """Weigh the mutations that can do anything in this space."""
    stages = space.allows(STAGE)
    optional: dict[Mutation, float] = {
        change_dilation: 1.5 * space.has("dilation"),
        change_padding: 0.7 * space.has("padding"),
        change_shrink: 0.7 * space.has("shrink"),
        change_throughout: 0.7 * stages,
        add_stage: 0.7 * stages,
    }
    return {each: weight for each, weight in (MUTATIONS | optional).items() if weight}


MUTATIONS: dict[Mutation, float] = {
    change_layer: 2,
    change_width: 2,
    change_training: 4,
    change_readout: 0.5,
    add_layer: 1.5,
    remove_layer: 1,
    add_block: 1,
    remove_block: 1,
}


def crossover(first: Genome, second: Genome, rng: Random) -> Genome:
    """Join the first parent's early stages to the second's later ones. Each setting comes from either."""
    ids = count(first.next_id())
    features, head = (
        tuple(replace(gene, id=next(ids)) for gene in section) for section in (second.features, second.head)
    )
    stages, other_stages = by_resolution(first.features), by_resolution(features)
    with drawing_from(rng):
        # cxOnePoint raises on a single stage.
        if min(len(stages), len(other_stages)) > 1:
            stages, _ = tools.cxOnePoint(stages, other_stages)
        settings, _ = tools.cxUniform(*(list(vars(parent.training).values()) for parent in (first, second)), 0.5)
    features, training = tuple(gene for stage in stages for gene in stage), Training(*settings)
    return Genome(features, second.readout, head, training, first.padding, first.shrink)


def by_resolution(features: tuple[Gene, ...]) -> list[list[Gene]]:
    """Cut before the first convolution at each new resolution, so that a child's halves fit one another."""
    stages: list[list[Gene]] = [[]]
    halved = False
    for gene in features:
        if halved and gene.kind in ("conv", "residual", STAGE):
            stages.append([])
            halved = False
        stages[-1].append(gene)
        halved |= gene.kind == "pool" or gene.settings.get("stride", 1) != 1
    return stages
