"""Propose the next genome: a founder at first, then a child, or what a control strategy has in their place."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, takewhile
from random import Random

from menndl.errors import MenndlError
from menndl.evolution.policy import Breeding
from menndl.evolution.population import Individual, Population
from menndl.evolution.predictor import Observation, Predictor
from menndl.genome.interface import Breedable, Child, Genome
from menndl.settings import Settings
from menndl.store.plan import Trainings
from menndl.store.trial import Candidate, Success


@dataclass(frozen=True)
class Offspring:
    """A genome to train. A founder has its place among the family's designs, and a child the genome `varied`."""

    genome: Genome
    parents: tuple[str, ...] = ()
    layer_map: dict[int, int] = field(default_factory=dict)
    design: int | None = None
    varied: Genome | None = None


class Breeder:
    """Breed genomes. Ask with `propose`, say what was really started with `born`, and tell with `report`.

    `imported` genomes, from an earlier run, are proposed first, up to half the population.
    """

    def __init__(
        self,
        settings: Settings,
        genomes: Breedable,
        plan: Trainings,
        workers: int,
        imported: Sequence[Genome] = (),
    ) -> None:
        self._settings, self._genomes, self._plan = settings, genomes.limited_to(plan.largest_macs), plan
        self._population = Population(plan.population, workers)
        self._imported = deque(imported[: plan.population // 2])
        self._founded: set[int] = set()
        self._founders = self._designs()
        self._first_born: list[Offspring] = []
        self._tried: set[bytes] = set()
        self._brood = max(Breeding.SMALLEST_BROOD, min(Breeding.LARGEST_BROOD, Breeding.BROOD_TIMES_WORKERS // workers))
        self.predictor = Predictor(self._genomes, settings.trade_off != "none", refit_every=1 + workers // 64)
        self.births = 0

    @property
    def generation(self) -> int:
        return self.births // self._plan.population

    def follow(self, plan: Trainings, genomes: Breedable) -> None:
        """Breed for another size and length of training from now on. The population stays as it is."""
        self._plan = replace(plan, population=self._plan.population)
        self._genomes = genomes.limited_to(plan.largest_macs)
        self._founders = self._designs()
        if self._settings.strategy == "founders":
            # The control's founders grow with the plan, as children can.
            numbered = self._genomes.designs(plan.macs, plan.epochs, plan.seconds is not None)
            designs = dict(enumerate(islice(numbered, 1 + max(self._founded, default=-1))))
            self._first_born = [
                each if each.design is None else replace(each, genome=designs.get(each.design, each.genome))
                for each in self._first_born
            ]

    def propose(self, rng: Random) -> Offspring | None:
        """Propose a genome, or None if the space seems to hold no more. Only rivals and controls are repeats."""
        strategy, model = self._settings.strategy, self.predictor.model
        while self._imported:
            if found := self._untried(
                lambda attempt: Offspring(self._genomes.mutate(self._imported.popleft(), 0, rng).genome), 1
            ):
                return found
        if strategy == "random":
            return self._untried(lambda attempt: Offspring(self._genomes.sample(rng)))
        if self.births < self._plan.population or (strategy == "evolution" and self._population.best is None):
            return self._untried(partial(self._founder, rng))
        if strategy == "founders":
            return self._first_born[self.births % len(self._first_born)]
        if model is None:
            return self._untried(partial(self._child, rng))
        if self.births % Breeding.BIRTHS_FOR_EACH_RIVAL == 0 and (
            rival := model.close_rival(Breeding.MOST_TRAININGS_OF_RIVAL)
        ):
            return Offspring(rival.genome, (rival.id,))
        brood = list(takewhile(bool, (self._untried(partial(self._child, rng)) for _ in range(self._brood))))
        return brood[model.most_promising([each.genome for each in brood if each])] if brood else None

    def born(self, network_id: str, genome: Genome, design: int | None = None) -> None:
        self._population.born(Individual(network_id, genome))
        self._tried.add(self._digest(genome))
        if self.births < self._plan.population:
            self._first_born.append(Offspring(genome, design=design))
        if design is not None:
            self._founded.add(design)
        self.births += 1

    def report(self, candidate: Candidate, success: Success | None, seconds: float) -> None:
        if not (success and self._settings.uses_predictor):
            self._population.report(candidate.id, success.fitness if success else None)
            return
        score = -success.loss if success.loss is not None and self._settings.breeds_by_loss else success.fitness
        self._population.report(candidate.id, score)
        effort = math.log2(candidate.planned_seconds or 1)
        # Without a time budget the clock plays no part, so that a seed repeats.
        seconds = max(seconds, 1e-3) if self._plan.speed else 1.0
        self.predictor.observe(Observation(candidate.id, candidate.genome, score, success.price, effort, seconds))

    def _untried(self, make: Callable[[int], Offspring], attempts: int = Breeding.ATTEMPTS) -> Offspring | None:
        refusal: MenndlError | None = None
        for attempt in range(attempts):
            try:
                offspring = make(attempt)
            except MenndlError as error:
                # This genome cannot shrink to the limits. Another may.
                refusal = error
                continue
            if self._digest(offspring.genome) not in self._tried:
                return offspring
        if refusal and not self._tried and attempts > 1:
            raise refusal
        return None

    def _founder(self, rng: Random, attempt: int) -> Offspring:
        """Take the next design. When they run out in a wide first round, take a variation of one."""
        if founder := next(self._founders, None):
            return founder
        if self._first_born and self._settings.starts_from_designs and self._settings.uses_predictor:
            varied = rng.choice(self._first_born).genome
            return Offspring(self._genomes.mutate(varied, _mutations(rng, attempt), rng).genome)
        return Offspring(self._genomes.sample(rng))

    def _designs(self) -> Iterator[Offspring | None]:
        """Yield the untried designs at the planned cost, with a None wherever a random genome should come."""
        plan = self._plan
        with_random = plan.networks >= Breeding.NETWORKS_FOR_RANDOM_FOUNDERS and not self._settings.uses_predictor
        designs = self._genomes.designs(plan.macs, plan.epochs, plan.seconds is not None)
        for position, design in enumerate(designs if self._settings.starts_from_designs else ()):
            if position not in self._founded:
                yield Offspring(design, design=position)
                if with_random and position % 3 == 2:
                    yield None

    def _child(self, rng: Random, attempt: int) -> Offspring:
        first = self._parent(rng)
        second = self._parent(rng) if rng.random() < Breeding.CROSSOVER_CHANCE else first
        parents = [first] if second.id == first.id else [first, second]
        child = vary(self._genomes, [parent.genome for parent in parents], _mutations(rng, attempt), rng)
        return Offspring(child.genome, tuple(parent.id for parent in parents), child.layer_map, varied=first.genome)

    def _parent(self, rng: Random) -> Individual | Observation:
        """Choose one of the predictor's leaders, the better the likelier, or else by the population's tournament."""
        model = self.predictor.model
        if model is None or rng.random() >= Breeding.LEADER_CHANCE:
            return self._population.choose(rng)
        if self._settings.trade_off != "none":
            return rng.choice(model.leaders(2 * Breeding.LEADERS))
        leaders = model.leaders(Breeding.LEADERS)
        return leaders[min(rng.randrange(len(leaders)) for _ in range(2))]

    def _digest(self, genome: Genome) -> bytes:
        # A million descriptions would take ten times the memory.
        return hashlib.blake2b(self._genomes.describe(genome).encode(), digest_size=12).digest()


def _mutations(rng: Random, attempt: int) -> int:
    # The longer only old genomes come up, the further afield it looks.
    return rng.choice((1, 2, 2, 3)) + attempt // 10


def vary(genomes: Breedable, parents: Sequence[Genome], mutations: int, rng: Random) -> Child:
    """Cross the parents if there are two, then mutate."""
    if len(parents) == 1:
        return genomes.mutate(parents[0], mutations, rng)
    crossed = genomes.cross(parents[0], parents[1], rng)
    child = genomes.mutate(crossed.genome, mutations, rng)
    kept = {old: child.layer_map[new] for old, new in crossed.layer_map.items() if new in child.layer_map}
    return Child(child.genome, kept)
