"""Breed a valid child, and say which of its layers came from its first parent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random

from deap import tools

from menndl.genome.deap_random import drawing_from
from menndl.genome.genes import Gene, Genome, Training
from menndl.genome.mutation import MUTATIONS
from menndl.genome.repair import fit_depth, repair
from menndl.genome.space import Problem


@dataclass(frozen=True)
class Child:
    """`layer_map` takes the id of a gene in the first parent to its id in the child."""

    genome: Genome
    layer_map: dict[int, int]


def vary(parents: Sequence[Genome], mutations: int, problem: Problem, rng: Random) -> Child:
    """Cross the parents if there are two, then mutate."""
    first = parents[0]
    genome = fit_depth(crossover(first, parents[1], rng), problem.space) if len(parents) > 1 else first
    inherited = {gene.id for gene in first.genes} & {gene.id for gene in genome.genes}
    for mutation in rng.choices(list(MUTATIONS), list(MUTATIONS.values()), k=mutations):
        genome = mutation(genome, problem.space, rng)
        # A later gene may reuse the id of one that has gone.
        inherited &= {gene.id for gene in genome.genes}
        # The next mutation needs a convolution. The rest of the repair is costly, and can wait.
        genome = fit_depth(genome, problem.space)
        inherited &= {gene.id for gene in genome.genes}
    genome = repair(genome, problem)
    origins = {(gene.id, gene.kind) for gene in first.genes if gene.id in inherited}
    return Child(genome, {gene.id: gene.id for gene in genome.genes if (gene.id, gene.kind) in origins})


def crossover(first: Genome, second: Genome, rng: Random) -> Genome:
    """The first parent's early stages, then the second's later ones; each training setting comes from either."""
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
