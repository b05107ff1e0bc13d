"""Regression: each example has one number or several to predict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError
from menndl.task.answers import Answers
from menndl.task.metrics import OfNumbers
from menndl.task.protocol import Task
from menndl.task.scoring import COVERAGE, Metric, conformal_rank, effective_count, known_targets

_MOST_STRATA, _EXAMPLES_IN_A_STRATUM = 10, 10
# The share of the usual error that an interval allows for even where the members agree.
_FLOOR_SHARE = 0.5


@dataclass(frozen=True)
class Regression(Task):
    """The stored task. Targets, outputs and predictions are the user's values less `mean`, divided by `scale`."""

    names: tuple[str, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    kind: Literal["regression"] = "regression"
    loss, link_name, measure, score_name = "squared_error", "standardised", OfNumbers, "r2"
    fitness_metrics = ("rmse", "mae", "r2")
    reported_metrics = (*fitness_metrics, "interval_coverage", "interval_width")
    gives_probabilities = has_exclusive_classes = False
    # These may change a size, a count or an intensity.
    unsafe_augmentations = {"resize": False} | dict.fromkeys(
        ("rotate", "zoom", "brightness", "erase", "mix", "label_smoothing"), 0.0
    )

    @classmethod
    def from_labels(cls, labels: np.ndarray, names: tuple[str, ...]) -> Self:
        # Sorted, so that rounding does not depend on the examples' order.
        columns = [np.sort(column[~np.isnan(column)]) for column in labels.T]
        for name, column in zip(names, columns, strict=True):
            if not len(column) or column[0] == column[-1]:
                raise MenndlError(f"The target {name!r} is empty or constant in the training data. Leave it out.")
        means, scales = ([float(measure(column)) for column in columns] for measure in (np.mean, np.std))
        return cls(names, tuple(means), tuple(scales))

    def encode(self, labels: np.ndarray, split: str = "train") -> np.ndarray:
        return (labels - self.mean) / self.scale

    def in_own_units(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.float64) * self.scale + self.mean

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return decisions[:, 0] if self.output_size == 1 else decisions

    def ranges(self, targets: np.ndarray) -> Iterator[tuple[str, float, float, float, float, int]]:
        for name, values, mean, scale in zip(
            self.names, self.in_own_units(targets).T, self.mean, self.scale, strict=True
        ):
            low, high = (float(f"{extreme(values):.12g}") for extreme in (np.nanmin, np.nanmax))
            yield name, mean, scale, low, high, int(np.isnan(values).sum())

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Number the quantiles of the target that most examples have."""
        values = targets[:, np.isnan(targets).sum(axis=0).argmin()]
        count = min(_MOST_STRATA, max(1, len(values) // _EXAMPLES_IN_A_STRATUM))
        edges = np.nanquantile(values, np.arange(1, count) / count, method="lower")
        return np.unique(np.where(np.isnan(values), -1, np.searchsorted(edges, values)), return_inverse=True)[1]

    def link(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.square(predictions - targets)

    def log_likelihood(self, losses: np.ndarray) -> float:
        """Take the errors to be Gaussian, with the variance that they have."""
        return -len(losses) / 2 * math.log(losses.mean() + 1e-30)

    def answers(self, predictions: np.ndarray, spread: np.ndarray, cutoffs: Cutoffs) -> Answers:
        values = self.in_own_units(predictions)
        return Answers(self, values, values, self.margins(spread, cutoffs) * self.scale, spread * self.scale)

    def suspects(self, predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Score each example's worst `target` by its error, in root mean squares of all the errors."""
        errors = np.nan_to_num(np.abs(predictions - targets))
        errors /= np.sqrt(np.nanmean(np.square(predictions - targets), axis=0)).clip(min=1e-12)
        worst = np.arange(len(targets)), errors.argmax(axis=1)
        given, suggested = (self.in_own_units(each)[worst] for each in (targets, predictions))
        return {
            "label": given,
            "suggested": suggested,
            "score": errors[worst],
            "target": np.array(self.names)[worst[1]],
        }

    def metric(self, name: str) -> Metric:
        """Give the error of one target in its own units, and those of several each in its standard deviations."""
        plain, unit = super().metric(name), self.scale[0] if self.output_size == 1 and name in ("rmse", "mae") else 1
        return lambda outputs, targets: unit * plain(outputs, targets)

    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        return predictions

    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return 1.0

    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
        """Fit intervals by split conformal prediction, on held-out errors in units of the members' spread and a floor.

        A target with fewer than two held-out values gets no interval.
        """
        floors, factors = [0.0] * self.output_size, [0.0] * self.output_size
        for output, (true, predicted, own_spread) in known_targets(targets, predictions, spread):
            if len(errors := np.abs(predicted - true)) > 1:
                floors[output] = _FLOOR_SHARE * float(np.sqrt(np.square(errors).mean())) + 1e-9
                own_units = None if units is None else units[~np.isnan(targets[:, output])]
                factors[output] = _conformal_bound(errors / np.hypot(floors[output], own_spread), own_units)
        return {"interval_floor": floors, "interval_factor": factors}

    def margins(self, spread: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        """Give half the width of each prediction's interval, or NaN where none was calibrated."""
        floors, factors = (np.array(cutoffs.get(f"interval_{name}", 0.0)) for name in ("floor", "factor"))
        return np.where(floors > 0, factors * np.hypot(floors, spread), np.nan)


def _conformal_bound(errors: np.ndarray, units: np.ndarray | None) -> float:
    """Find the size that a new error stays under with the chance `COVERAGE`. With too few, take them to be Gaussian."""
    if conformal_rank(count := effective_count(errors, units)):
        return float(np.quantile(errors, min(1, (COVERAGE * (count + 1) - 0.5) / count), method="hazen"))
    # Imported here so that `status` does not wait for it.
    from scipy.stats import t

    largest = np.quantile(errors, 1 - 0.5 / count, method="hazen")
    return float(max(largest, t.ppf((1 + COVERAGE) / 2, count) * np.sqrt(np.square(errors).mean())))
