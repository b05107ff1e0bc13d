"""The arms that fit heads on frozen trunks: on a backbone, or on random filters."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from random import Random

from menndl.evolution.arms import Arm, Moment, Shared, Slice, Work
from menndl.evolution.backbones import Backbones
from menndl.evolution.policy import Timing, Trunks
from menndl.genome.interface import RANDOM_FILTERS, Backbone, Genome, Trunk, exact_head_macs
from menndl.store.plan import TrunkWork
from menndl.store.trial import Candidate, Failure, Pace, Schedule, Success, Trial


class Heads(Arm):
    """Give each slice to one frozen pass, the most valuable that fits, and to a few heads on its features.

    Args:
        name: The arm's name in the portfolio.
        shared: What all the arms have in common.
        backbones: What the arms on trunks have in common.
        sizes: Lists its whole trunks, from the least to the most valuable.
        owns: Tells whether a trunk is of its kind.
        fit_limit: The most seconds of one head's fit, if there is a clock.
    """

    def __init__(
        self,
        name: str,
        shared: Shared,
        backbones: Backbones,
        sizes: Callable[[], list[Trunk]],
        owns: Callable[[Trunk], bool],
        fit_limit: float | None,
    ) -> None:
        super().__init__(name, shared)
        self._backbones, self._family = backbones, backbones.heads
        self._sizes, self._owns, self._fit_limit = sizes, owns, fit_limit
        self._tried: set[Genome] = set()
        self._passes: set[Trunk] = set()
        self._due: deque[Work] = deque()
        self._untested: dict[str, Trunk] = {}
        self._best_out_of_fold = (math.inf, "")
        # The least loss of each kind of readout, on whichever pass.
        self._readout_losses: dict[tuple[int, bool, bool], float] = {}
        self._best_pass: Trunk | None = None
        # How many times longer than expected its latest passes took.
        self._slowness: deque[Pace] = deque(maxlen=Timing.TIMINGS)

    @property
    def is_downloading(self) -> bool:
        return self._backbones.weights.is_downloading

    @property
    def has_stalled(self) -> bool:
        """Whether its best head is on a smaller pass than the largest that it has tried."""
        return self._best_pass is not None and self._best_pass != max(self._passes, key=self._family.work)

    @property
    def trial_share(self) -> float:
        return super().trial_share if self._family.labelled <= Trunks.MANY_EXAMPLES else Trunks.TRIAL_SHARE_ON_MANY

    def owns(self, genome: Genome) -> bool:
        return genome.family == "head" and genome.trunk is not None and self._owns(genome.trunk)

    def least_seconds(self) -> float:
        own = Slice(0, is_top=False)
        return min((self._seconds_of(whole, own) for whole in self._further_passes()), default=math.inf)

    def least_testing_seconds(self) -> float:
        return min((self._shared.tested * self._pace(whole).scoring for whole in self._sizes()), default=0.0)

    def testing_seconds(self, network_ids: Collection[str]) -> float:
        # The best head that has out-of-fold logits joins nearly every model.
        likely = {*network_ids, self._best_out_of_fold[1]}
        passes = {self._untested[name] for name in likely if name in self._untested}
        return sum(self._shared.tested * self._pace(whole).scoring for whole in passes)

    def usable_seconds(self, own: Slice) -> float:
        """Say how much of a slice its next pass would take, which is nothing if none fits."""
        whole = self._next_pass(own)
        return self._seconds_of(whole, own) if whole else 0.0

    def work_for(self, own: Slice) -> Work | None:
        whole = self._next_pass(own)
        return self._begin_pass(whole, own, self._heads_in_a_pass(whole)) if whole else None

    def work_in_turn(self, moment: Moment, seconds: float) -> Work | None:
        workers = min(moment.free(), Trunks.MOST_SHARING) if self._shared.is_timed else 1
        own = Slice(min(seconds / workers, moment.time_left or math.inf), workers)
        if whole := self._next_pass(own):
            is_named = whole.is_pretrained and self._backbones.weights.named is not None
            return self._begin_pass(whole, own, Trunks.MOST_HEADS if is_named else Trunks.FEWEST_HEADS)
        # Another readout or bandwidth on features that are there costs only its fit.
        latest = max(self._passes, key=self._family.work, default=None)
        if latest and (heads := self._untried_heads(latest)) and own.seconds > 2 * self._fit_seconds(latest):
            return Work(self._candidate(heads[0], own), self._fit_seconds(latest))
        return None

    def due(self) -> Work | None:
        return self._due.popleft() if self._due else None

    def born(self, candidate: Candidate) -> None:
        super().born(candidate)
        self._tried.add(candidate.genome)
        self._passes.add(_whole_of(candidate.genome))

    def learn(self, candidate: Candidate, trial: Trial, speed: float | None) -> None:
        best_before = self.best_loss
        super().learn(candidate, trial, speed)
        outcome, trunk, whole = trial.outcome, candidate.genome.trunk, _whole_of(candidate.genome)
        assert trunk
        if self.best_loss < best_before:
            self._best_pass = whole
        if speed:
            self._backbones.note(trunk, outcome if isinstance(outcome, Failure) else None)
        if not isinstance(outcome, Success):
            self._due.clear()
            return
        self._readout_losses[trunk.readout] = min(
            outcome.comparable_loss, self._readout_losses.get(trunk.readout, math.inf)
        )
        if outcome.out_of_fold:
            self._best_out_of_fold = min(self._best_out_of_fold, (outcome.comparable_loss, candidate.id))
        if candidate.schedule.skips_test_set:
            self._untested[candidate.id] = whole
        if outcome.pace and speed:
            expected = self._expected_seconds(whole) / speed
            self._slowness.append(Pace(outcome.pace.learning / expected, outcome.pace.scoring / expected))

    def _expected_seconds(self, whole: Trunk) -> float:
        return Trunks.SCORING_COST * self._backbones.speed.seconds(self._family.work(whole))

    def _pace(self, whole: Trunk) -> Pace:
        measured, expected = self._slowness or [Pace(1.0, 1.0)], self._expected_seconds(whole)
        learning = statistics.median(each.learning for each in measured)
        scoring = statistics.median(each.scoring for each in measured)
        return Pace(learning * expected, scoring * expected)

    def _pass_seconds(self, whole: Trunk, own: Slice) -> float:
        pace, training = self._pace(whole), self._family.labelled - self._shared.validated
        return training * pace.learning + self._shared.scored(own) * pace.scoring

    def _fit_limit_on(self, whole: Trunk) -> float | None:
        """Give the most seconds of a head's fit. A quick pass is only a trial, so its heads are fitted coarsely."""
        in_proportion = max(Trunks.FIT_PER_PASS * self._pass_seconds(whole, Slice(0)), Trunks.FEWEST_FIT_SECONDS)
        return self._fit_limit and min(self._fit_limit, in_proportion)

    def _fit_seconds(self, whole: Trunk) -> float:
        exact = Trunks.SCORING_COST * self._backbones.speed.seconds_per_mac * exact_head_macs(self._family.labelled)
        return min(exact, self._fit_limit_on(whole) or 0.0)

    def _heads_in_a_pass(self, whole: Trunk) -> int:
        affordable = Trunks.FIT_PER_PASS * self._pass_seconds(whole, Slice(0)) / max(self._fit_seconds(whole), 1e-9)
        return int(min(max(affordable, Trunks.FEWEST_HEADS), Trunks.MOST_HEADS))

    def _seconds_of(self, whole: Trunk, own: Slice) -> float:
        return self._pass_seconds(whole, own) + self._heads_in_a_pass(whole) * self._fit_seconds(whole)

    def _further_passes(self) -> list[Trunk]:
        """List the passes that cost enough more than those so far to gain, and lose no further heads to the limits."""
        least = Trunks.LEAST_GROWTH * max(map(self._family.work, self._passes), default=0)
        heads = {whole: len(self._family.heads(whole)) for whole in self._sizes()}
        fewest = min(max(heads.values(), default=0), Trunks.MOST_HEADS) or 1
        return [whole for whole, count in heads.items() if count >= fewest and self._family.work(whole) >= least]

    def _next_pass(self, own: Slice) -> Trunk | None:
        fitting = [whole for whole in self._further_passes() if self._seconds_of(whole, own) <= own.work]
        if not self._shared.skips_test_set(own):
            return fitting[-1] if fitting else None
        # Its heads may join the model at the last moment, when no time has been left to run them on the test set.
        most = Trunks.MOST_TESTING_OVER_SLICE * own.work
        testable = [whole for whole in fitting if self._shared.tested * self._pace(whole).scoring <= most]
        return testable[-1] if testable else next(iter(fitting), None)

    def _untried_heads(self, whole: Trunk) -> list[Genome]:
        """List a pass's heads: those that have not been tried on any pass keep their places, and the best lead."""
        heads = [each for each in self._family.heads(whole) if each not in self._tried]
        best = min(self._readout_losses, key=self._readout_losses.__getitem__, default=None)
        first = next((each for each in heads if each.trunk and each.trunk.readout == best), None)
        return sorted(heads, key=lambda each: each is not first)

    def _begin_pass(self, whole: Trunk, own: Slice, count: int) -> Work | None:
        if not self._backbones.fetch(whole):
            return None
        seconds, fit = self._pass_seconds(whole, own), self._fit_seconds(whole)
        self._shared.revise(passes=(*self._shared.plan.passes, TrunkWork(whole.source, whole.side, seconds)))
        first, *others = (self._candidate(each, own) for each in self._untried_heads(whole)[:count])
        most_seconds = math.inf
        if own.rung is not None:
            most_seconds = Trunks.MOST_OVERRUN * (own.seconds + fit)
        # The workers of the other heads join in the pass, if they are free before it ends.
        self._due.extend(Work(each, fit, most_seconds) for each in others)
        helpers = max(1, own.workers - len(others))
        return Work(replace(first, workers=helpers), seconds + fit, most_seconds)

    def _candidate(self, genome: Genome, own: Slice) -> Candidate:
        new_id = self._shared.new_id()
        seed = Random(f"{self._shared.settings.seed}/pretrained/{new_id}").getrandbits(31)
        schedule = Schedule(1, self._fit_limit_on(_whole_of(genome)), skips_test_set=self._shared.skips_test_set(own))
        return Candidate(new_id, "search", genome, seed, schedule, new_id, rung=own.rung)


def filter_banks(counts: Collection[int], labelled: int) -> list[Trunk]:
    """List the banks of random filters whose features fit in memory, and at least the smallest."""
    most = max(Trunks.MOST_FILTERS_TIMES_SIGNALS / labelled, min(counts))
    return [Backbone(RANDOM_FILTERS, RANDOM_FILTERS).whole(count) for count in sorted(counts) if count <= most]


def _whole_of(genome: Genome) -> Trunk:
    """Give the frozen pass that a head's features come from."""
    assert genome.trunk
    return Backbone(genome.trunk.source, genome.trunk.architecture).whole(genome.trunk.side)
