"""Multi-label classification: each example has any number of several named labels."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ensemble.pool import Cutoffs
from menndl.task.metrics import OfLabels
from menndl.task.scoring import CUSTOM_METRICS, Metric, SeparateOutputs, best_temperature, fitness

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
    reported_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy", "auc", "average_precision", "f1")

    @staticmethod
    def strata(targets: np.ndarray) -> np.ndarray:
        """Number the examples by the rarest label that they have."""
        present = targets == 1
        rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
        return np.unique(np.where(present.any(axis=1), rarest, -1), return_inverse=True)[1]

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        # Imported here so that `status` does not wait for it.
        from scipy.special import expit

        return expit(outputs.astype(np.float64))

    @staticmethod
    def decide(predictions: np.ndarray, cutoffs: Cutoffs | None = None) -> np.ndarray:
        return (predictions >= np.array((cutoffs or {}).get("thresholds", 0.5))).astype(np.int8)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        likelihoods = targets * predictions + (1 - targets) * (1 - predictions)
        return -np.log(likelihoods.clip(min=_NEAREST), dtype=np.float64)

    @staticmethod
    def log_likelihood(losses: np.ndarray) -> float:
        return -float(losses.sum())

    def measured(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs | None = None, spread: object = None
    ) -> OfLabels:
        return OfLabels(predictions, self.decide(predictions, cutoffs), targets, np.ones((len(targets), 1)))

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Compute the mean AUC of the labels that are both present and absent."""
        return fitness(self.measured(predictions, targets), "auc")

    def metric(self, name: str) -> Metric:
        """Give a fitness, of which more is better."""
        return CUSTOM_METRICS.get(name) or (
            lambda outputs, targets: fitness(self.measured(self.link(outputs), targets), name)
        )

    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        return self.link(self.logits(predictions) / temperature)

    @staticmethod
    def logits(predictions: np.ndarray) -> np.ndarray:
        from scipy.special import logit

        return logit(predictions.astype(np.float64).clip(_NEAREST, 1 - _NEAREST))

    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Find the temperature of least log loss. It allows for one unseen mistake, lest a small set give certainty."""
        logits = self.logits(predictions[known := ~np.isnan(targets)])
        wanted = (targets[known] * len(logits) + 0.5) / (len(logits) + 1)
        return best_temperature(
            lambda sharpness: (np.logaddexp(0, sharpness * logits) - sharpness * logits * wanted).sum()
        )

    def calibration_error(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return self.measured(predictions, targets).value("calibration_error")

    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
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
