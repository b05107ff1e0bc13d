"""The two sources of candidates: the evolutionary search, and the retraining of its winner."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from random import Random

from ensemble.contribution import Contributions
from menndl.evolution.breeding import Breeder, Offspring
from menndl.evolution.finals import WorkerSpeeds, finalist
from menndl.evolution.plan import Plan
from menndl.evolution.predictor import ScoreModel
from menndl.genome.interface import Genome, GenomeFamily
from menndl.settings import Settings
from menndl.store.history import History
from menndl.store.run import network_id
from menndl.store.trial import Candidate, Failure, Rung, Schedule, Start, Success, Trial

# In usual trainings: with less time left a new one is not worth starting, or not worth stopping for another.
_SHORTEST_TRAINING, _LAST_TRAINING = 0.1, 1.5
# A network is scored however little it has trained, and may be several times slower at that than planned.
_SCORINGS_LEFT = 3
_HEIR_LEARNING_RATE = 0.5
_RUNGS = (0.25, 0.5)
_FEWEST_SCORES = 4
# Only the latest scores count, so that the threshold rises with the population.
_REMEMBERED = 32


class EarlyStopping:
    """Keep the median scores at each rung. A candidate is sent with them as thresholds, so no worker waits."""

    def __init__(self) -> None:
        self._scores: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in _RUNGS]

    def rungs(self) -> tuple[Rung, ...]:
        return tuple(
            Rung(progress, statistics.median_low(scores) if len(scores) >= _FEWEST_SCORES else None)
            for progress, scores in zip(_RUNGS, self._scores, strict=True)
        )

    def observe(self, rung_scores: Sequence[float]) -> None:
        for scores, score in zip(self._scores, rung_scores, strict=False):
            scores.append(score)


class Search:
    """Propose candidates by breeding, within a budget, on top of a run's history."""

    def __init__(
        self,
        settings: Settings,
        genomes: GenomeFamily,
        plan: Plan,
        history: History,
        most: int | None,
        workers: int,
        contributions: Contributions | None = None,
        imported: Sequence[Genome] = (),
        numbers: Iterator[int] | None = None,
    ) -> None:
        """Replay the history. With `contributions`, parents are chosen by what they add to the ensemble.

        Pretrained networks have a search of their own, with which this one shares `numbers` and the budget.
        """
        self._settings, self._genomes, self._plan, self._most = settings, genomes, plan, most
        self._breeder = Breeder(settings, genomes, plan, workers, contributions, imported)
        self._speeds, self._finalists = WorkerSpeeds(), 0
        self._early_stopping = EarlyStopping()
        self._numbers, self._generation = numbers or count(history.next_number()), 0
        self._unfinished = deque(each for each in history.unfinished("search") if not each.genome.trunk)
        self._resumed = {candidate.id for candidate in self._unfinished}
        self._in_training: dict[str, Candidate] = {}
        # Beside a digest of its genome, this is all that stays in memory of a finished network.
        self._cumulative_steps: dict[str, int] = {}
        self._lineages = history.inherited_lineages()
        self._weightless = history.weightless
        self._without_heir: dict[str, tuple[Candidate, float]] = {}
        self._durations: deque[float] = deque(maxlen=32)
        self._running = self.started_elsewhere = 0
        self.exhausted = False
        for candidate in history.candidates.values():
            if candidate.role == "search" and not candidate.genome.trunk:
                self._born(candidate)
                if candidate.id in history.trials:
                    self._learn(history.trials[candidate.id])

    @property
    def model(self) -> ScoreModel | None:
        """The predictor's model, once it has enough results."""
        return self._breeder.predictor.model

    def ask(self, time_left: float | None, slot: int = 0) -> Candidate | None:
        if not self._may_start(time_left):
            return None
        candidate = self._unfinished.popleft() if self._unfinished else self._new_candidate(time_left, slot)
        self._running += candidate is not None
        return candidate

    def tell(self, trial: Trial, slot: int = 0) -> None:
        self._running -= 1
        candidate, speed = self._in_training[trial.id], self._plan.speed
        # The steps of a resumed or inheriting training were not all taken in its seconds.
        timed_whole = not (candidate.start or candidate.finalist or trial.id in self._resumed)
        if self._plan.finals and speed and timed_whole and isinstance(success := trial.outcome, Success):
            images = success.cumulative_steps * self._genomes.batch_size(candidate.genome)
            self._speeds.observe(slot, images * speed.seconds(success.cost.macs), trial.seconds)
        self._learn(trial)

    def _born(self, candidate: Candidate) -> None:
        self._in_training[candidate.id] = candidate
        if candidate.finalist:
            self._finalists += 1
        else:
            self._breeder.born(candidate.id, candidate.genome)
        self._generation = max(self._generation, candidate.generation)
        if candidate.start:
            self._without_heir.pop(candidate.start.network, None)

    def _learn(self, trial: Trial) -> None:
        success = trial.outcome if isinstance(trial.outcome, Success) else None
        candidate = self._in_training.pop(trial.id)
        if not candidate.finalist:
            self._breeder.report(candidate, success, trial.seconds)
        if success:
            self._cumulative_steps[trial.id] = success.cumulative_steps
            self._early_stopping.observe(success.rung_scores)
            if not success.stopped_early:
                self._durations.append(trial.seconds)
                # An heir's validation would be worthless if its parent had learnt from those images.
                if self._plan.heirs and not candidate.refit:
                    self._without_heir[trial.id] = candidate, success.fitness

    def _usual_seconds(self) -> float:
        return self._plan.seconds or statistics.median(self._durations or [0.0])

    def _may_start(self, time_left: float | None) -> bool:
        started = len(self._cumulative_steps) + self._running + self.started_elsewhere
        if self._most is not None and started >= self._most:
            return False
        if time_left is None or started == 0:
            return True
        if self._unfinished:
            # It may lack only its last steps.
            return time_left > 0
        plan = self._finals_at(time_left) or self._plan
        usual = plan.seconds or self._usual_seconds()
        return time_left > max(_SHORTEST_TRAINING * usual, min(_SCORINGS_LEFT * plan.scoring_seconds, usual / 2))

    def _finals_at(self, time_left: float | None) -> Plan | None:
        """Give the plan of the finals, once less than half an exploring training is left before them."""
        plan = self._plan
        due = time_left is not None and time_left < plan.finals_seconds + self._usual_seconds() / 2
        return plan.finals if due and self.model else None

    def _new_finalist(self, finals: Plan, time_left: float | None, slot: int) -> Candidate:
        model, keep_cost = self.model, self._settings.trade_off != "none"
        assert model
        offspring = finalist(self._finalists, model, self._genomes, self._plan, self._speeds.of(slot), keep_cost)
        new_id, seed = self._next_id(), Random(f"{self._settings.seed}/final/{self._finalists}").getrandbits(31)
        schedule = self._with_views(finals.schedule(self._genomes.batch_size(offspring.genome), time_left), finals)
        candidate = Candidate(new_id, "search", offspring.genome, seed, schedule, new_id, parents=offspring.parents)
        return replace(candidate, generation=self._generation, finalist=True, refit=self._plan.refits)

    def _next_id(self) -> str:
        return network_id(self._settings, next(self._numbers))

    def _with_views(self, schedule: Schedule, plan: Plan) -> Schedule:
        return replace(schedule, most_views=plan.affordable_views) if self._settings.may_average_views else schedule

    def _new_candidate(self, time_left: float | None, slot: int) -> Candidate | None:
        if finals := self._finals_at(time_left):
            self._born(candidate := self._new_finalist(finals, time_left, slot))
            return candidate
        births = self._breeder.births
        # Seeded by the birth, so a resume needs no generator state and repeats no draw.
        rng = Random(f"{self._settings.seed}/{births}")
        heir = self._heir(time_left, rng)
        offspring = heir or self._breeder.propose(rng)
        self.exhausted = offspring is None
        if offspring is None:
            return None
        new_id = self._next_id()
        start = self._start(offspring) if heir or (self._settings.children_inherit and offspring.layer_map) else None
        if start:
            self._lineages[new_id] = self._lineages.get(start.network, start.network)
        candidate = Candidate(
            new_id,
            "search",
            offspring.genome,
            seed=rng.getrandbits(31),
            schedule=self._schedule(offspring, time_left, slot, is_heir=heir is not None),
            training_id=self._lineages.get(new_id, new_id),
            start=replace(start, learning_rate=_HEIR_LEARNING_RATE, resize=False) if start and heir else start,
            generation=max(self._generation, births // self._plan.population),
            parents=offspring.parents,
            planned_seconds=self._plan.seconds,
            refit=self._plan.refits and not self._plan.finals and (heir is not None or not self._plan.heirs),
        )
        self._born(candidate)
        return candidate

    def _heir(self, time_left: float | None, rng: Random) -> Offspring | None:
        """Widen the fittest network that has no heir. An heir gets one only if no new lineage fits the time."""
        if not self._plan.heirs or time_left is None:
            return None
        ending = time_left < self._usual_seconds() / 2
        waiting = [
            (parent, fitness)
            for parent, fitness in self._without_heir.values()
            if (ending or parent.start is None) and parent.id not in self._weightless
        ]
        if not waiting:
            return None
        parent, _ = min(waiting, key=lambda pair: (-pair[1], pair[0].id))
        child = self._genomes.widen(parent.genome, rng)
        return Offspring(child.genome, (parent.id,), child.layer_map)

    def _schedule(self, offspring: Offspring, time_left: float | None, slot: int, is_heir: bool) -> Schedule:
        plan = self._plan
        if plan.finals and plan.seconds and time_left is not None:
            # Scores can be compared only if a slower worker gets longer. With too few results, exploring runs over.
            reserved = plan.finals_seconds if time_left >= plan.finals_seconds + plan.seconds / 2 else 0.0
            plan = replace(plan, seconds=plan.seconds / self._speeds.of(slot), finals_seconds=reserved)
        schedule = plan.schedule(self._genomes.batch_size(offspring.genome), time_left, is_heir)
        schedule = self._with_views(schedule, plan)
        if self._plan.stops_early and time_left is not None and time_left > _LAST_TRAINING * self._usual_seconds():
            return replace(schedule, rungs=self._early_stopping.rungs())
        return schedule

    def _start(self, offspring: Offspring) -> Start | None:
        parent = next(iter(offspring.parents), None)
        if parent not in self._cumulative_steps or parent in self._weightless:
            return None
        return Start(parent, offspring.layer_map, self._cumulative_steps[parent])


class Retraining:
    """Propose fresh trainings of one stored network's genome, for as many steps as it had in all."""

    def __init__(self, settings: Settings, history: History, original: str, missing: int) -> None:
        self._settings, self._missing = settings, missing
        self._original, self._genome = original, history.genome_from_scratch(original, settings)
        self._steps = next(success for each, success in history.trained() if each.id == original).cumulative_steps
        self._number = history.next_number()
        self._unfinished = deque(each for each in history.unfinished("retrain") if each.parents == (original,))

    def ask(self, time_left: float | None, slot: int = 0) -> Candidate | None:
        if self._missing <= 0:
            return None
        self._missing -= 1
        if self._unfinished:
            return self._unfinished.popleft()
        copy_id = network_id(self._settings, self._number)
        seed = Random(f"{self._settings.seed}/copy/{self._number}").getrandbits(31)
        self._number += 1
        return Candidate(
            copy_id, "retrain", self._genome, seed, Schedule(self._steps), copy_id, parents=(self._original,)
        )

    def tell(self, trial: Trial, slot: int = 0) -> None:
        self._missing += isinstance(trial.outcome, Failure)
