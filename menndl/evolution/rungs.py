"""Run a timed search in rungs, each about three times as long as the one before, whose results decide the next.

The first rung tries the portfolio in order, as far as its time allows. Each later one is shared among the arms by their
chances of being the best, and promotes their best genomes. An arm with more time than one training can use breeds too.
Nothing here forecasts a loss: only costs are estimated, from the speeds that the rungs below have measured.

A moment is given as the time that is then left of the search.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from menndl.evolution.arms import Arm, Moment, Shared, Slice, Work
from menndl.evolution.heads import Heads
from menndl.evolution.policy import Ladder, Trunks
from menndl.evolution.rung_plans import Ending, Planned, RungPlan, RungPlanner
from menndl.evolution.trained_arms import TrainedArm
from menndl.store.plan import Rung


class Rungs:
    """Have each rung planned when the one before has reported, and hand out its slices.

    Args:
        portfolio: The arms in the order in which they are tried. An arm comes once for each of its designs.
        shared: What they have in common.
        spent: The seconds of the run's earlier jobs. The rungs divide the whole budget, not this job's part of it.
        speeds: Each slot's speed over that of the usual worker.
        ending: What is needed to leave time for the test set.
    """

    def __init__(
        self,
        portfolio: Sequence[Arm],
        shared: Shared,
        spent: float = 0.0,
        speeds: Mapping[int, float] | None = None,
        ending: Ending | None = None,
    ) -> None:
        self._planner = RungPlanner(portfolio, shared, ending or Ending())
        self._shared, self._spent, self._speeds = shared, spent, speeds or {}
        self._workers = shared.plan.workers
        # When the first rung begins, and then when each ends.
        self._bounds: list[float] = []
        self._plan: RungPlan | None = None
        self._running: set[str] = set()

    def next(self, moment: Moment) -> Work | None:
        time_left = moment.time_left
        assert time_left is not None
        if self._plan is None:
            self._bounds = self._rung_bounds(time_left)
            self._plan = self._plan_rung(0, moment, time_left)
        while not (work := self._from_plan(self._plan, moment, time_left)):
            if self._plan.is_top or self._must_wait(self._plan, time_left):
                return None
            self._plan = self._plan_rung(self._plan.number + 1, moment, time_left)
        self._running.add(work.candidate.id)
        if self._plan.is_top:
            return replace(work, most_seconds=min(work.most_seconds, time_left - self._plan.end))
        return work

    def ended(self, network_id: str) -> None:
        self._running.discard(network_id)

    def _rung_bounds(self, time_left: float) -> list[float]:
        """Fix as many rungs as leave the first enough time to compare two steps of the portfolio."""
        total = time_left + self._spent
        steps = self._planner.trained_steps(total)
        trials = [arm.least_seconds() for arm in steps[:2]]
        needed = max(*trials, sum(trials) / self._workers) if trials[1:] else math.inf
        # Whichever network wins must also be run on the test set.
        usable = total - steps[0].least_testing_seconds() / min(self._workers, self._shared.largest_team)
        count = 1
        while count < Ladder.MOST_RUNGS and usable / Ladder.GROWTH**count >= needed:
            count += 1
        return [total, *(total - usable / Ladder.GROWTH**above for above in range(count - 1, 0, -1)), 0.0]

    def _length_of(self, number: int) -> float:
        return self._bounds[number] - self._bounds[number + 1]

    def _must_wait(self, plan: RungPlan, time_left: float) -> bool:
        """Tell whether results that would decide the next rung are still to come, and not overdue."""
        return bool(self._running) and time_left > plan.end - Ladder.PATIENCE * self._length_of(plan.number + 1)

    def _plan_rung(self, number: int, moment: Moment, time_left: float) -> RungPlan:
        top = len(self._bounds) - 2
        # A job that takes up a run skips the rungs of which less than half is left.
        while number < top and time_left < self._bounds[number + 1] + self._length_of(number) / 2:
            number += 1
        plan = RungPlan(number, number == top, self._bounds[number + 1])
        next_rung = time_left if plan.is_top else self._length_of(number + 1)
        self._planner.fill(plan, self._capacity(plan, moment), time_left, next_rung)
        seconds = plan.seconds_by_arm()
        shares = {name: round(each / sum(seconds.values()), 2) for name, each in seconds.items()}
        rung = Rung(number + 1, top + 1, round(time_left - plan.end, 1), shares)
        self._shared.revise(rungs=(*self._shared.plan.rungs, rung))
        return plan

    def _capacity(self, plan: RungPlan, moment: Moment) -> float:
        """Give the seconds that all workers have free until a rung ends."""
        return max(moment.capacity - self._workers * plan.end, 1e-3)

    def _from_plan(self, plan: RungPlan, moment: Moment, time_left: float) -> Work | None:
        for arm in self._planner.arms:
            if work := arm.due():
                return work
        left = time_left - plan.end
        for _ in range(len(plan.slices)):
            own = self._fitted(plan, plan.slices[0], moment, left)
            planned = plan.slices.popleft()
            if own and (work := planned.arm.work_for(own)):
                return work
            if planned.arm.is_downloading and left > 0:
                plan.slices.append(planned)
        return self._new_genome(plan, moment, left)

    def _fitted(self, plan: RungPlan, planned: Planned, moment: Moment, left: float) -> Slice | None:
        """Fit a planned slice to the time that is really left, and give it as many workers as it needs for that."""
        arm, speed = planned.arm, self._speeds.get(moment.slot, 1.0)
        if planned.promotes and left <= 0:
            return None
        if isinstance(arm, Heads):
            # Its estimate chose the pass, so a little room keeps rounding from ruling that out.
            seconds = 1.001 * planned.seconds
            workers = moment.team(min(math.ceil(seconds / max(left, 1e-3)), Trunks.MOST_SHARING))
            return plan.slice(seconds / workers, workers, planned.promotes)
        if not planned.promotes:
            seconds = min(planned.seconds / speed, max(left, planned.seconds))
            return replace(plan.slice(seconds, count=planned.count), speed=speed)
        seconds = planned.seconds * self._capacity(plan, moment) / sum(plan.seconds_by_arm().values())
        workers = moment.team(min(max(1, round(seconds / left)), self._shared.largest_team))
        wall = left if seconds / workers > Ladder.NEARLY_ALL * left else seconds / workers
        if arm.births and wall * workers < arm.least_seconds() / 2:
            return None
        return replace(plan.slice(wall, workers, promotes=True, count=planned.count), speed=speed)

    def _new_genome(self, plan: RungPlan, moment: Moment, left: float) -> Work | None:
        """Breed for the arm that has most time left for it, or else for the best one, so that no worker is idle."""
        owed = [arm for arm, each in plan.breeding.items() if each.seconds >= each.length / 2]
        arms = sorted(owed, key=lambda arm: -plan.breeding[arm].seconds)
        if plan.is_top or plan.slices or self._running:
            trained = [arm for arm in self._planner.arms if isinstance(arm, TrainedArm)]
            ready = [arm for arm in trained if not arm.is_downloading and arm.least_seconds() < math.inf]
            arms.append(min(ready, key=lambda arm: arm.best_loss))
        is_first = not any(arm.births for arm in self._planner.arms)
        speed = self._speeds.get(moment.slot, 1.0)
        for arm in arms:
            breeding, least = plan.breeding.get(arm), arm.least_seconds()
            # Slices that are still planned wait for a download, and then for this training.
            length = breeding.length if breeding else least if plan.slices else arm.least_breeding_seconds()
            if plan.is_top and not plan.slices:
                # No rung is left on which a brief training could grow, so it must be able to join the model as it is.
                least = max(least, min(length / 2, arm.least_promotion_seconds(is_top=False)))
                least += arm.least_testing_seconds()
            if left < least and not (is_first and plan.is_top):
                continue
            # Equal lengths that end with the rung. A slower worker gets longer, so that its results can be compared.
            seconds = left / max(1, round(left * speed / length))
            own = plan.slice(seconds, count=breeding.count if breeding else 1)
            if work := arm.work_for(replace(own, speed=speed)):
                if breeding:
                    breeding.seconds -= seconds
                return work
        return None
