"""The arm that needs no pretrained weights: convolutional networks on the data, or on its spectrograms."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from menndl.evolution.arms import Moment, Shared, Work
from menndl.evolution.plan import Planner, TimeLimit, affordable_views, is_like, schedule_of
from menndl.evolution.policy import Lengths, Timing, Turns
from menndl.evolution.portfolio import FROM_SCRATCH, ON_SPECTROGRAMS
from menndl.evolution.trained_arms import TrainedArm
from menndl.genome.interface import Genome, GenomeFamily
from menndl.store.history import History
from menndl.store.plan import Trainings
from menndl.store.trial import Candidate, Schedule, Speed, Success, Trial

_NOMINAL_SPEED = Speed(0.0, Turns.NOMINAL_SECONDS_PER_MAC / Lengths.SCORING_COST)


class FromScratch(TrainedArm):
    """Breed networks from scratch.

    Args:
        shared: What all the arms have in common.
        planner: Sizes the networks.
        limit: The time that is left, if there is a clock.
        most: The budget of networks, if there is one.
        history: The run so far.
        imported: Genomes of an earlier run, to be tried first.
        name: The arm's name in the portfolio.
        fewest_steps: Those of the shortest training that is worth judging.
    """

    def __init__(
        self,
        shared: Shared,
        planner: Planner,
        limit: TimeLimit | None,
        most: int | None,
        history: History,
        imported: Sequence[Genome] = (),
        name: str = FROM_SCRATCH,
        fewest_steps: int = Lengths.FEWEST_STEPS,
    ) -> None:
        self._planner, self._limit, self._most, self._fewest_steps = planner, limit, most, fewest_steps
        self._done = sum(not success.pretrained for _, success in history.trained_in_outline("search"))
        self.plan = planner.plan(self._done, most, limit)
        # A bag's plan has the speed of all its folds together.
        speed = limit.speed.slower(1 / planner.folds) if limit else _NOMINAL_SPEED
        super().__init__(name, shared, self.plan, speed, history, imported)
        self._durations: deque[float] = deque(maxlen=32)
        self._announced: Trainings | None = None

    @property
    def _genomes(self) -> GenomeFamily:
        return self._planner.genomes

    @property
    def _seed(self) -> str:
        return str(self._settings.seed) if self.name == FROM_SCRATCH else super()._seed

    def owns(self, genome: Genome) -> bool:
        return genome.family in ("cnn", "encoder-decoder") and genome.spectrogram == (self.name == ON_SPECTROGRAMS)

    def ample_seconds(self) -> float:
        # In the suite's table, a network that has had ample epochs on a few thousand examples gains no more from time.
        seconds = max(self._ample_seconds_at(self._macs_of_best), self.least_seconds())
        return seconds * self._folds_for(math.inf)

    def _ample_seconds_at(self, most_macs: float) -> float:
        return self._planner.ample_seconds(self.speed, most_macs)

    def work_in_turn(self, moment: Moment, seconds: float) -> Work | None:
        time_left = moment.time_left
        if self._limit and time_left is not None:
            self._plan_again_if_needed(self._limit, time_left)
            if self._shared.plan.from_scratch and time_left <= self._shortest_in_turn():
                return None
        plan = self.plan

        def schedule(genome: Genome) -> Schedule:
            own = schedule_of(plan, self._genomes.batch_size(genome), time_left)
            return replace(own, most_views=affordable_views(plan)) if self._settings.may_average_views else own

        if not (candidate := self._newcomer(plan, schedule)):
            return None
        self._announce(plan, candidate.genome)
        workers = moment.team(plan.team)
        candidate = replace(candidate, refit=self._shared.refits, workers=workers, folds=self._planner.folds)
        expected = candidate.schedule.seconds or min(statistics.median(self._durations or [0.0]), time_left or 0.0)
        return Work(candidate, workers * expected)

    def learn(self, candidate: Candidate, trial: Trial, speed: float | None) -> None:
        super().learn(candidate, trial, speed)
        if isinstance(trial.outcome, Success) and speed:
            self._done += 1
            self._durations.append(trial.seconds)

    def _sized_for(self, seconds: float, scoring: float) -> Trainings:
        plan = self._planner.sized_for(seconds, self.speed)
        # The size and the time that scoring leaves depend on one another, and a few rounds settle both.
        for _ in range(3):
            learnt = plan.epochs * plan.images
            plan = self._planner.sized_for(seconds * learnt / (learnt + scoring), self.speed)
        return plan

    def _shortest_training(self) -> tuple[float, float]:
        macs = Lengths.SMALLEST_TRIAL * self._planner.reference_macs
        return macs, self._fewest_steps * self._planner.smallest_batch

    def _announce(self, plan: Trainings, genome: Genome) -> None:
        last = self._announced
        if last and (last.networks, last.team) == (plan.networks, plan.team) and is_like(plan, last):
            return
        self._announced = plan
        done = self._done if plan == self.plan else 0
        self._shared.revise(from_scratch=plan, expected_bytes=self._planner.expected_bytes(plan, done))

    def _plan_again_if_needed(self, limit: TimeLimit, time_left: float) -> None:
        """Plan for the time that is left, at the arm's first turn and whenever its speed has proved very different."""
        speed, macs = self.speed.slower(self._planner.folds), self._planner.reference_macs
        drift = speed.seconds(macs) / (self.plan.speed or speed).seconds(macs)
        if not self._announced or not 1 / Timing.DRIFT < drift < Timing.DRIFT:
            limit = replace(limit, seconds=max(time_left, 1e-3), speed=speed)
            self.plan = self._planner.plan(self._done, self._most, limit)

    def _shortest_in_turn(self) -> float:
        """Give the least time for which a further training is worth starting."""
        assert self._limit
        usual = self.plan.seconds or statistics.median(self._durations or [0.0])
        # A network is scored however little it has trained, and may be several times slower at that than planned.
        scoring = self.plan.scoring_seconds
        least_scoring = Lengths.SCORING_COST * self._limit.scored * self._limit.speed.overhead_seconds
        with_scoring = scoring + min(Lengths.TRAINING_OVER_SCORING * scoring, usual / 3)
        return max(Lengths.SHORTEST * usual, with_scoring, (1 + Lengths.TRAINING_OVER_SCORING) * least_scoring)
