"""Scale the leaders of the exploring phase up for one long training, each to the speed of its worker."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping

from menndl.evolution.breeding import Offspring
from menndl.evolution.policy import Finals
from menndl.evolution.predictor import ScoreModel
from menndl.genome.interface import GenomeFamily
from menndl.store.plan import Trainings


class WorkerSpeeds:
    """Estimate each slot's speed as a multiple of the usual: by its kind of device, then by its latest trainings."""

    def __init__(self, by_device: Mapping[int, float] | None = None) -> None:
        self._by_device = by_device or {}
        self._by_slot: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._total, self._count, self._planned = 0.0, 0, 0.0

    @property
    def overall(self) -> float:
        """How many times faster trainings run than the plan has it."""
        enough = self._count >= 2 * Finals.FEWEST_TIMINGS
        return math.exp(self._total / self._count - self._planned) if enough else 1.0

    def rebase(self) -> None:
        """Note that the plan now has the speed that was observed."""
        self._planned += math.log(self.overall)

    def observe(self, slot: int, planned_seconds: float, seconds: float) -> None:
        timings = self._by_slot[slot]
        self._total, self._count = self._total - sum(timings), self._count - len(timings)
        timings.append(self._planned + math.log(planned_seconds / max(seconds, 1e-9)))
        self._total, self._count = self._total + sum(timings), self._count + len(timings)

    def of(self, slot: int) -> float:
        speed, largest = self._by_device.get(slot, 1.0), Finals.LARGEST_GAP
        if len(timings := self._by_slot.get(slot, ())) >= Finals.FEWEST_TIMINGS:
            speed = math.exp(statistics.median(timings) - self._total / self._count)
        return 1.0 if 1 / Finals.LEAST_GAP < speed < Finals.LEAST_GAP else min(max(speed, 1 / largest), largest)


def finalist(
    number: int, model: ScoreModel, genomes: GenomeFamily, plan: Trainings, speed: float, keep_cost: bool
) -> Offspring:
    """Make the finalist with this number. With `keep_cost`, the leaders are a front, and each keeps its size."""
    finals = plan.finals
    assert finals
    networks, variants = finals.networks, len(Finals.VARIANTS)
    count = min(Finals.MOST_LEADERS, max(variants, networks // (1 if keep_cost else variants)))
    leaders = model.leaders(count) if keep_cost else model.varied_leaders(count)
    turn, place = divmod(number, len(leaders))
    leader, (share, regularise) = leaders[place], Finals.VARIANTS[(turn + place) % len(Finals.VARIANTS)]
    macs = (
        genomes.express(leader.genome).cost().macs if keep_cost else share * finals.macs * speed**Finals.SIZE_EXPONENT
    )
    roomier = genomes.limited_to(finals.largest_macs * max(1, speed))
    return Offspring(roomier.scale(leader.genome, macs, regularise, finals.epochs / plan.epochs), (leader.id,))
