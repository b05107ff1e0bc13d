"""The one definition of every metric, computed under many weightings of the examples at once.

They are scikit-learn's metrics, and the tests hold them to that. Its own functions take one weighting at a time, which
is minutes for the intervals of a hundred classes. `weights` are shaped (examples, weightings), and each metric has a
value for each. That is NaN where it is undefined, as the recall of a class without examples is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

CALIBRATION_BINS = 15
_EPSILON = np.finfo(np.float64).eps
# A target is constant if its deviation is below this share of its size, which is only rounding.
_CONSTANT = 1e-12
Metrics = dict[str, np.ndarray]


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


@dataclass(frozen=True)
class Measured:
    """Some answers beside the truth. Each metric is computed when it is first asked for."""

    predictions: np.ndarray
    decisions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    margins: np.ndarray | None = None
    overall_names: ClassVar[tuple[str, ...]]
    output_names: ClassVar[tuple[str, ...]]

    def of_outputs(self, name: str) -> np.ndarray:
        """Give a metric with a row for each class, label or target."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return getattr(self, f"_{name}")

    def of_all(self, name: str) -> np.ndarray:
        """Give a metric of the whole, which is the mean over the outputs that have it unless it has no parts."""
        values = np.atleast_2d(self.of_outputs(name))
        with np.errstate(invalid="ignore"):
            return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)

    def value(self, name: str, undefined: float = np.nan) -> float:
        return undefined if np.isnan(value := float(self.of_all(name)[0])) else value

    @property
    def overall(self) -> Metrics:
        return {name: self.of_all(name) for name in self.overall_names}

    @property
    def by_output(self) -> Metrics:
        return {name: self.of_outputs(name) for name in self.output_names}


