"""Propose the next genome: a founder at first, then a child, and never one that has been tried."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle
from random import Random

from menndl.errors import MenndlError
from menndl.evolution.plan import Plan, usual_training
from menndl.evolution.population import Individual, Population
from menndl.genome.designs import DESIGNS, at_cost
from menndl.genome.expression import describe
from menndl.genome.genes import Genome
from menndl.genome.repair import repair, within_limits
from menndl.genome.space import Problem
from menndl.genome.variation import Child, random_genome, vary

_CROSSOVER_CHANCE = 0.3
_ATTEMPTS = 100


@dataclass(frozen=True)
class Offspring:
    genome: Genome
    parents: tuple[str, ...] = ()
    layer_map: dict[int, int] = field(default_factory=dict)


class Breeder:
    """Ask with `propose`, say what was really started with `born`, and tell with `report`."""

    def __init__(self, problem: Problem, size: int, population: Population, founders: Iterator[Genome | None]) -> None:
        """The first `size` births come from `founders`, which gives a genome, or None for a random one."""
        self._problem, self._size, self._population, self._founders = problem, size, population, founders
        self._tried: set[bytes] = set()
        self.births = 0

    def propose(self, rng: Random) -> Offspring | None:
        """None if the space seems to hold nothing new."""
        refusal: MenndlError | None = None
        for attempt in range(_ATTEMPTS):
            try:
                offspring = self._attempt(attempt, rng)
            except MenndlError as error:
                # This genome cannot shrink to the limits. Another may.
                refusal = error
                continue
            if _digest(offspring.genome) not in self._tried:
                return offspring
        if refusal and not self._tried:
            raise refusal
        return None

    def _attempt(self, attempt: int, rng: Random) -> Offspring:
        if self.births < self._size or self._population.best is None:
            return Offspring(next(self._founders, None) or random_genome(self._problem, rng))
        first = self._population.choose(rng)
        second = self._population.choose(rng) if rng.random() < _CROSSOVER_CHANCE else first
        parents = [first] if second is first else [first, second]
        # The longer only old genomes come up, the further afield it looks.
        mutations = rng.choice((1, 2, 2, 3)) + attempt // 10
        child = vary([parent.genome for parent in parents], mutations, self._problem, rng)
        return Offspring(child.genome, tuple(parent.id for parent in parents), child.layer_map)

    def born(self, network_id: str, genome: Genome) -> None:
        self._population.born(Individual(network_id, genome))
        self._tried.add(_digest(genome))
        self.births += 1

    def report(self, network_id: str, fitness: float | None) -> None:
        self._population.report(network_id, fitness)


def _digest(genome: Genome) -> bytes:
    """A million descriptions would take ten times the memory."""
    return hashlib.blake2b(describe(genome).encode(), digest_size=12).digest()


# Shifts slow a network's learning, and pay that back only in a long training. A shorter one needs steps instead.
_LONG_TRAINING_EPOCHS = 10
_SHIFT = 0.07
# Below this, a random network is too large a share of the budget to risk.
_NETWORKS_FOR_RANDOM_FOUNDERS = 12


def founders(plan: Plan, problem: Problem) -> Iterator[Genome | None]:
    """Designs at the planned cost, with and without shifts so that validation can choose. None is a random genome."""
    # Smaller images buy more steps only when the clock ends a training.
    usual = replace(
        usual_training(plan.images), resize=plan.seconds is not None and plan.epochs < _LONG_TRAINING_EPOCHS
    )
    shifts = cycle((_SHIFT, 0.0) if plan.epochs >= _LONG_TRAINING_EPOCHS else (0.0,))
    for scale in (1, 0.5, 2):
        for position, design in enumerate(DESIGNS, start=1):
            yield at_cost(design, scale * plan.macs, replace(usual, shift=next(shifts)), problem)
            if position % 3 == 0 and plan.networks >= _NETWORKS_FOR_RANDOM_FOUNDERS:
                yield None
        next(shifts)


_RATE_FACTOR = 0.5


def heir(parent: Genome, problem: Problem, rng: Random) -> Child:
    """One of the last two convolutions grows wider, where that is cheapest, and training goes on more gently."""
    training = replace(parent.training, learning_rate=_RATE_FACTOR * parent.training.learning_rate, resize=False)
    genome = replace(parent, training=training)
    gene = rng.choice([gene for gene in genome.features if gene.kind == "conv"][-2:])
    channels = int(gene.settings["channels"])
    wider = next((choice for choice in problem.space.channels if choice > channels), channels)
    widened = genome.with_gene(gene.having(channels=wider))
    # Under a residual link, another width would bring in an untrained projection.
    same_layers = len(problem.graph(widened).nodes) == len(problem.graph(genome).nodes)
    child = repair(widened if same_layers and within_limits(problem.cost(widened), problem) else genome, problem)
    return Child(child, {gene.id: gene.id for gene in child.genes})
