"""What the scheduler and its arms tell one another. An arm is one way to spend a worker's time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from menndl.evolution.workers import Pilot
from menndl.settings import Settings
from menndl.store.plan import Plan
from menndl.store.run import network_id
from menndl.store.trial import Candidate, Failure, PilotResult, Trial

Work = Candidate | Pilot


@dataclass(frozen=True)
class Moment:
    """A free worker, and what is left: of the time, if there is a clock, and of all workers' seconds or of networks.

    A `trial` is a slice of this many seconds, which must not commit the worker for longer. `free` counts the workers
    that could now form a team.
    """

    time_left: float | None
    capacity: float
    slot: int = 0
    trial: float | None = None
    free: Callable[[], int] = lambda: 1

    def team(self, planned: int) -> int:
        """Size a team of about this many, so that no few workers are left over."""
        free = self.free() if planned > 1 else 1
        return free if free < 1.5 * planned else planned


@dataclass(frozen=True)
class Offer:
    """A slice that an arm could use, in workers' seconds or, without a clock, as one network.

    `start` makes its work, or finds that there is none. An arm that can tell what share of its pilot's loss the slice
    should leave says so in `loss_left`.
    """

    seconds: float
    start: Callable[[], Work | None]
    loss_left: float | None = None


@dataclass
class Shared:
    """What a search's arms have in common. `record` is told of each new plan."""

    settings: Settings
    plan: Plan
    numbers: Iterator[int]
    refits: bool = False
    record: Callable[[Plan], None] = lambda plan: None
    largest_team: int = 1

    def new_id(self) -> str:
        return network_id(self.settings, next(self.numbers))

    def revise(self, **changes: Any) -> None:
        if (plan := replace(self.plan, **changes)) != self.plan:
            self.plan = plan
            self.record(plan)


class Arm:
    """Propose work, and say what it should cost. An arm is told of every candidate, its own and the others'."""

    name: str

    def due(self, moment: Moment) -> Work | None:
        """Give work that needs no comparing: a pilot, or the rest of what the arm has been granted."""
        return None

    def wait(self, moment: Moment) -> float:
        """Say for about how many seconds the arm cannot be judged, as it awaits a pilot or its weights."""
        return 0.0

    def offer(self, moment: Moment) -> Offer | None:
        raise NotImplementedError

    def born(self, candidate: Candidate) -> None:
        """Note a candidate that has been handed out, in this job or an earlier one."""

    def learn(self, candidate: Candidate, trial: Trial, slot: int | None) -> None:
        """Note a result. One from an earlier job has no `slot`."""

    def piloted(self, pilot: Pilot, result: PilotResult | Failure) -> None:
        """Note the result of one of the arm's own pilots."""