class OfDecisions(Measured):
    """What classes and labels share: each output is a choice between present and absent."""

    overall_names = ("accuracy", "balanced_accuracy", "auc", "average_precision", "f1", "log_loss", "calibration_error")
    output_names = ("precision", "recall", "specificity", "f1", "auc", "average_precision")

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Count, for each output, the examples that have it, that are said to, both, and all that are known."""
        raise NotImplementedError

    @cached_property
    def gaps(self) -> np.ndarray:
        """Give each bin's excess of confidence over outcomes, as a share of all the answers."""
        raise NotImplementedError

    def _sides(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    @property
    def _precision(self) -> np.ndarray:
        _, called, hits, _ = self.counts
        return hits / called

    @property
    def _recall(self) -> np.ndarray:
        present, _, hits, _ = self.counts
        return hits / present

    @property
    def _specificity(self) -> np.ndarray:
        present, called, hits, known = self.counts
        absent = np.where(known - present > _CONSTANT * known, known - present, np.nan)
        return (1 - (called - hits) / absent).clip(0, 1)

    @property
    def _f1(self) -> np.ndarray:
        present, called, hits, _ = self.counts
        return 2 * hits / (present + called)

    @property
    def _auc(self) -> np.ndarray:
        return self._rankings[0]

    @property
    def _average_precision(self) -> np.ndarray:
        return self._rankings[1]

    @property
    def _calibration_error(self) -> np.ndarray:
        return np.abs(self.gaps).sum(axis=0)

    @cached_property
    def _rankings(self) -> np.ndarray:
        return np.stack(list(map(self._ranking, range(self.predictions.shape[1]))), axis=1)

    def _ranking(self, output: int) -> np.ndarray:
        """Compute the AUC and the average precision. Examples are summed between the scores of the positive ones."""
        scores, (positive, negative) = self.predictions[:, output], self._sides(output)
        if not (positive.any() and negative.any()):
            return np.full((2, self.weights.shape[1]), np.nan)
        levels = np.unique(scores[positive])
        places = np.searchsorted(levels, scores, "right") - 1
        above = negative & (places >= 0)
        hits, false, tied = (
            self._sums(places, len(levels), rows) for rows in (positive, above, above & (scores == levels[places]))
        )
        true_called, false_called = (each[::-1].cumsum(axis=0)[::-1] for each in (hits, false))
        positives, negatives = true_called[0], self.counts[3][output] - true_called[0]
        auc = 1 - (hits * (false_called - tied / 2)).sum(axis=0) / (positives * negatives)
        precision = np.nan_to_num(hits * true_called / (true_called + false_called)).sum(axis=0) / positives
        return np.stack([auc, precision]).clip(0, 1)

    def _sums(self, places: np.ndarray, count: int, values: np.ndarray | int) -> np.ndarray:
        """Add up the examples' weighted values by their places."""
        amounts = np.broadcast_to(values, len(places)).astype(float)
        rows = np.flatnonzero(amounts)
        if self.weights.shape[1] == 1:
            return np.bincount(places[rows], amounts[rows] * self.weights[rows, 0], count)[:, None]
        # Imported here so that neither `status` nor a worker waits for it.
        from scipy.sparse import csr_array

        return csr_array((amounts[rows], (places[rows], rows)), (count, len(places))) @ self.weights


class OfClasses(OfDecisions):
    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        classes, right = self.predictions.shape[1], self.decisions == self.targets
        present, called = (self._sums(each, classes, 1) for each in (self.targets, self.decisions))
        known = np.broadcast_to(present.sum(axis=0), present.shape)
        return present, called, self._sums(self.targets, classes, right), known

    @cached_property
    def gaps(self) -> np.ndarray:
        confidence = self.predictions.max(axis=1)
        excess = confidence - (self.decisions == self.targets)
        return self._sums(confidence_bins(confidence), CALIBRATION_BINS, excess) / self.weights.sum(axis=0)

    def _sides(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        return self.targets == output, self.targets != output

    @property
    def _accuracy(self) -> np.ndarray:
        return ((self.decisions == self.targets) @ self.weights / self.weights.sum(axis=0)).clip(0, 1)

    @property
    def _balanced_accuracy(self) -> np.ndarray:
        return self._recall

    @property
    def _log_loss(self) -> np.ndarray:
        own = self.predictions[np.arange(len(self.targets)), self.targets].astype(float)
        return -np.log(own.clip(_EPSILON, 1 - _EPSILON)) @ self.weights / self.weights.sum(axis=0)


class OfLabels(OfDecisions):
    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        known, true = ~np.isnan(self.targets), self.targets == 1
        decided = (self.decisions == 1) & known
        present, called, hits, totals = (each.T @ self.weights for each in (true, decided, true & decided, known))
        return present, called, hits, totals

    @cached_property
    def gaps(self) -> np.ndarray:
        excess, bins = np.nan_to_num(self.predictions - self.targets), confidence_bins(self.predictions)
        by_bin = np.stack([(excess * (bins == each)).sum(axis=1) for each in range(CALIBRATION_BINS)])
        return by_bin @ self.weights / self.counts[3].sum(axis=0)

    def _sides(self, output: int) -> tuple[np.ndarray, np.ndarray]:
        return self.targets[:, output] == 1, self.targets[:, output] == 0

    @property
    def _accuracy(self) -> np.ndarray:
        present, called, hits, known = self.counts
        return (1 - (present + called - 2 * hits) / known).clip(0, 1)

    @property
    def _balanced_accuracy(self) -> np.ndarray:
        return (self._recall + self._specificity) / 2

    @property
    def _log_loss(self) -> np.ndarray:
        own = np.where(self.targets == 1, self.predictions, 1 - self.predictions.astype(float))
        losses = -np.log(own.clip(_EPSILON, 1 - _EPSILON)) * ~np.isnan(self.targets)
        return losses.sum(axis=1) @ self.weights / self.counts[3].sum(axis=0)


class OfNumbers(Measured):
    overall_names = output_names = ("r2", "rmse", "mae", "interval_coverage", "interval_width")

    def _mean(self, values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(self.targets)
        return np.where(known, values, 0).T @ self.weights / (known.T @ self.weights)

    def _with_margins(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        margins = np.full(self.targets.shape, np.nan) if self.margins is None else self.margins
        return self._mean(np.where(np.isnan(margins), np.nan, measure(margins)))

    @property
    def _rmse(self) -> np.ndarray:
        return np.sqrt(self._mean(np.square(self.predictions - self.targets)))

    @property
    def _mae(self) -> np.ndarray:
        return self._mean(np.abs(self.predictions - self.targets))

    @property
    def _r2(self) -> np.ndarray:
        known = np.ma.masked_invalid(self.targets)
        centred, size = self.targets - known.mean(axis=0).filled(0), np.abs(known).max(axis=0).filled(0)
        variance = self._mean(np.square(centred)) - np.square(self._mean(centred))
        return 1 - np.square(self._rmse) / np.where(variance > np.square(_CONSTANT * size[:, None]), variance, np.nan)

    @property
    def _interval_coverage(self) -> np.ndarray:
        return self._with_margins(lambda margins: np.abs(self.predictions - self.targets) <= margins).clip(0, 1)

    @property
    def _interval_width(self) -> np.ndarray:
        return self._with_margins(lambda margins: 2 * margins)
