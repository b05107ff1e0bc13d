"""Decide how one rung of a timed search is shared among the arms, from the portfolio or from the results so far."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from menndl.evolution.arms import Arm, Shared, Slice, chances
from menndl.evolution.heads import Heads
from menndl.evolution.policy import Ladder, Promotions, Trunks
from menndl.evolution.portfolio import FROM_SCRATCH
from menndl.evolution.trained_arms import TrainedArm


@dataclass(frozen=True)
class Planned:
    """One slice of a rung, in seconds of all its workers. `count` such slices are planned for its arm."""

    arm: Arm
    seconds: float
    promotes: bool
    count: int = 1


@dataclass
class Breeding:
    """An arm's time for new genomes on a rung: the `seconds` that it has left, and the `length` of each training."""

    seconds: float
    length: float
    count: int


@dataclass
class RungPlan:
    """What one rung has yet to hand out.

    Attributes:
        number: Its place, from 0.
        is_top: Whether it is the last.
        end: The time that should be left of the search when it ends.
        slices: The trials, passes and promotions, in order.
        breeding: The time for new genomes, which follows those.
    """

    number: int
    is_top: bool
    end: float
    slices: deque[Planned] = field(default_factory=deque)
    breeding: dict[TrainedArm, Breeding] = field(default_factory=dict)

    def slice(self, seconds: float, workers: int = 1, promotes: bool = False, count: int = 1) -> Slice:
        return Slice(seconds, workers, self.number, promotes, self.is_top, count)

    def seconds_by_arm(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for planned in self.slices:
            totals[planned.arm.name] = totals.get(planned.arm.name, 0.0) + planned.seconds
        for arm, breeding in self.breeding.items():
            totals[arm.name] = totals.get(arm.name, 0.0) + breeding.seconds
        return totals

    def breed(self, arm: TrainedArm, seconds: float, length: float) -> None:
        """Give an arm further time for new genomes, if that is worth a training of this length."""
        seconds += self.breeding[arm].seconds if arm in self.breeding else 0.0
        if seconds >= length / 2:
            self.breeding[arm] = Breeding(seconds, length, round(seconds / length))


@dataclass(frozen=True)
class Ending:
    """How a search ends: `members` names the ensemble's as it stands, which `cores` then run on the test set."""

    members: Callable[[], Collection[str]] = tuple
    cores: float = 1.0


class RungPlanner:
    """Fill in the plans of a search's rungs.

    Args:
        portfolio: The arms in the order in which they are tried. An arm comes once for each of its designs.
        shared: What they have in common.
        ending: What is needed to leave time for the test set.
    """

    def __init__(self, portfolio: Sequence[Arm], shared: Shared, ending: Ending) -> None:
        self.arms = list(dict.fromkeys(portfolio))
        self._portfolio, self._shared, self._ending = portfolio, shared, ending
        self._workers = shared.plan.workers

    def trained_steps(self, seconds: float) -> list[TrainedArm]:
        """List the steps that train, without those that a search of these seconds could not even finish once."""
        steps = [arm for arm in self._portfolio if isinstance(arm, TrainedArm)]
        largest_team = min(self._workers, self._shared.largest_team)
        affordable = [arm for arm in steps if arm.least_whole_seconds() <= seconds * largest_team]
        return affordable or [next(arm for arm in steps if arm.name == FROM_SCRATCH)]

    def fill(self, plan: RungPlan, capacity: float, time_left: float, next_rung: float) -> None:
        """Share out a rung.

        Args:
            plan: Its empty plan. Its end may be moved.
            capacity: The seconds that all workers have free until that end.
            time_left: The seconds that are left of the search.
            next_rung: The length of the rung above, or for the top rung its own.
        """
        if plan.is_top or any(arm.best_loss < math.inf for arm in self.arms):
            self._by_results(plan, capacity, time_left, next_rung)
        else:
            self._trials(plan, capacity, time_left)
            self._admit_untried(plan, [each.arm for each in plan.slices], time_left, next_rung)

    def _trials(self, plan: RungPlan, capacity: float, time_left: float) -> None:
        """Plan the first rung. Its steps get equal times where they can, so that their losses can be compared."""
        wall = time_left - plan.end
        steps = self._first_steps(capacity, wall, time_left)
        least = [arm.least_seconds() for arm in steps]
        level = _equal_share(least, capacity)
        for arm, own_least in zip(steps, least, strict=True):
            share = max(own_least, level)
            if isinstance(arm, TrainedArm):
                length = min(share, max(wall, own_least), _breeding_length(arm, share * steps.count(arm)))
                plan.slices.append(Planned(arm, length, promotes=False, count=steps.count(arm)))
                plan.breed(arm, share - length, length)
            else:
                plan.slices.append(Planned(arm, share, promotes=False))

    def _first_steps(self, capacity: float, wall: float, time_left: float) -> list[Arm]:
        """Take each arm once if it fits, in the portfolio's order, and further designs while all get equal times."""
        # The first arm that trains is taken in any case, so that the search ends with a network.
        taken: list[Arm] = [self.trained_steps(time_left)[0]]
        for arm in self.arms:
            workers = min(self._workers, Trunks.MOST_SHARING) if isinstance(arm, Heads) else 1
            room = min(capacity - sum(each.least_seconds() for each in taken), workers * wall)
            if arm not in taken and arm.least_seconds() <= room and self._can_be_tested(arm, time_left):
                taken.append(arm)
        longest = max(arm.least_seconds() for arm in taken if isinstance(arm, TrainedArm))
        spare = capacity - sum(max(arm.least_seconds(), longest) for arm in taken)
        steps: list[Arm] = []
        for arm in self._portfolio:
            if arm in taken and arm not in steps:
                steps.append(arm)
            elif arm in taken and spare >= longest:
                steps.append(arm)
                spare -= longest
        return steps

    def _can_be_tested(self, arm: Arm, time_left: float) -> bool:
        most = Ladder.NEWCOMERS_SHARE * time_left * self._ending.cores
        return self._shared.tests_every_network or arm.least_testing_seconds() <= most

    def _admit_untried(self, plan: RungPlan, planned: Collection[Arm], time_left: float, next_rung: float) -> float:
        """Plan a trial of each untried arm that now fits, and give their seconds. They prolong a lower rung."""
        is_named = self._shared.settings.pretrained not in ("auto", "none")
        used = 0.0
        for arm in self.arms:
            if arm.births or arm in planned or not (is_named or self._can_be_tested(arm, time_left)):
                continue
            # A brief training on the top rung could neither be promoted nor add much to the ensemble.
            if plan.is_top and not isinstance(arm, Heads):
                continue
            seconds = arm.least_seconds() + (arm.least_testing_seconds() if plan.is_top else 0.0)
            if used + seconds <= (Ladder.NAMED_SHARE if is_named else arm.trial_share) * next_rung * self._workers:
                plan.slices.appendleft(Planned(arm, seconds, promotes=plan.is_top))
                used += seconds
        if not plan.is_top:
            plan.end -= used / self._workers
        return used

    def _by_results(self, plan: RungPlan, capacity: float, time_left: float, next_rung: float) -> None:
        """Plan a later rung. Heads take as much of their share as a pass can use, and the other arms the rest."""
        shares = self._shares(plan.is_top, time_left)
        heads = {arm: share for arm, share in shares.items() if isinstance(arm, Heads)}
        trained = {arm: share for arm, share in shares.items() if isinstance(arm, TrainedArm)}
        if plan.is_top:
            plan.end = self._testing_seconds(plan, trained, capacity, time_left)
            capacity -= self._workers * plan.end
        admitted = self._admit_untried(plan, trained, time_left, next_rung)
        if plan.is_top:
            capacity -= admitted
        wall = time_left - plan.end
        passes = _passes(plan, heads, capacity, wall)
        promoted = _worth_promoting(trained, capacity - sum(each.seconds for each in passes), plan.is_top)
        only_heads_are_left = sum(heads.values()) > 1 - Ladder.LEAST_SHARE
        if only_heads_are_left or (passes and not promoted):
            passes = _passes(plan, heads, capacity / sum(heads.values()), wall)
        if only_heads_are_left:
            # Another backbone is a better use of what is left than an arm that is out of the race.
            planned = {each.arm for each in plan.slices}
            untried = [arm for arm in self.arms if isinstance(arm, Heads) and not arm.births and arm not in planned]
            spare = capacity - sum(each.seconds for each in passes)
            passes += _passes(plan, dict.fromkeys(untried[:1], 1.0), spare, wall)
        plan.slices += passes
        rest = capacity - sum(each.seconds for each in passes)
        # Whatever is left goes to the best arm that trains.
        promoted = promoted or {next(iter(trained)): 1.0}
        for arm, share in promoted.items():
            self._trainings(plan, arm, rest * share / sum(promoted.values()), wall)

    def _shares(self, is_top: bool, time_left: float) -> dict[Arm, float]:
        """Give the shares of the arms that stay in the race, the best first. One that trains always stays."""
        found = chances(self._losses_to_compare(), self._shared.validated)
        # What the top rung gives to a runner-up can no longer reveal a winner, so it favours the leader more.
        weights = {arm: chance**2 if is_top else chance for arm, chance in found.items()}
        ranked = sorted(weights, key=lambda arm: -weights[arm])
        kept = {arm: weights[arm] for arm in ranked if weights[arm] >= Ladder.LEAST_SHARE * sum(weights.values())}
        if not any(isinstance(arm, TrainedArm) for arm in kept):
            arm = next((each for each in ranked if isinstance(each, TrainedArm)), self.trained_steps(time_left)[0])
            kept[arm] = Ladder.LEAST_SHARE * sum(kept.values()) or 1.0
        return {arm: weight / sum(kept.values()) for arm, weight in kept.items()}

    def _losses_to_compare(self) -> dict[Arm, float]:
        """Give each arm's least loss, with a handicap for heads where more time would gain them less than the others.

        That is so once a larger pass has gained nothing, and while the best training has yet to see every example.
        """
        trained = [arm for arm in self.arms if isinstance(arm, TrainedArm)]
        is_early = min(trained, key=lambda arm: arm.best_loss).epochs_of_best < 1
        losses = {arm: arm.best_loss for arm in self.arms}
        for arm in self.arms:
            if isinstance(arm, Heads) and (is_early or arm.has_stalled):
                losses[arm] *= Ladder.HANDICAP_OF_HEADS
        return losses

    def _testing_seconds(
        self, plan: RungPlan, trained: Mapping[TrainedArm, float], capacity: float, time_left: float
    ) -> float:
        """Estimate how long the members that skipped the test set will take over it, once the search has ended."""
        if self._shared.tests_every_network or not self._shared.tested or not any(arm.births for arm in self.arms):
            return 0.0
        members, seconds = set(self._ending.members()), 0.0
        for arm, share in trained.items():
            length = share * capacity / self._promotions(arm, share * capacity, time_left)
            members.discard(arm.goes_on_from(plan.slice(length, promotes=True)) or "")
            if arm.breeds_on_top_rung:
                seconds += Promotions.MOST_IN_A_RUNG * arm.least_testing_seconds()
        seconds += sum(arm.testing_seconds(members) for arm in self.arms)
        return min(seconds / self._ending.cores, Ladder.MOST_SHARE_FOR_TESTING * time_left)

    def _promotions(self, arm: TrainedArm, seconds: float, wall: float) -> int:
        """Count the trainings that these seconds are best divided into. Both their number and their length grow."""
        worth = round(math.sqrt(seconds / arm.ample_seconds()))
        if arm.has_stalled and not arm.breeds_on_top_rung:
            # Its last promotion gained nothing from its length, so more and shorter ones are the better bet.
            worth *= 2
        needed = round(seconds / (wall * self._shared.largest_team))
        return min(max(1, worth, needed), Promotions.MOST_IN_A_RUNG)

    def _trainings(self, plan: RungPlan, arm: TrainedArm, seconds: float, wall: float) -> None:
        """Divide an arm's share between promotions and new genomes."""
        if seconds <= 0:
            return
        count = self._promotions(arm, seconds, wall)
        length = min(seconds / count, wall * self._shared.largest_team)
        if not plan.is_top:
            count = 1
        elif arm.breeds_on_top_rung:
            count = math.ceil(count / 2)
        plan.slices += [Planned(arm, length, promotes=True, count=count)] * count
        rest = seconds - count * length
        plan.breed(arm, rest, min(_breeding_length(arm, rest), length, wall))


def _passes(plan: RungPlan, shares: Mapping[Heads, float], capacity: float, wall: float) -> list[Planned]:
    """Plan, for each arm of heads, the most valuable further pass within its share, if there is one."""
    planned = []
    for arm, share in shares.items():
        most = min(share * capacity, Trunks.MOST_SHARING * wall)
        if seconds := arm.usable_seconds(plan.slice(most, promotes=True)):
            planned.append(Planned(arm, seconds, promotes=True))
    return planned


def _worth_promoting(shares: Mapping[TrainedArm, float], seconds: float, is_top: bool) -> dict[TrainedArm, float]:
    """Leave out, from the worst on, the arms whose share would buy little more than their best has had."""
    kept = dict(shares)
    for arm in reversed(list(shares)):
        if seconds * kept[arm] / sum(kept.values()) < arm.least_promotion_seconds(is_top):
            del kept[arm]
    return kept


def _breeding_length(arm: TrainedArm, seconds: float) -> float:
    """Give the length of each new genome's training, if an arm has these seconds for them."""
    least = arm.least_breeding_seconds()
    return max(least, math.sqrt(max(seconds, 0.0) * least / Promotions.EXPLORED_FACTOR))


def _equal_share(least: Sequence[float], total: float) -> float:
    """Give the equal share of a total that is left to the others, once those who need more have their least."""
    needs = sorted(least)
    while needs[1:] and needs[-1] > total / len(needs):
        total -= needs.pop()
    return total / len(needs)
