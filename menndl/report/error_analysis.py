"""What a model gets right and wrong, from its members' stored logits. Nothing here feeds a choice."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import binomtest, norm

from ensemble.combination import COMBINERS
from ensemble.evaluation import EnsembleReport
from ensemble.pool import Ensemble, Pool, Split

_Z = norm.ppf(0.975)
_LARGEST_TOP = 16
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Analysis:
    """A model's predictions for one split, whatever the task."""

    pool: Pool
    chosen: Ensemble
    summary: EnsembleReport
    split: Split
    labels: np.ndarray

    @cached_property
    def predictions(self) -> np.ndarray:
        combined = COMBINERS[self.summary.combine](self.pool.task, self.chosen.logits(self.split), self.chosen.weights)
        return self.pool.task.calibrate(combined, self.summary.temperature)

    def by_size(self) -> list[float]:
        """Score the top 1, 2, ... networks."""
        total, scores = np.zeros_like(self.predictions), []
        for size, entry in enumerate(self.pool.ranking()[:_LARGEST_TOP], start=1):
            total += self.pool.task.link(entry.logits(self.split))
            scores.append(self.pool.task.score(total / size, self.labels))
        return scores


class ErrorAnalysis(Analysis):
    """The mistakes of a classifier."""

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.pool.task.decide(self.predictions)

    @cached_property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def single_right(self) -> np.ndarray:
        return self.pool.task.decide(self.pool.ranking()[0].logits(self.split)) == self.labels

    def interval(self, right: np.ndarray) -> tuple[float, float]:
        """Compute Wilson's 95% interval for an accuracy."""
        return binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")

    def gain(self) -> tuple[float, float]:
        """Compute the gain over the best single network, and the half-width of its paired 95% interval."""
        differences = self.right.astype(float) - self.single_right
        return float(differences.mean()), float(_Z * differences.std() / np.sqrt(len(differences)))

    def confusions(self) -> tuple[np.ndarray, np.ndarray]:
        """Count the (true, predicted) pairs that occur."""
        return np.unique(np.stack([self.labels, self.predicted], axis=1), axis=0, return_counts=True)

    def by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """Count each class's images, and those of them that are right."""
        classes = self.predictions.shape[1]
        return np.bincount(self.labels, minlength=classes), np.bincount(self.labels[self.right], minlength=classes)

    def reliability(self) -> np.ndarray:
        """Bin by confidence, into rows of mean confidence, accuracy and count."""
        confidence = self.predictions.max(axis=1)
        bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        masks = [bins == each for each in np.unique(bins)]
        return np.array([(confidence[mask].mean(), self.right[mask].mean(), mask.sum()) for mask in masks])

    def most_confident_mistakes(self, count: int) -> np.ndarray:
        wrong = np.flatnonzero(~self.right)
        return wrong[np.argsort(-self.predictions[wrong].max(axis=1), kind="stable")[:count]]
