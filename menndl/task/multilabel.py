"""Multi-label classification: each example has any number of several named labels."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError
from menndl.task.answers import joined_names
from menndl.task.metrics import OfLabels
from menndl.task.protocol import Task
from menndl.task.scoring import best_temperature, known_targets

# Probabilities stay this far from 0 and 1, which float32 can still tell from them.
_NEAREST = 1e-7


@dataclass(frozen=True)
class MultiLabel(Task):
    """The stored task. Targets are 0 or 1 for each of `names`, and predictions are independent probabilities."""

    names: tuple[str, ...]
    kind: Literal["multilabel"] = "multilabel"
    loss, link_name, measure, score_name = "binary_cross_entropy", "sigmoid", OfLabels, "auc"
    fitness_metrics, stepwise_metrics = ("auc", "average_precision", "log_loss"), ("auc",)
    reported_metrics = ("accuracy", "balanced_accuracy", "auc", "average_precision", "f1")
    output_noun, outputs_noun = "label", "labels"
    gives_probabilities, has_exclusive_classes, has_thresholds = True, False, True

    @classmethod
    def from_labels(cls, labels: np.ndarray, names: tuple[str, ...]) -> Self:
        if not ((labels == 1).any(axis=0) & (labels == 0).any(axis=0)).any():
            raise MenndlError("No label is both present and absent in the training data, so there is none to learn.")
        return cls(names)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Number the examples by the rarest label that they have."""
        present = targets == 1
        rarest = np.where(present, present.sum(axis=0), np.inf).argmin(axis=1)
        return np.unique(np.where(present.any(axis=1), rarest, -1), return_inverse=True)[1]

    def link(self, outputs: np.ndarray) -> np.ndarray:
        # Imported here so that `status` does not wait for it.
        from scipy.special import expit

        return expit(outputs.astype(np.float64))

    def decide(self, predictions: np.ndarray, cutoffs: Cutoffs | None = None) -> np.ndarray:
        return (predictions >= np.array((cutoffs or {}).get("thresholds", 0.5))).astype(np.int8)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        likelihoods = targets * predictions + (1 - targets) * (1 - predictions)
        return -np.log(likelihoods.clip(min=_NEAREST), dtype=np.float64)

    def suspects(self, predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        given, suggested = (joined_names(np.array(self.names), each) for each in (targets, self.decide(predictions)))
        return {
            "label": given,
            "suggested": suggested,
            "score": np.nan_to_num(np.abs(predictions - targets)).max(axis=1),
        }

    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        return self.link(self.logits(predictions) / temperature)

    def logits(self, predictions: np.ndarray) -> np.ndarray:
        from scipy.special import logit

        return logit(predictions.astype(np.float64).clip(_NEAREST, 1 - _NEAREST))

    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Find the temperature of least log loss. It allows for one unseen mistake, lest a small set give certainty."""
        logits = self.logits(predictions[known := ~np.isnan(targets)])
        wanted = (targets[known] * len(logits) + 0.5) / (len(logits) + 1)
        return best_temperature(
            lambda sharpness: (np.logaddexp(0, sharpness * logits) - sharpness * logits * wanted).sum()
        )

    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
        """Choose each label's threshold: that of the best F1, and of those the nearest to a half."""
        thresholds = [0.5] * self.output_size
        for output, (true, own) in known_targets(targets, predictions):
            if np.ptp(true):
                levels = np.unique(own)
                options = np.append((levels + np.append(0, levels[:-1])) / 2, 0.5)
                options = options[np.argsort(np.abs(options - 0.5), kind="stable")]
                hits, called = (len(each) - np.searchsorted(np.sort(each), options) for each in (own[true == 1], own))
                thresholds[output] = float(options[(hits / (true.sum() + called)).argmax()])
        return {"thresholds": thresholds}
