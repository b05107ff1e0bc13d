"""The arms that need no pretrained weights: new networks and their children, and more training for a survivor."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

from ensemble.contribution import Contributions
from menndl.evolution.arms import Arm, Moment, Offer, Shared
from menndl.evolution.breeding import Breeder, Offspring
from menndl.evolution.finals import WorkerSpeeds, finalist
from menndl.evolution.plan import Planner, TimeLimit, affordable_views, schedule_of
from menndl.evolution.policy import Lengths, Slices, Stopping
from menndl.evolution.predictor import ScoreModel
from menndl.genome.interface import Genome
from menndl.store.history import History
from menndl.store.plan import Trainings
from menndl.store.trial import FROM_SCRATCH, MORE_TRAINING, Candidate, Rung, Schedule, Start, Success, Trial


class EarlyStopping:
    """Keep the median scores at each rung. A candidate is sent with them as thresholds, so no worker waits."""

    def __init__(self) -> None:
        self._scores: list[deque[float]] = [deque(maxlen=Stopping.REMEMBERED) for _ in Stopping.RUNGS]

    def rungs(self) -> tuple[Rung, ...]:
        return tuple(
            Rung(progress, statistics.median_low(scores) if len(scores) >= Stopping.FEWEST_SCORES else None)
            for progress, scores in zip(Stopping.RUNGS, self._scores, strict=True)
        )

    def observe(self, rung_scores: Sequence[float]) -> None:
        for scores, score in zip(self._scores, rung_scores, strict=False):
            scores.append(score)


class FromScratch(Arm):
    """Breed networks: founders, then children, and in a long search finalists.

    They are planned within `limit` or for `most` networks, and planned again for the time that the arm really gets.
    With `contributions`, parents are chosen by what they add to the ensemble.
    """

    name = FROM_SCRATCH

    def __init__(
        self,
        shared: Shared,
        planner: Planner,
        limit: TimeLimit | None,
        most: int | None,
        history: History,
        speeds: WorkerSpeeds | None = None,
        contributions: Contributions | None = None,
        imported: Sequence[Genome] = (),
    ) -> None:
        self._shared, self._settings, self._planner = shared, shared.settings, planner
        self._limit, self._most, self._genomes = limit, most, planner.genomes
        self._done = sum(not success.pretrained for _, success in history.trained_in_outline("search"))
        self.plan, self._is_announced = planner.plan(self._done, most, limit), False
        self._breeder = Breeder(self._settings, self._genomes, self.plan, planner.workers, contributions, imported)
        self._speeds, self._early_stopping = speeds or WorkerSpeeds(), EarlyStopping()
        self._finalists = self._generation = 0
        self._resumed = {candidate.id for candidate in history.unfinished("search")}
        # Beside a digest of its genome, this is all that stays in memory of a finished network.
        self._cumulative_steps: dict[str, int] = {}
        self._lineages, self.weightless = history.inherited_lineages(), history.weightless
        self._durations: deque[float] = deque(maxlen=32)
        self._has_trained = self.exhausted = False

    @property
    def model(self) -> ScoreModel | None:
        """The predictor's model, once it has enough results."""
        return self._breeder.predictor.model

    def offer(self, moment: Moment) -> Offer | None:
        time_left = moment.time_left
        if time_left is None or self._limit is None:
            return Offer(1.0, partial(self._candidate, self.plan, moment))
        plan = self.plan_for(moment)
        phase = self._finals_at(plan, time_left) or plan
        usual = phase.seconds or statistics.median(self._durations or [0.0])
        # A network is scored however little it has trained, and may be several times slower at that than planned.
        scoring = phase.scoring_seconds
        shortest = max(Lengths.SHORTEST * usual, scoring + min((Slices.TRIAL_SCORINGS - 1) * scoring, usual / 3))
        if self._has_trained and time_left <= max(shortest, Slices.TRIAL_SCORINGS * self._least_scoring()):
            return None
        seconds = schedule_of(phase, 1, time_left).seconds or min(usual, time_left) or time_left
        return Offer(seconds, partial(self._candidate, plan, moment))

    def plan_for(self, moment: Moment) -> Trainings:
        """Give the plan: that of a trial, the one in hand, or else a new one for the time that is left."""
        assert self._limit and moment.time_left is not None
        limit = replace(self._limit, seconds=max(moment.time_left, 1e-3))
        if moment.trial and self._settings.epochs is None:
            return self._planner.one_round(self.plan, replace(limit, seconds=min(limit.seconds, moment.trial)))
        if self._is_announced and 1 / Slices.DRIFT < self._speeds.overall < Slices.DRIFT:
            return self.plan
        spent = limit.spent + (self._limit.seconds - limit.seconds) * self._is_announced
        limit = replace(limit, speed=limit.speed.slower(1 / self._speeds.overall), spent=spent)
        return self._planner.plan(self._done, self._most, limit)

    def born(self, candidate: Candidate) -> None:
        self._has_trained = True
        if candidate.finalist:
            self._finalists += 1
        elif candidate.arm == self.name:
            self._breeder.born(candidate.id, candidate.genome)
        if candidate.start:
            self._lineages.setdefault(candidate.id, candidate.training_id)
        self._generation = max(self._generation, candidate.generation)

    def learn(self, candidate: Candidate, trial: Trial, slot: int | None) -> None:
        success = trial.outcome if isinstance(trial.outcome, Success) else None
        if candidate.arm != self.name:
            return
        if not candidate.finalist:
            self._breeder.report(candidate, success, trial.seconds)
        if not success:
            return
        self._cumulative_steps[trial.id] = success.cumulative_steps
        self._early_stopping.observe(success.rung_scores)
        if not success.stopped_early:
            self._durations.append(trial.seconds)
        if slot is not None:
            self._done += 1
            # The steps of a resumed or inheriting training were not all taken in its seconds.
            if self._limit and not (candidate.start or candidate.finalist or trial.id in self._resumed):
                images = success.cumulative_steps * self._genomes.batch_size(candidate.genome)
                speed = self._limit.speed
                scoring = Lengths.SCORING_COST * self._limit.scored
                self._speeds.observe(slot, (images + scoring) * speed.seconds(success.cost.macs), trial.seconds)

    def schedule(self, plan: Trainings, genome: Genome, time_left: float | None) -> Schedule:
        schedule = schedule_of(plan, self._genomes.batch_size(genome), time_left)
        return replace(schedule, most_views=affordable_views(plan)) if self._settings.may_average_views else schedule

    def _least_scoring(self) -> float:
        assert self._limit
        return Lengths.SCORING_COST * self._limit.scored * self._limit.speed.overhead_seconds

    def _finals_at(self, plan: Trainings, time_left: float | None) -> Trainings | None:
        """Give the plan of the finals, once less than half an exploring training is left before them."""
        due = time_left is not None and time_left < plan.finals_seconds + (plan.seconds or 0) / 2
        return plan.finals if due and self.model else None

    def _adopt(self, plan: Trainings, moment: Moment) -> None:
        self._breeder.follow(plan)
        if moment.trial or (self._is_announced and plan is self.plan):
            return
        if self._limit and plan.speed and moment.time_left is not None:
            spent = self._limit.spent + (self._limit.seconds - moment.time_left) * self._is_announced
            self._limit = TimeLimit(moment.time_left, plan.speed, self._limit.scored, spent)
            self._speeds.rebase()
        self.plan, self._is_announced = plan, True
        self._shared.revise(from_scratch=plan, expected_bytes=self._planner.expected_bytes(plan, self._done))

    def _candidate(self, plan: Trainings, moment: Moment) -> Candidate | None:
        self._adopt(plan, moment)
        if finals := self._finals_at(plan, moment.time_left):
            return self._finalist(finals, moment)
        births = self._breeder.births
        # Seeded by the birth, so a resume needs no generator state and repeats no draw.
        rng = Random(f"{self._settings.seed}/{births}")
        offspring = self._breeder.propose(rng)
        self.exhausted = offspring is None
        if offspring is None:
            return None
        new_id, start = self._shared.new_id(), self._start(offspring)
        return Candidate(
            new_id,
            "search",
            offspring.genome,
            seed=rng.getrandbits(31),
            schedule=self._own_schedule(plan, offspring.genome, moment),
            training_id=self._lineages.get(start.network, start.network) if start else new_id,
            start=start,
            generation=max(self._generation, births // self.plan.population),
            parents=offspring.parents,
            planned_seconds=plan.seconds,
            refit=self._shared.refits and not (plan.finals or moment.trial),
        )

    def _finalist(self, finals: Trainings, moment: Moment) -> Candidate:
        model, keep_cost, number = self.model, self._settings.trade_off != "none", self._finalists
        assert model
        offspring = finalist(number, model, self._genomes, self.plan, self._speeds.of(moment.slot), keep_cost)
        new_id, seed = self._shared.new_id(), Random(f"{self._settings.seed}/final/{number}").getrandbits(31)
        schedule = self.schedule(finals, offspring.genome, moment.time_left)
        candidate = Candidate(new_id, "search", offspring.genome, seed, schedule, new_id, parents=offspring.parents)
        return replace(candidate, generation=self._generation, finalist=True, refit=self._shared.refits)

    def _own_schedule(self, plan: Trainings, genome: Genome, moment: Moment) -> Schedule:
        time_left = moment.time_left
        if plan.finals and plan.seconds and time_left is not None:
            # Scores can be compared only if a slower worker gets longer. With too few results, exploring runs over.
            reserved = plan.finals_seconds if time_left >= plan.finals_seconds + plan.seconds / 2 else 0.0
            plan = replace(plan, seconds=plan.seconds / self._speeds.of(moment.slot), finals_seconds=reserved)
        schedule, usual = (
            self.schedule(plan, genome, time_left),
            plan.seconds or statistics.median(self._durations or [0]),
        )
        if plan.stops_early and time_left is not None and time_left > Stopping.LAST_TRAINING * usual:
            return replace(schedule, rungs=self._early_stopping.rungs())
        return schedule

    def _start(self, offspring: Offspring) -> Start | None:
        parent = next(iter(offspring.parents), None)
        inherits = self._settings.children_inherit and offspring.layer_map
        if not inherits or parent not in self._cumulative_steps or parent in self.weightless:
            return None
        return Start(parent, offspring.layer_map, self._cumulative_steps[parent])


class _Survivor(NamedTuple):
    loss: float
    candidate: Candidate
    steps: int
    seconds: float


class MoreTraining(Arm):
    """Let a slightly wider heir go on from the weights of the best network from scratch, for at least half as long."""

    name = MORE_TRAINING

    def __init__(self, shared: Shared, planner: Planner, from_scratch: FromScratch) -> None:
        self._shared, self._genomes, self._from_scratch = shared, planner.genomes, from_scratch
        self._survivors: dict[str, _Survivor] = {}
        self._seconds_before: dict[str, float] = {}

    def offer(self, moment: Moment) -> Offer | None:
        usable = (each for name, each in self._survivors.items() if name not in self._from_scratch.weightless)
        if not (survivor := min(usable, key=lambda each: (each.loss, each.candidate.id), default=None)):
            return None
        plan = self._from_scratch.plan_for(moment)
        schedule = self._from_scratch.schedule(plan, survivor.candidate.genome, moment.time_left)
        seconds = schedule.seconds or 0.0
        if plan.finals or seconds < max(survivor.seconds / 2, Slices.TRIAL_SCORINGS * plan.scoring_seconds):
            return None
        return Offer(seconds, partial(self._heir, survivor, schedule, seconds), survivor.candidate.id)

    def born(self, candidate: Candidate) -> None:
        if candidate.start and (parent := self._survivors.pop(candidate.start.network, None)):
            self._seconds_before[candidate.id] = parent.seconds

    def learn(self, candidate: Candidate, trial: Trial, slot: int | None) -> None:
        success, seconds = trial.outcome, trial.seconds + self._seconds_before.pop(trial.id, 0.0)
        # An heir's validation would be worthless if its parent had learnt from those images.
        if isinstance(success, Success) and not (success.pretrained or success.stopped_early or candidate.refit):
            loss = -success.fitness if success.loss is None else success.loss
            self._survivors[trial.id] = _Survivor(loss, candidate, success.cumulative_steps, seconds)
            self._survivors = dict(sorted(self._survivors.items(), key=lambda pair: pair[1].loss)[: Slices.LEADERS])

    def _heir(self, survivor: _Survivor, schedule: Schedule, seconds: float) -> Candidate:
        parent, new_id = survivor.candidate, self._shared.new_id()
        rng = Random(f"{self._shared.settings.seed}/heir/{new_id}")
        child, rate = self._genomes.widen(parent.genome, rng), Lengths.SURVIVOR_RATE * seconds / survivor.seconds
        start = Start(parent.id, child.layer_map, survivor.steps, min(1.0, rate), resize=False)
        heir = Candidate(new_id, "search", child.genome, rng.getrandbits(31), schedule, parent.training_id, start)
        return replace(heir, generation=parent.generation, parents=(parent.id,), refit=self._shared.refits)
