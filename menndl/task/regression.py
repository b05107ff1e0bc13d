"""Regression: each example has one number or several to predict."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError
from menndl.task.scoring import COVERAGE, CUSTOM_METRICS, Metric, SeparateOutputs, mean_of_each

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

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return self.metrics(predictions, targets, {}, predictions)["r2"]

    def metric(self, name: str) -> Metric:
        """Give a fitness, of which more is better. Errors of several targets are each in its standard deviations."""

        def fitness(outputs: np.ndarray, targets: np.ndarray) -> float:
            rows = [_errors(*pair) for _, pair in self.known(targets, outputs)]
            value = mean_of_each(rows)[name]
            return value if name == "r2" else -value * (self.scale[0] if self.output_size == 1 else 1)

        return fitness if name in self.fitness_metrics else CUSTOM_METRICS[name]

    def metrics_by_output(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, dict[str, float]]:
        found, margins = {}, self.margins(spread, cutoffs)
        for output, (true, predicted, margin) in self.known(targets, predictions, margins):
            row, scale = _errors(true, predicted), self.scale[output]
            row |= {name: scale * row[name] for name in ("rmse", "mae")}
            if np.isfinite(margin).all():
                row["interval_coverage"] = float((np.abs(predicted - true) <= margin).mean())
                row["interval_width"] = float(2 * scale * margin.mean())
            found[self.names[output]] = row
        return found

    @staticmethod
    def calibrate(predictions: np.ndarray, temperature: float) -> np.ndarray:
        return predictions

    @staticmethod
    def fit_temperature(predictions: np.ndarray, targets: np.ndarray) -> float:
        return 1.0

    @staticmethod
    def calibration_error(predictions: np.ndarray, targets: np.ndarray) -> None:
        return None

    def fit_cutoffs(self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray) -> Cutoffs:
        """Fit intervals by split conformal prediction, on held-out errors in units of the members' spread and a floor.

        A target with fewer than two held-out values gets no interval.
        """
        floors, factors = [0.0] * self.output_size, [0.0] * self.output_size
        for output, (true, predicted, own_spread) in self.known(targets, predictions, spread):
            if len(errors := np.abs(predicted - true)) > 1:
                floors[output] = _FLOOR_SHARE * float(np.sqrt(np.square(errors).mean())) + 1e-9
                factors[output] = _conformal_bound(errors / np.hypot(floors[output], own_spread))
        return {"interval_floor": floors, "interval_factor": factors}

    @staticmethod
    def margins(spread: np.ndarray, cutoffs: Cutoffs) -> np.ndarray:
        """Give half the width of each prediction's interval, or NaN where none was calibrated."""
        floors, factors = (np.array(cutoffs.get(f"interval_{name}", 0.0)) for name in ("floor", "factor"))
        return np.where(floors > 0, factors * np.hypot(floors, spread), np.nan)


def _errors(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    squared, variance = float(np.square(predicted - true).mean()), float(true.var())
    r2 = 1 - squared / variance if variance > 0 else 0.0
    return {"rmse": math.sqrt(squared), "mae": float(np.abs(predicted - true).mean()), "r2": r2}


def _conformal_bound(errors: np.ndarray) -> float:
    """Find the size that a new error stays under with the chance `COVERAGE`. With too few, take them to be Gaussian."""
    if (count := len(errors)) >= COVERAGE * (count + 1):
        return float(np.quantile(errors, COVERAGE, method="weibull"))
    # Imported here so that `status` does not wait for it.
    from scipy.stats import t

    return float(max(errors.max(), t.ppf((1 + COVERAGE) / 2, count) * np.sqrt(np.square(errors).mean())))
