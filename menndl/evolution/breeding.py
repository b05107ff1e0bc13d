"""Propose the next genome: a founder at first, then a child, and never one that has been tried."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random

from menndl.errors import MenndlError
from menndl.evolution.plan import Plan
from menndl.evolution.population import Individual, Population
from menndl.genome.interface import Child, Genome, GenomeFamily

_CROSSOVER_CHANCE = 0.3
_ATTEMPTS = 100
# Below this, a random network is too large a share of the budget to risk.
_NETWORKS_FOR_RANDOM_FOUNDERS = 12


@dataclass(frozen=True)
class Offspring:
    genome: Genome
    parents: tuple[str, ...] = ()
    layer_map: dict[int, int] = field(default_factory=dict)


class Breeder:
    """Breed genomes. Ask with `propose`, say what was really started with `born`, and tell with `report`."""

    def __init__(self, genomes: GenomeFamily, plan: Plan, population: Population, from_designs: bool) -> None:
        self._genomes, self._size, self._population = genomes.limited_to(plan.largest_macs), plan.population, population
        self._founders = _founders(self._genomes, plan) if from_designs else iter(())
        self._tried: set[bytes] = set()
        self.births = 0

    def propose(self, rng: Random) -> Offspring | None:
        """Propose an untried genome, or None if the space seems to hold no more."""
        refusal: MenndlError | None = None
        for attempt in range(_ATTEMPTS):
            try:
                offspring = self._attempt(attempt, rng)
            except MenndlError as error:
                # This genome cannot shrink to the limits. Another may.
                refusal = error
                continue
            if self._digest(offspring.genome) not in self._tried:
                return offspring
        if refusal and not self._tried:
            raise refusal
        return None

    def _attempt(self, attempt: int, rng: Random) -> Offspring:
        if self.births < self._size or self._population.best is None:
            return Offspring(next(self._founders, None) or self._genomes.sample(rng))
        first = self._population.choose(rng)
        second = self._population.choose(rng) if rng.random() < _CROSSOVER_CHANCE else first
        parents = [first] if second is first else [first, second]
        # The longer only old genomes come up, the further afield it looks.
        mutations = rng.choice((1, 2, 2, 3)) + attempt // 10
        child = vary(self._genomes, [parent.genome for parent in parents], mutations, rng)
        return Offspring(child.genome, tuple(parent.id for parent in parents), child.layer_map)

    def born(self, network_id: str, genome: Genome) -> None:
        self._population.born(Individual(network_id, genome))
        self._tried.add(self._digest(genome))
        self.births += 1

    def report(self, network_id: str, fitness: float | None) -> None:
        self._population.report(network_id, fitness)

    def _digest(self, genome: Genome) -> bytes:
        # A million descriptions would take ten times the memory.
        return hashlib.blake2b(self._genomes.describe(genome).encode(), digest_size=12).digest()


def vary(genomes: GenomeFamily, parents: Sequence[Genome], mutations: int, rng: Random) -> Child:
    """Cross the parents if there are two, then mutate."""
    if len(parents) == 1:
        return genomes.mutate(parents[0], mutations, rng)
    crossed = genomes.cross(parents[0], parents[1], rng)
    child = genomes.mutate(crossed.genome, mutations, rng)
    kept = {old: child.layer_map[new] for old, new in crossed.layer_map.items() if new in child.layer_map}
    return Child(child.genome, kept)


def _founders(genomes: GenomeFamily, plan: Plan) -> Iterator[Genome | None]:
    """Yield the designs at the planned cost, and in a larger search a None, for a random genome, after every third."""
    for position, design in enumerate(genomes.designs(plan.macs, plan.epochs, plan.seconds is not None), start=1):
        yield design
        if position % 3 == 0 and plan.networks >= _NETWORKS_FOR_RANDOM_FOUNDERS:
            yield None
