"""What a network adds to the ensemble of the fittest so far."""

import heapq
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ensemble.calibration import fit_temperature, tempered
from ensemble.combination import softmax

_MEMBERS = 8
_NEWCOMER_WEIGHT = 0.25
_REMEMBERED = 512


class Contributions:
    """Holds one number for each validation image of a bounded number of networks, and reads the rest again."""

    def __init__(self, validation_logits: Callable[[str], np.ndarray], labels: np.ndarray) -> None:
        self._logits, self._labels = validation_logits, labels
        self._fittest: list[tuple[float, str]] = []
        self._belief = lru_cache(_REMEMBERED)(self._belief_in_true_class)

    def observe(self, network_id: str, fitness: float) -> None:
        self._fittest = heapq.nlargest(_MEMBERS, [*self._fittest, (fitness, network_id)])

    def of(self, network_id: str) -> float:
        """The fall in log loss when this network joins the others."""
        others = [self._belief(member) for _, member in self._fittest if member != network_id]
        if not others:
            return 0.0
        without = np.mean(others, axis=0)
        joined = (1 - _NEWCOMER_WEIGHT) * without + _NEWCOMER_WEIGHT * self._belief(network_id)
        return float(np.log(joined / without).mean())

    def _belief_in_true_class(self, network_id: str) -> np.ndarray:
        # Calibrated, or a network would gain merely by smoothing its labels less.
        probabilities = softmax(self._logits(network_id))
        calibrated = tempered(probabilities, fit_temperature(probabilities, self._labels))
        return calibrated[np.arange(len(self._labels)), self._labels].clip(min=1e-15)
