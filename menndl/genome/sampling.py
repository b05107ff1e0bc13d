"""Draw random genes and genomes from a space."""

import math
from collections.abc import Iterator
from dataclasses import fields
from itertools import count
from random import Random

from menndl.genome.genes import Gene, Genome, Setting, Training
from menndl.genome.layers import CUSTOM_LAYERS, LAYER_TYPES
from menndl.genome.repair import repair
from menndl.genome.space import Problem, SearchSpace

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
