"""The search as a source of candidates: breeding, within a budget, on top of a run's history."""

import statistics
from collections import deque
from dataclasses import replace
from random import Random

from menndl.evolution.breeding import Breeder, Offspring
from menndl.evolution.founders import founders
from menndl.evolution.plan import Plan
from menndl.genome.space import Problem
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.run import network_id
from menndl.trial import Candidate, Start, Success, Trial

# With less than this share of a usual training's time left, a new one is not worth starting.
_SHORTEST_TRAINING = 0.2


class Search:
    def __init__(
        self, settings: Settings, problem: Problem, plan: Plan, history: History, most: int | None, workers: int
    ) -> None:
        self._settings, self._plan, self._most = settings, plan, most
        problem = replace(problem, affordable_macs=plan.largest_macs)
        first = founders(plan, problem) if settings.protocol == "fast" else iter(())
        self._breeder = Breeder(problem, plan.population, workers, first)
        self._number, self._generation = history.next_number(), 0
        self._unfinished = deque(history.unfinished("search"))
        self._steps: dict[str, int] = {}
        self._durations: deque[float] = deque(maxlen=32)
        self._running = 0
        self.exhausted = False
        for candidate in history.candidates.values():
            if candidate.role == "search":
                self._breeder.born(candidate.id, candidate.genome)
                self._generation = max(self._generation, candidate.generation)
                if candidate.id in history.trials:
                    self._learn(history.trials[candidate.id])

    def ask(self, time_left: float | None) -> Candidate | None:
        if not self._may_start(time_left):
            return None
        candidate = self._unfinished.popleft() if self._unfinished else self._new_candidate(time_left)
        self._running += candidate is not None
        return candidate

    def tell(self, trial: Trial) -> None:
        self._running -= 1
        self._learn(trial)

    def _learn(self, trial: Trial) -> None:
        success = trial.outcome if isinstance(trial.outcome, Success) else None
        self._breeder.report(trial.id, success.fitness if success else None)
        if success:
            self._steps[trial.id] = success.cumulative_steps
            self._durations.append(trial.seconds)

    def _may_start(self, time_left: float | None) -> bool:
        started = len(self._steps) + self._running
        if self._most is not None and started >= self._most:
            return False
        if time_left is None or started == 0:
            return True
        usual = self._plan.seconds or statistics.median(self._durations or [0.0])
        return time_left > _SHORTEST_TRAINING * usual

    def _new_candidate(self, time_left: float | None) -> Candidate | None:
        births = self._breeder.births
        # Seeded by the birth, so a resume needs no generator state and repeats no draw.
        rng = Random(f"{self._settings.seed}/{births}")
        offspring = self._breeder.propose(rng)
        self.exhausted = offspring is None
        if offspring is None:
            return None
        new_id = network_id(self._settings, self._number)
        self._number += 1
        self._generation = max(self._generation, births // self._plan.population)
        self._breeder.born(new_id, offspring.genome)
        return Candidate(
            new_id,
            "search",
            offspring.genome,
            seed=rng.getrandbits(31),
            schedule=self._plan.schedule(offspring.genome, time_left),
            training_id=new_id,
            start=self._start(offspring),
            generation=self._generation,
            parents=offspring.parents,
        )

    def _start(self, offspring: Offspring) -> Start | None:
        parent = next(iter(offspring.parents), None)
        if not self._settings.inherits or parent not in self._steps:
            return None
        return Start(parent, offspring.layer_map, self._steps[parent])
