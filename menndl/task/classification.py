"""Classification: each image belongs to one of several named classes."""

import re
import unicodedata
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError, listing
from menndl.task.metrics import OfClasses
from menndl.task.scoring import (
    CUSTOM_METRICS,
    LEAST_PROBABILITY,
    Metric,
    best_temperature,
    conformal_rank,
    defined,
    effective_count,
    fitness,
)

ClassName = int | str
_BALANCING_STRENGTHS, _SHARPNESS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5), (0.35, 0.5, 0.7, 1, 1.4, 2, 2.8)


@dataclass(frozen=True)
class Classification:
    """The stored task. Targets are positions in `class_names`, and classes run along the last axis of an array."""

    class_names: tuple[ClassName, ...]
    kind: Literal["classification"] = "classification"
    # A key of `training.step.LOSSES`.
    loss: ClassVar[str] = "cross_entropy"
    score_name: ClassVar[str] = "accuracy"
    # The first is the default.
    fitness_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy", "auc", "log_loss")

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> "Classification":
        """Find the classes of the training labels, and sort them so that `2` comes before `10`."""
        names = list({_spelling(name): name for name in np.unique(labels).tolist()}.values())
        if len(names) < 2:
            raise MenndlError(f"The training data has {len(names)} class(es). A classifier needs at least two.")
        return cls(tuple(sorted(names, key=natural_order) if labels.dtype.kind == "U" else names))

    @property
    def names(self) -> tuple[ClassName, ...]:
        return self.class_names

    @property
    def output_size(self) -> int:
        return len(self.class_names)

    def encode(self, labels: np.ndarray, split: str) -> np.ndarray:
        """Turn the user's labels into targets."""
        numbers = {_spelling(name): number for number, name in enumerate(self.class_names)}
        present, inverse = np.unique(labels, return_inverse=True)
        if unknown := [repr(name) for name in present.tolist() if _spelling(name) not in numbers]:
            raise MenndlError(
                f"The {split} set has classes that the training set lacks: {listing(unknown)}. "
                "Name the classes alike in both, or remove those images. If they are amounts, give --task regression."
            )
        return np.array([numbers[_spelling(name)] for name in present.tolist()], np.int64)[inverse]

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        """Turn decisions or targets into the user's labels."""
        return np.array(self.class_names)[decisions]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Number the sets of examples that a split should divide in equal shares."""
        return targets

    @staticmethod
    def link(outputs: np.ndarray) -> np.ndarray:
        return _softmax(outputs.astype(np.float64))

    @staticmethod
    def decide(predictions: np.ndarray) -> np.ndarray:
        """Pick the likeliest class, from predictions or from outputs."""
        return predictions.argmax(axis=-1)

    @staticmethod
    def losses(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute each example's log loss."""
        return -np.log(predictions[np.arange(len(targets)), targets].clip(min=LEAST_PROBABILITY), dtype=np.float64)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.losses(predictions, targets)[:, None]

    @staticmethod
    def log_likelihood(losses: np.ndarray) -> float:
        return -float(losses.sum())

    def baseline(self, targets: np.ndarray) -> np.ndarray:
        """Predict the classes' shares for every example."""
        shares = np.bincount(targets, minlength=self.output_size) / len(targets)
        return np.broadcast_to(shares, (len(targets), len(shares)))

    @staticmethod
    def measured(predictions: np.ndarray, targets: np.ndarray) -> OfClasses:
        return OfClasses(predictions, Classification.decide(predictions), targets, np.ones((len(targets), 1)))

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return self.measured(predictions, targets).value("accuracy")

    def metrics(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, float]:
        return defined(self.measured(predictions, targets), ("accuracy", "balanced_accuracy", "auc"))

    @staticmethod
    def metrics_by_output(
        predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> dict[str, dict[str, float]]:
        return {}

    @staticmethod
    def fit_cutoffs(
        predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
        """Find the probability that a new image's true class reaches in 95 cases of 100, by conformal prediction."""
        own = predictions[np.arange(len(targets)), targets]
        missed = conformal_rank(count := effective_count(own, units))
        return {"set_threshold": [float(np.quantile(own, (missed - 0.5) / count, method="hazen")) if missed else 0.0]}

    @staticmethod
    def importance(targets: np.ndarray) -> np.ndarray:
        """Weigh examples so that every class counts the same. The weights' mean is one."""
        weights = 1 / np.bincount(targets)[targets]
        return weights / weights.mean()

    def balancing_offsets(self, outputs: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Find what to add to the outputs so that rare classes are predicted as readily as common ones.

        `counts` are the classes' numbers of training images. Only the offsets' strength is fitted, so few images do.
        """
        rarity, importance = -np.log(counts.clip(min=1) / counts.max()), self.importance(targets)

        def loss(offsets: np.ndarray) -> float:
            return min(importance @ self.losses(self.link((outputs + offsets) * each), targets) for each in _SHARPNESS)

        return min((strength * rarity for strength in _BALANCING_STRENGTHS), key=loss)

    def metric(self, name: str) -> Metric:
        """Look up a fitness: a function of outputs and targets, of which more is better."""
        return CUSTOM_METRICS.get(name) or (
            lambda outputs, targets: fitness(self.measured(self.link(outputs), targets), name)
        )

    @staticmethod
    def calibrate(predictions: np.ndarray, temperature: float) -> np.ndarray:
        """Soften or sharpen probabilities, in their own precision. The likeliest class never changes."""
        return _softmax(np.log(predictions.clip(min=np.finfo(predictions.dtype).tiny)) / temperature)

    @staticmethod
    def fit_temperature(predictions: np.ndarray, targets: np.ndarray) -> float:
        """Find the temperature of least log loss. It allows for one unseen mistake, lest a small set give certainty."""
        logits, doubt = np.log(predictions.clip(min=LEAST_PROBABILITY)), 1 / (len(targets) + 2)
        true_logit = (1 - doubt) * logits[np.arange(len(targets)), targets].mean() + doubt * logits.mean()

        def loss(sharpness: float) -> float:
            return np.log(np.exp(sharpness * logits).sum(axis=1)).mean(dtype=float) - sharpness * float(true_logit)

        return best_temperature(loss)

    @staticmethod
    def calibration_error(predictions: np.ndarray, targets: np.ndarray) -> float:
        return Classification.measured(predictions, targets).value("calibration_error")


def _softmax(logits: np.ndarray) -> np.ndarray:
    # Imported here so that `status` does not wait for it.
    from scipy.special import softmax

    return softmax(logits, axis=-1)


def _spelling(name: int | str) -> int | str:
    """Normalise a name: macOS and Windows store one accented letter in two ways."""
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def natural_order(name: str) -> tuple[float, list[str | int]]:
    number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else np.inf
    return number, [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]{1,99})", name))]
