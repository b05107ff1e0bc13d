"""What the tasks share in scoring, and the base of those that have one target for each output."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ensemble.pool import Cutoffs
from menndl.task.metrics import Measured

Metric = Callable[[np.ndarray, np.ndarray], float]
CUSTOM_METRICS: dict[str, Metric] = {}
LEAST_PROBABILITY = 1e-15
# Of every interval and set.
COVERAGE = 0.95
# The temperature stays within this factor of one.
_LARGEST_TEMPERATURE = 5.0
_TITLES = {"accuracy": "accuracy", "r2": "R²", "auc": "mean AUC"}


def score_title(name: str) -> str:
    return _TITLES[name]


def readable_score(name: str, value: float) -> str:
    """Print a task's headline score: an accuracy as a percentage, and any other with its name."""
    return f"{value:.2%}" if name == "accuracy" else f"{score_title(name)} {value:.4f}"


def fitness(measured: Measured, name: str) -> float:
    """Give a metric so that more is better. One that the examples leave undefined is at the level of chance."""
    return measured.value(name, 0.5 * (name == "auc")) * (-1 if name in ("log_loss", "rmse", "mae") else 1)


def conformal_rank(count: float) -> int:
    """Count how many of this many independent held-out scores a new one may exceed, and keep the promised coverage."""
    return int((1 - COVERAGE) * (count + 1))


def effective_count(scores: np.ndarray, units: np.ndarray | None) -> float:
    """Count the independent examples that these scores are worth, by how much those of one unit agree (Kish, 1965)."""
    if units is None or len(sizes := np.unique(units, return_counts=True)[1]) == len(scores):
        return len(scores)
    ranks = np.searchsorted(np.sort(scores), scores) + np.searchsorted(np.sort(scores), scores, "right")
    centred = ranks - ranks.mean()
    sums = np.bincount(np.unique(units, return_inverse=True)[1], centred)
    if len(sizes) < 2 or not centred.any():
        return len(sizes)
    design_effect = np.square(sums).sum() / np.square(centred).sum() * len(sizes) / (len(sizes) - 1)
    return float(np.clip(len(scores) / max(design_effect, 1), len(sizes), len(scores)))


def best_temperature(loss_at_sharpness: Callable[[float], float]) -> float:
    # Imported here so that `status` does not wait for it.
    from scipy.optimize import minimize_scalar

    reach = math.log(_LARGEST_TEMPERATURE)
    found = minimize_scalar(
        lambda logarithm: loss_at_sharpness(math.exp(-logarithm)), bounds=(-reach, reach), options={"xatol": 0.003}
    )
    return math.exp(found.x)


class SeparateOutputs:
    """A task whose targets are shaped (examples, outputs). A missing one is NaN, and is left out of every score."""

    names: tuple[str, ...]
    fitness_metrics: ClassVar[Sequence[str]]
    reported_metrics: ClassVar[Sequence[str]]

    @property
    def output_size(self) -> int:
        return len(self.names)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the loss of each example and output, which is NaN where the target is."""
        raise NotImplementedError

    def measured(self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray) -> Measured:
        """Set predictions beside their targets, in the user's own units."""
        raise NotImplementedError

    def metrics_by_output(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, dict[str, float]]:
        measured = self.measured(predictions, targets, cutoffs, spread)
        values = {name: measured.of_outputs(name)[:, 0] for name in self.reported_metrics}
        rows = (
            {name: float(each[n]) for name, each in values.items() if np.isfinite(each[n])}
            for n in range(self.output_size)
        )
        return {name: row for name, row in zip(self.names, rows, strict=True) if row}

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.output_losses(predictions, targets)).mean(axis=-1)

    def metrics(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, float]:
        """Average each metric over the outputs that have it."""
        return defined(self.measured(predictions, targets, cutoffs, spread), self.reported_metrics)

    @staticmethod
    def importance(targets: np.ndarray) -> np.ndarray:
        return np.ones(len(targets))

    @staticmethod
    def baseline(targets: np.ndarray) -> np.ndarray:
        """Predict the targets' mean for every example."""
        known = ~np.isnan(targets)
        return np.broadcast_to(np.nansum(targets, axis=0) / known.sum(axis=0).clip(min=1), targets.shape)

    @staticmethod
    def known(targets: np.ndarray, *arrays: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yield each output that has any target, with those targets and the same rows of the other arrays."""
        for output in range(targets.shape[1]):
            if (rows := ~np.isnan(targets[:, output])).any():
                yield output, [each[rows, output] for each in (targets, *arrays)]


def defined(measured: Measured, names: Sequence[str]) -> dict[str, float]:
    return {name: value for name in names if math.isfinite(value := measured.value(name))}
