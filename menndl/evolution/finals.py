"""Scale the leaders of the exploring phase up for one long training, each to the speed of its worker."""

import math
import statistics
from collections import defaultdict, deque

from menndl.evolution.breeding import Offspring
from menndl.evolution.plan import Plan
from menndl.evolution.predictor import ScoreModel
from menndl.genome.interface import GenomeFamily

# Finalists take turns at these: a share of the planned cost, and whether to use the recipe for long trainings.
_VARIANTS = ((1, True), (1 / 3, True), (1, False), (1 / 2, True))
_MOST_LEADERS = 16
# A worker's speed is judged on networks that differ, so only a large and repeated gap counts.
_FEWEST_TIMINGS, _LEAST_GAP, _LARGEST_GAP = 2, 1.5, 8.0
# The part of a slower worker's loss that is taken from its network's size, as an exponent. The rest costs epochs.
_SIZE_EXPONENT = 0.6


class WorkerSpeeds:
    """Estimate each slot's speed, as a multiple of the mean of all slots' latest trainings."""

    def __init__(self) -> None:
        self._by_slot: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._total, self._count = 0.0, 0

    def observe(self, slot: int, expected_seconds: float, seconds: float) -> None:
        timings = self._by_slot[slot]
        self._total, self._count = self._total - sum(timings), self._count - len(timings)
        timings.append(math.log(expected_seconds / max(seconds, 1e-9)))
        self._total, self._count = self._total + sum(timings), self._count + len(timings)

    def of(self, slot: int) -> float:
        if len(timings := self._by_slot.get(slot, ())) < _FEWEST_TIMINGS:
            return 1.0
        speed = math.exp(statistics.median(timings) - self._total / self._count)
        return 1.0 if 1 / _LEAST_GAP < speed < _LEAST_GAP else min(max(speed, 1 / _LARGEST_GAP), _LARGEST_GAP)


def finalist(
    number: int, model: ScoreModel, genomes: GenomeFamily, plan: Plan, speed: float, keep_cost: bool
) -> Offspring:
    """Make the finalist with this number. With `keep_cost`, the leaders are a front, and each keeps its size."""
    finals = plan.finals
    assert finals
    count = min(_MOST_LEADERS, max(len(_VARIANTS), finals.networks // (1 if keep_cost else len(_VARIANTS))))
    leaders = model.leaders(count) if keep_cost else model.varied_leaders(count)
    turn, place = divmod(number, len(leaders))
    leader, (share, regularise) = leaders[place], _VARIANTS[(turn + place) % len(_VARIANTS)]
    macs = genomes.express(leader.genome).cost().macs if keep_cost else share * finals.macs * speed**_SIZE_EXPONENT
    roomier = genomes.limited_to(finals.largest_macs * max(1, speed))
    return Offspring(roomier.scale(leader.genome, macs, regularise, finals.epochs / plan.epochs), (leader.id,))
