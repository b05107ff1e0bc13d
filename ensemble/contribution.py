"""What a network adds to the ensemble of the fittest so far."""

import heapq
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ensemble.combination import calibrated_on
from ensemble.pool import Scoring

_MEMBERS = 8
_NEWCOMER_WEIGHT = 0.25
_REMEMBERED, _LARGEST_LOSS = 512, 100


def calibrated_losses(task: Scoring, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Give each example's loss at the best temperature. Without that, less label smoothing would seem a gain."""
    return task.losses(calibrated_on(task, task.link(logits), targets), targets).clip(max=_LARGEST_LOSS)


class Contributions:
    """Measure what networks add to the ensemble. It caches a bounded number of them, and reads the rest again."""

    def __init__(self, task: Scoring, validation_logits: Callable[[str], np.ndarray], targets: np.ndarray) -> None:
        self._task, self._logits, self._targets = task, validation_logits, targets
        self._fittest: list[tuple[float, str]] = []
        self._likelihoods = lru_cache(_REMEMBERED)(self._likelihoods_of_targets)

    def observe(self, network_id: str, fitness: float) -> None:
        self._fittest = heapq.nlargest(_MEMBERS, [*self._fittest, (fitness, network_id)])

    def of(self, network_id: str) -> float:
        """Compute the fall in loss when this network joins the fittest others."""
        others = [self._likelihoods(member) for _, member in self._fittest if member != network_id]
        if not others:
            return 0.0
        without = np.mean(others, axis=0)
        joined = (1 - _NEWCOMER_WEIGHT) * without + _NEWCOMER_WEIGHT * self._likelihoods(network_id)
        return float(np.log(joined / without).mean())

    def _likelihoods_of_targets(self, network_id: str) -> np.ndarray:
        return np.exp(-calibrated_losses(self._task, self._logits(network_id), self._targets))
