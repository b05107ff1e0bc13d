"""Classification: each image belongs to one of several named classes."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ensemble.pool import Cutoffs
from menndl.errors import MenndlError, listing
from menndl.task.metrics import OfClasses
from menndl.task.protocol import ClassName, Task
from menndl.task.scoring import LEAST_PROBABILITY, best_temperature, conformal_rank, effective_count

_BALANCING_STRENGTHS, _SHARPNESS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5), (0.35, 0.5, 0.7, 1, 1.4, 2, 2.8)


@dataclass(frozen=True)
class Classification(Task):
    """The stored task. Targets are positions in `class_names`, and classes run along the last axis of an array."""

    class_names: tuple[ClassName, ...]
    kind: Literal["classification"] = "classification"
    loss, link_name, measure, score_name = "cross_entropy", "softmax", OfClasses, "accuracy"
    fitness_metrics = ("accuracy", "balanced_accuracy", "auc", "log_loss")
    reported_metrics = ("accuracy", "balanced_accuracy", "auc")
    balanced_metrics, stepwise_metrics = ("balanced_accuracy", "auc"), ("accuracy",)
    output_noun, outputs_noun = "class", "classes"
    gives_probabilities = has_exclusive_classes = survives_shifts = True

    @classmethod
    def from_labels(cls, labels: np.ndarray, names: tuple[str, ...]) -> Self:
        """Find the classes of the training labels, and sort them so that `2` comes before `10`."""
        found = list({_spelling(name): name for name in np.unique(labels).tolist()}.values())
        if len(found) < 2:
            raise MenndlError(f"The training data has {len(found)} class(es). A classifier needs at least two.")
        return cls(tuple(sorted(found, key=natural_order) if labels.dtype.kind == "U" else found))

    @property
    def names(self) -> tuple[ClassName, ...]:  # type: ignore[override]
        return self.class_names

    def encode(self, labels: np.ndarray, split: str = "train") -> np.ndarray:
        numbers = {_spelling(name): number for number, name in enumerate(self.class_names)}
        present, inverse = np.unique(labels, return_inverse=True)
        if unknown := [repr(name) for name in present.tolist() if _spelling(name) not in numbers]:
            raise MenndlError(
                f"The {split} set has classes that the training set lacks: {listing(unknown)}. "
                "Name the classes alike in both, or remove those images. If they are amounts, give --task regression."
            )
        return np.array([numbers[_spelling(name)] for name in present.tolist()], np.int64)[inverse]

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return np.array(self.class_names)[decisions]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def link(self, outputs: np.ndarray) -> np.ndarray:
        return _softmax(outputs.astype(np.float64))

    def decide(self, predictions: np.ndarray, cutoffs: Cutoffs | None = None) -> np.ndarray:
        """Pick the likeliest class, from predictions or from outputs."""
        return predictions.argmax(axis=-1)

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute each example's log loss."""
        return -np.log(predictions[np.arange(len(targets)), targets].clip(min=LEAST_PROBABILITY), dtype=np.float64)

    def output_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.losses(predictions, targets)[:, None]

    def evidence(self, outputs: np.ndarray, output: int) -> np.ndarray:
        return outputs[..., output] - np.logaddexp.reduce(np.delete(outputs, output, axis=-1), axis=-1)

    def suspects(self, predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        own, suggested = predictions[np.arange(len(targets)), targets], self.decide(predictions)
        return {"label": self.decode(targets), "suggested": self.decode(suggested), "score": 1 - own}

    def baseline(self, targets: np.ndarray) -> np.ndarray:
        shares = np.bincount(targets, minlength=self.output_size) / len(targets)
        return np.broadcast_to(shares, (len(targets), len(shares)))

    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs:
        """Find the probability that a new image's true class reaches in 95 cases of 100, by conformal prediction."""
        own = predictions[np.arange(len(targets)), targets]
        missed = conformal_rank(count := effective_count(own, units))
        return {"set_threshold": [float(np.quantile(own, (missed - 0.5) / count, method="hazen")) if missed else 0.0]}

    def importance(self, targets: np.ndarray) -> np.ndarray:
        weights = 1 / np.bincount(targets)[targets]
        return weights / weights.mean()

    def balancing_offsets(self, outputs: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Fit only the strength of offsets by the classes' rarity, so that few images do."""
        rarity, importance = -np.log(counts.clip(min=1) / counts.max()), self.importance(targets)

        def loss(offsets: np.ndarray) -> float:
            return min(importance @ self.losses(self.link((outputs + offsets) * each), targets) for each in _SHARPNESS)

        return min((strength * rarity for strength in _BALANCING_STRENGTHS), key=loss)

    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        """Soften or sharpen probabilities, in their own precision. The likeliest class never changes."""
        return _softmax(np.log(predictions.clip(min=np.finfo(predictions.dtype).tiny)) / temperature)

    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Find the temperature of least log loss. It allows for one unseen mistake, lest a small set give certainty."""
        logits, doubt = np.log(predictions.clip(min=LEAST_PROBABILITY)), 1 / (len(targets) + 2)
        true_logit = (1 - doubt) * logits[np.arange(len(targets)), targets].mean() + doubt * logits.mean()

        def loss(sharpness: float) -> float:
            return np.log(np.exp(sharpness * logits).sum(axis=1)).mean(dtype=float) - sharpness * float(true_logit)

        return best_temperature(loss)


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
