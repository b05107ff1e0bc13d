"""Small changes to one genome. An operator may return an invalid or unchanged genome; `vary` deals with both."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from random import Random
from typing import Any

from menndl.genome.genes import Gene, Genome, Setting
from menndl.genome.layers import LAYER_TYPES
from menndl.genome.sampling import random_gene
from menndl.genome.space import SearchSpace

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
    """Where a convolution stands, and where the next one does."""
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
    """A normalised, activated convolution after an existing block, and as wide as it."""
    start, end = _random_block(genome, rng)
    block = (
        genome.features[start].having(kernel=3, stride=1),
        Gene(0, "norm", {"norm": "batch"}),
        Gene(0, "activation", {"activation": "relu"}),
    )
    numbered = (replace(gene, id=genome.next_id() + offset) for offset, gene in enumerate(block))
    return replace(genome, features=_inserted(genome.features, end, *numbered))


def remove_block(genome: Genome, space: SearchSpace, rng: Random) -> Genome:
    """A convolution with what follows it, but for the pooling that later layers count on."""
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
