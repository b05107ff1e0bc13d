"""Sample, mutate and cross genomes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from itertools import count, pairwise
from random import Random
from typing import Any

from deap import tools

from menndl.genome.expression import CUSTOM_LAYERS, LAYER_TYPES
from menndl.genome.genes import Gene, Genome, Setting, Training
from menndl.genome.repair import repair
from menndl.genome.space import Problem, SearchSpace
from menndl.support.deap_random import drawing_from

_DEEPEST_FOUNDER = 8


def random_gene(kind: str, gene_id: int, space: SearchSpace, rng: Random, **fixed: Setting) -> Gene:
    return Gene(gene_id, kind, {name: rng.choice(space.choices(name)) for name in LAYER_TYPES[kind].settings} | fixed)


def random_genome(problem: Problem, rng: Random) -> Genome:
    space, ids = problem.space, count()
    depth = rng.randint(
        space.min_convolutions, max(space.min_convolutions, min(space.max_convolutions, _DEEPEST_FOUNDER))
    )
    halvings = max(0, round(math.log2(max(problem.image_shape[1:]) / rng.choice((2, 4, 8)))))
    halved_after = rng.choices(range(depth), k=halvings)

    def maybe(**chances: float) -> Iterator[Gene]:
        return (random_gene(kind, next(ids), space, rng) for kind, chance in chances.items() if rng.random() < chance)

    features = list(maybe(whiten=0.2))
    for position in range(depth):
        pools = halved_after.count(position)
        strided = pools > 0 and rng.random() < 0.25
        features += maybe(residual=0.2 if position else 0)
        features.append(random_gene("conv", next(ids), space, rng, stride=1 + strided))
        features += (random_gene("pool", next(ids), space, rng) for _ in range(pools - strided))
        features += maybe(norm=0.8, activation=0.95, dropout=0.1)
        features += maybe(**{kind: 0.3 for kind in space.layers if kind in CUSTOM_LAYERS})
    head = list(maybe(dropout=0.2))
    for _ in range(rng.randint(0, min(space.max_dense, 2))):
        head += maybe(dense=1, norm=0.3, activation=0.95, dropout=0.3)
    training = Training(**{field.name: rng.choice(space.choices(field.name)) for field in fields(Training)})
    return repair(Genome(tuple(features), rng.choice(space.readout), tuple(head), training), problem)


Mutation = Callable[[Genome, SearchSpace, Random], Genome]


def _neighbour(setting: str, value: Setting, space: SearchSpace, rng: Random) -> Any:
    choices = space.choices(setting)
    position = choices.index(space.nearest(setting, value))
    reach = len(choices) if isinstance(value, str) else rng.choice((1, 1, 1, 2))
    nearby = [choice for index, choice in enumerate(choices) if 0 < abs(index - position) <= reach]
    return rng.choice(nearby or [value])


def _inserted(genes: tuple[Gene, ...], position: int, *new: Gene) -> tuple[Gene, ...]:
    return (*genes[:position], *new, *genes[position:])


def _random_block(genome: Genome, rng: Random) -> tuple[int, int]:
    """Pick a convolution, and return its position and that of the next."""
    starts = [position for position, gene in enumerate(genome.features) if gene.kind == "conv"]
    return rng.choice(list(pairwise([*starts, len(genome.features)])))


def change_layer(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    gene, setting = rng.choice([(gene, setting) for gene in genome.genes for setting in gene.settings])
    return genome.with_gene(gene.having(**{setting: _neighbour(setting, gene.settings[setting], space, rng)}))


def change_width(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    gene = genome.features[_random_block(genome, rng)[0]]
    return genome.with_gene(gene.having(channels=_neighbour("channels", gene.settings["channels"], space, rng)))


def change_training(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    setting, value = rng.choice(list(vars(genome.training).items()))
    return replace(genome, training=replace(genome.training, **{setting: _neighbour(setting, value, space, rng)}))


def change_readout(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    return replace(genome, readout=_neighbour("readout", genome.readout, space, rng))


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
    stages, other_stages = _stages(first.features), _stages(features)
    with drawing_from(rng):
        # cxOnePoint raises on a single stage.
        if min(len(stages), len(other_stages)) > 1:
            stages, _ = tools.cxOnePoint(stages, other_stages)
        settings, _ = tools.cxUniform(*(list(vars(parent.training).values()) for parent in (first, second)), 0.5)
    return Genome(tuple(gene for stage in stages for gene in stage), second.readout, head, Training(*settings))


def _stages(features: tuple[Gene, ...]) -> list[list[Gene]]:
    """Cut before the first convolution at each new resolution, so that a child's halves fit one another."""
    stages: list[list[Gene]] = [[]]
    halved = False
    for gene in features:
        if halved and gene.kind in ("conv", "residual"):
            stages.append([])
            halved = False
        stages[-1].append(gene)
        halved |= gene.kind == "pool" or gene.settings.get("stride", 1) != 1
    return stages
