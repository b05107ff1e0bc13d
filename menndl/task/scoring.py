"""What the tasks share in scoring, and the base of those that have one target for each output."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ensemble.pool import Cutoffs

Metric = Callable[[np.ndarray, np.ndarray], float]
CUSTOM_METRICS: dict[str, Metric] = {}
LEAST_PROBABILITY = 1e-15
# Of every interval and set.
COVERAGE = 0.95
CALIBRATION_BINS = 15
# The temperature stays within this factor of one.
_LARGEST_TEMPERATURE = 5.0
_TITLES = {"accuracy": "accuracy", "r2": "R²", "auc": "mean AUC"}


def score_title(name: str) -> str:
    return _TITLES[name]


def readable_score(name: str, value: float) -> str:
    """Print a task's headline score: an accuracy as a percentage, and any other with its name."""
    return f"{value:.2%}" if name == "accuracy" else f"{score_title(name)} {value:.4f}"


def area_under_roc(scores: np.ndarray, positive: np.ndarray) -> float:
    own, others = scores[positive], np.sort(scores[~positive])
    if not (len(own) and len(others)):
        return 0.5
    return float(
        (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")).mean() / 2 / len(others)
    )


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def calibration_gap(confidence: np.ndarray, came_true: np.ndarray) -> float:
    """Compute the mean gap between confidence and outcome, over equally wide bins of confidence."""
    return float(
        np.abs(np.bincount(confidence_bins(confidence), weights=confidence - came_true)).sum() / len(confidence)
    )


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

    @property
    def output_size(self) -> int:
        return len(self.names)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the loss of each example and output, which is NaN where the target is."""
        raise NotImplementedError

    def metrics_by_output(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, dict[str, float]]:
        raise NotImplementedError

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.output_losses(predictions, targets)).mean(axis=-1)

    def metrics(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, float]:
        """Average each metric over the outputs that have it."""
        return mean_of_each(list(self.metrics_by_output(predictions, targets, cutoffs, spread).values()))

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


def mean_of_each(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
