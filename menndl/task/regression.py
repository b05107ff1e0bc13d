"""Regression: each example has one number or several to predict."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError
from menndl.task.metrics import OfNumbers
from menndl.task.scoring import (
    COVERAGE,
    CUSTOM_METRICS,
    Metric,
    SeparateOutputs,
    conformal_rank,
    effective_count,
    fitness,
)

_MOST_STRATA, _EXAMPLES_IN_A_STRATUM = 10, 10
# The share of the usual error that an interval allows for even where the members agree.
_FLOOR_SHARE = 0.5


@dataclass(frozen=True)
class Regression(SeparateOutputs):
    """The stored task. Targets, outputs and predictions are the user's values less `mean`, divided by `scale`."""

    names: tuple[str, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    kind: Literal["regression"]
    loss: ClassVar[str] = "squared_error"
    score_name: ClassVar[str] = "r2"
    fitness_metrics: ClassVar[tuple[str, ...]] = ("rmse", "mae", "r2")
    reported_metrics: ClassVar[tuple[str, ...]] = (*fitness_metrics, "interval_coverage", "interval_width")

    @classmethod
    def from_values(cls, values: np.ndarray, names: tuple[str, ...]) -> "Regression":
        # Sorted, so that rounding does not depend on the examples' order.
        columns = [np.sort(column[~np.isnan(column)]) for column in values.T]
        for name, column in zip(names, columns, strict=True):
            if not len(column) or column[0] == column[-1]:
                raise MenndlError(f"The target {name!r} is empty or constant in the training data. Leave it out.")
        means, scales = ([float(measure(column)) for column in columns] for measure in (np.mean, np.std))
        return cls(names, tuple(means), tuple(scales), "regression")

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.scale

    def decode(self, predictions: np.ndarray) -> np.ndarray:
        """Turn predictions or targets into the user's units."""
        return predictions.astype(np.float64) * self.scale + self.mean

    @staticmethod
    def strata(targets: np.ndarray) -> np.ndarray:
        """Number the quantiles of the target that most examples have."""
        values = targets[:, np.isnan(targets).sum(axis=0).argmin()]
        count = min(_MOST_STRATA, max(1, len(values) // _EXAMPLES_IN_A_STRATUM))
        edges = np.nanquantile(values, np.arange(1, count) / count, method="lower")
        return np.unique(np.where(np.isnan(values), -1, np.searchsorted(edges, values)), return_inverse=True)[1]

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64)

    @staticmethod
    def decide(predictions: np.ndarray) -> np.ndarray:
        return predictions

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.square(predictions - targets)

    @staticmethod
    def log_likelihood(losses: np.ndarray) -> float:
        """Take the errors to be Gaussian, with the variance that they have."""
        return -len(losses) / 2 * math.log(losses.mean() + 1e-30)

    def measured(self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray) -> OfNumbers:
        values, margins = self.decode(predictions), self.margins(spread, cutoffs) * self.scale
        return OfNumbers(values, values, self.decode(targets), np.ones((len(targets), 1)), margins)

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return self.metric("r2")(predictions, targets)

    def metric(self, name: str) -> Metric:
        """Give a fitness, of which more is better. Errors of several targets are each in its standard deviations."""
        unit = self.scale[0] if self.output_size == 1 and name != "r2" else 1

        def of(outputs: np.ndarray, targets: np.ndarray) -> float:
            return unit * fitness(OfNumbers(outputs, outputs, targets, np.ones((len(targets), 1))), name)

        return of if name in self.fitness_metrics else CUSTOM_METRICS[name]

    @staticmethod
    def calibrate(predictions: np.ndarray, temperature: float) -> np.ndarray:
        return predictions

    @staticmethod
    def fit_temperature(predictions: np.ndarray, targets: np.ndarray) -> float:
        return 1.0

    @staticmethod
    def calibration_error(predictions: np.ndarray, targets: np.ndarray) -> None:
        return None

    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
        """Fit intervals by split conformal prediction, on held-out errors in units of the members' spread and a floor.

        A target with fewer than two held-out values gets no interval.
        """
        floors, factors = [0.0] * self.output_size, [0.0] * self.output_size
        for output, (true, predicted, own_spread) in self.known(targets, predictions, spread):
            if len(errors := np.abs(predicted - true)) > 1:
                floors[output] = _FLOOR_SHARE * float(np.sqrt(np.square(errors).mean())) + 1e-9
                own_units = None if units is None else units[~np.isnan(targets[:, output])]
                factors[output] = _conformal_bound(errors / np.hypot(floors[output], own_spread), own_units)
        return {"interval_floor": floors, "interval_factor": factors}

    @staticmethod
    def margins(spread: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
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
