"""What the scheduler and its arms tell one another. An arm is one kind of network, with its sizes and its results."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from menndl.evolution.policy import Ladder
from menndl.genome.interface import Genome
from menndl.settings import Settings
from menndl.store.plan import Plan
from menndl.store.run import network_id
from menndl.store.trial import Candidate, Success, Trial


@dataclass(frozen=True)
class Moment:
    """A free worker, and what is left to hand out.

    Attributes:
        time_left: The seconds until the search must end, if there is a clock.
        capacity: The seconds that all workers have free until then, or without a clock the networks that are left.
        slot: The worker.
        free: Counts the workers that could now form a team.
    """

    time_left: float | None
    capacity: float
    slot: int = 0
    free: Callable[[], int] = lambda: 1

    def team(self, planned: int) -> int:
        """Size a team of about this many, so that no few workers are left over."""
        free = self.free() if planned > 1 else 1
        return free if free < 1.5 * planned else planned


@dataclass(frozen=True)
class Slice:
    """The time that an arm is given for one network.

    Attributes:
        seconds: How long it may take. Without a clock, that is how long it would take at a nominal speed.
        workers: The size of its team.
        rung: Its rung, from 0, if the search has rungs.
        promotes: Whether it is for one of the arm's best genomes, and not for a new one.
        is_top: Whether no higher rung follows.
        count: About how many such slices the arm gets on this rung.
        speed: The worker's speed over that of the usual one.
    """

    seconds: float
    workers: int = 1
    rung: int | None = None
    promotes: bool = False
    is_top: bool = True
    count: int = 1
    speed: float = 1.0

    @property
    def work(self) -> float:
        """The seconds that one worker of the usual speed would need to do as much."""
        return self.seconds * self.workers * self.speed


@dataclass(frozen=True)
class Work:
    """A candidate, and the seconds that it should take of all its workers. It is ended after `most_seconds`."""

    candidate: Candidate
    worker_seconds: float
    most_seconds: float = math.inf


@dataclass
class Shared:
    """What a search's arms have in common.

    Attributes:
        settings: The run's.
        plan: What has been decided so far. `record` is told of each change.
        numbers: Those of the networks to come.
        refits: Whether networks of the top rung end by learning from the validation examples too.
        largest_team: The most workers that can share one training.
        is_timed: Whether there is a clock.
        validated: The number of validation examples.
        tested: The number of test examples that a network scores, if it scores any.
        tests_every_network: Whether the networks of lower rungs score them too, as none could do so later.
    """

    settings: Settings
    plan: Plan
    numbers: Iterator[int]
    refits: bool = False
    record: Callable[[Plan], None] = lambda plan: None
    largest_team: int = 1
    is_timed: bool = False
    validated: int = 0
    tested: int = 0
    tests_every_network: bool = True

    def new_id(self) -> str:
        return network_id(self.settings, next(self.numbers))

    def revise(self, **changes: Any) -> None:
        if (plan := replace(self.plan, **changes)) != self.plan:
            self.plan = plan
            self.record(plan)

    def skips_test_set(self, own: Slice) -> bool:
        """Tell whether a network leaves the test set for later, since it is not likely to be a member."""
        return not self.tests_every_network and not (own.is_top and own.promotes)

    def scored(self, own: Slice) -> int:
        return self.validated + (0 if self.skips_test_set(own) else self.tested)


class Arm:
    """Make candidates of one kind for the slices that it is given. Times are in seconds of one usual worker."""

    def __init__(self, name: str, shared: Shared) -> None:
        self.name = name
        self.births = 0
        # The least loss of its networks on the validation examples.
        self.best_loss = math.inf
        self._shared = shared

    @property
    def is_downloading(self) -> bool:
        """Whether it may have no candidate only because weights have yet to arrive."""
        return False

    @property
    def trial_share(self) -> float:
        """The most that its first trial may cost, as a share of the rung that the trial helps to decide."""
        return Ladder.NEWCOMERS_SHARE

    def owns(self, genome: Genome) -> bool:
        raise NotImplementedError

    def least_seconds(self) -> float:
        """Give the time of the smallest network that is worth judging, without the test set."""
        raise NotImplementedError

    def testing_seconds(self, network_ids: Collection[str]) -> float:
        """Give the time to run on the test set those of these networks that are its own and have skipped it."""
        raise NotImplementedError

    def least_testing_seconds(self) -> float:
        """Give the time to run the smallest network on the test set."""
        raise NotImplementedError

    def work_for(self, own: Slice) -> Work | None:
        """Make a candidate for a slice of a rung, if there is one."""
        raise NotImplementedError

    def work_in_turn(self, moment: Moment, seconds: float) -> Work | None:
        """Make a candidate in a search without rungs, which takes at most these seconds of all its workers."""
        raise NotImplementedError

    def due(self) -> Work | None:
        """Give the rest of what its last slice has paid for."""
        return None

    def born(self, candidate: Candidate) -> None:
        """Note a candidate of its own that has been handed out, in this job or an earlier one."""
        self.births += 1

    def learn(self, candidate: Candidate, trial: Trial, speed: float | None) -> None:
        """Note the result of a candidate of its own. `speed` is its worker's, unless that was in an earlier job."""
        if isinstance(success := trial.outcome, Success):
            losses = (success.validation_loss, success.loss, math.inf)
            self.best_loss = min(self.best_loss, next(each for each in losses if each is not None))


def chances(best_losses: Mapping[Arm, float], validated: int) -> dict[Arm, float]:
    """Give each arm whose loss is finite about its chance of being the best on the next rung."""
    # One more mistake is allowed for, since a few examples can all be right by luck.
    losses = {arm: loss + 1 / max(1, validated) for arm, loss in best_losses.items() if loss < math.inf}
    deviation = math.hypot(Ladder.DRIFT, Ladder.SPREAD_OF_LOSSES / math.sqrt(max(1, validated)))
    # A logistic function of 1.7 x is close to the normal distribution's at x.
    odds = {arm: (min(losses.values()) / loss) ** (1.7 / deviation) for arm, loss in losses.items()}
    return {arm: each / sum(odds.values()) for arm, each in odds.items()}
