"""Share out a search that has no rungs: one with a budget of networks, with set epochs, or under the paper protocol."""

import math
from collections import defaultdict
from collections.abc import Sequence

from menndl.evolution.arms import Arm, Moment, Shared, Work, chances
from menndl.evolution.from_scratch import FromScratch
from menndl.evolution.heads import Heads
from menndl.evolution.policy import Turns


class InTurns:
    """Try each arm once, and then give each about as many turns as its chance of being the best.

    Args:
        arms: In the portfolio's order.
        shared: What they have in common.
        most: The budget of networks, if there is one. Otherwise turns are weighed by their seconds.
        nominal_seconds: What one network counts as, where there is no clock.
    """

    def __init__(self, arms: Sequence[Arm], shared: Shared, most: int | None, nominal_seconds: float = 1.0) -> None:
        # A head takes a moment, and a small budget of networks has no room for every arm.
        self._arms = sorted(arms, key=lambda arm: not isinstance(arm, Heads))
        self._shared, self._most, self._nominal_seconds = shared, most, nominal_seconds
        self._seconds: dict[Arm, float] = defaultdict(float)

    def next(self, moment: Moment) -> Work | None:
        arms = [arm for arm in self._arms if isinstance(arm, FromScratch) or self._has_room_for_others()]
        for arm in arms:
            if work := arm.due():
                return work
        shares = chances({arm: arm.best_loss for arm in arms}, self._shared.validated)
        seconds_left = moment.capacity * (self._nominal_seconds if moment.time_left is None else 1)

        def place_in_queue(arm: Arm) -> tuple[bool, float]:
            used = arm.births if self._most else self._seconds[arm]
            return arm.births > 0, used / max(shares.get(arm, Turns.LEAST_SHARE), 1e-9)

        for arm in sorted(arms, key=place_in_queue):
            share = 1.0 if self._shared.settings.pretrained not in ("auto", "none") else shares.get(arm, 0.0)
            if work := arm.work_in_turn(moment, seconds_left * min(max(share, Turns.LEAST_SHARE), Turns.MOST_SHARE)):
                self._seconds[arm] += work.worker_seconds
                return work
        return None

    def ended(self, network_id: str) -> None:
        """Do nothing, since no turn waits for another."""

    def _has_room_for_others(self) -> bool:
        """Keep some of a budget of networks for those from scratch, since a head takes up one in a second."""
        is_named = self._shared.settings.pretrained != "auto"
        most = max(int(Turns.MOST_NETWORKS_SHARE * self._most), is_named) if self._most else math.inf
        return sum(arm.births for arm in self._arms if not isinstance(arm, FromScratch)) < most
