"""Multi-label classification: each example has any number of several named labels."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ensemble.pool import Cutoffs
from menndl.task.scoring import (
    CUSTOM_METRICS,
    Metric,
    SeparateOutputs,
    area_under_roc,
    best_temperature,
    calibration_gap,
)

# Probabilities stay this far from 0 and 1, which float32 can still tell from them.
_NEAREST = 1e-7


@dataclass(frozen=True)
class MultiLabel(SeparateOutputs):
    """The stored task. Targets are 0 or 1 for each of `names`, and predictions are independent probabilities."""

    names: tuple[str, ...]
    kind: Literal["multilabel"]
    loss: ClassVar[str] = "binary_cross_entropy"
    score_name: ClassVar[str] = "auc"
    fitness_metrics: ClassVar[tuple[str, ...]] = ("auc", "average_precision", "log_loss")

    @staticmethod
    def strata(targets: np.ndarray) -> np.ndarray:
        """Number the examples by the rarest label that they have."""
        present = targets == 1
        rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
        return np.unique(np.where(present.any(axis=1), rarest, -1), return_inverse=True)[1]

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))

    @staticmethod
    def decide(predictions: np.ndarray, cutoffs: Cutoffs | None = None) -> np.ndarray:
        return (predictions >= np.array((cutoffs or {}).get("thresholds", 0.5))).astype(np.int8)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        likelihoods = targets * predictions + (1 - targets) * (1 - predictions)
        return -np.log(likelihoods.clip(min=_NEAREST), dtype=np.float64)

    @staticmethod
    def log_likelihood(losses: np.ndarray) -> float:
        return -float(losses.sum())

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Compute the mean AUC of the labels that are both present and absent."""
        areas = [area_under_roc(own, true == 1) for _, (true, own) in self.known(targets, predictions) if np.ptp(true)]
        return float(np.mean(areas or [0.5]))

    def metric(self, name: str) -> Metric:
        """Give a fitness, of which more is better."""

        def fitness(outputs: np.ndarray, targets: np.ndarray) -> float:
            if name == "log_loss":
                return -float(self.losses(self.link(outputs), targets).mean())
            if name == "auc":
                return self.score(outputs, targets)
            return self.metrics(self.link(outputs), targets, {}, outputs).get(name, 0.0)

        return fitness if name in self.fitness_metrics else CUSTOM_METRICS[name]

    def metrics_by_output(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, dict[str, float]]:
        # Imported here because it takes a second, which other commands need not pay.
        from sklearn.metrics import average_precision_score

        found = {}
        for output, (true, own, decided) in self.known(targets, predictions, self.decide(predictions, cutoffs)):
            right, present = decided == true, true == 1
            found[self.names[output]] = row = {"accuracy": float(right.mean())}
            if np.ptp(true):
                row["balanced_accuracy"] = float(right[present].mean() + right[~present].mean()) / 2
                row["auc"] = area_under_roc(own, present)
                row["average_precision"] = float(average_precision_score(present, own))
                row["f1"] = float(2 * right[present].sum() / (present.sum() + decided.sum()))
        return found

    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        return self.link(self.logits(predictions) / temperature)

    @staticmethod
    def logits(predictions: np.ndarray) -> np.ndarray:
        held = predictions.astype(np.float64).clip(_NEAREST, 1 - _NEAREST)
        return np.log(held / (1 - held))

    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Find the temperature of least log loss. It allows for one unseen mistake, lest a small set give certainty."""
        logits = self.logits(predictions[known := ~np.isnan(targets)])
        wanted = (targets[known] * len(logits) + 0.5) / (len(logits) + 1)
        return best_temperature(
            lambda sharpness: (np.logaddexp(0, sharpness * logits) - sharpness * logits * wanted).sum()
        )

    @staticmethod
    def calibration_error(predictions: np.ndarray, targets: np.ndarray) -> float:
        return calibration_gap(predictions[known := ~np.isnan(targets)], targets[known])

    def fit_cutoffs(self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray) -> Cutoffs:
        """Choose each label's threshold: that of the best F1, and of those the nearest to a half."""
        thresholds = [0.5] * self.output_size
        for output, (true, own) in self.known(targets, predictions):
            if np.ptp(true):
                levels = np.unique(own)
                options = np.append((levels + np.append(0, levels[:-1])) / 2, 0.5)
                options = options[np.argsort(np.abs(options - 0.5), kind="stable")]
                hits, called = (len(each) - np.searchsorted(np.sort(each), options) for each in (own[true == 1], own))
                thresholds[output] = float(options[(hits / (true.sum() + called)).argmax()])
        return {"thresholds": thresholds}
