"""Successive halving with no waiting: a candidate takes along the scores that it must reach to go on."""

import statistics
from collections import deque
from collections.abc import Sequence

from menndl.trial import Rung

_RUNGS = (0.25, 0.5)
_FEWEST_SCORES = 4
# Only the latest scores count, so that the bar rises with the population.
_REMEMBERED = 32


class Halving:
    def __init__(self) -> None:
        self._scores: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in _RUNGS]

    def rungs(self) -> tuple[Rung, ...]:
        return tuple(
            Rung(progress, statistics.median_low(scores) if len(scores) >= _FEWEST_SCORES else None)
            for progress, scores in zip(_RUNGS, self._scores, strict=True)
        )

    def observe(self, rung_scores: Sequence[float]) -> None:
        for scores, score in zip(self._scores, rung_scores, strict=False):
            scores.append(score)
