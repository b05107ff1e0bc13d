"""Scores of predictions against labels."""

from collections.abc import Callable

import numpy as np

from ensemble.combination import softmax

_CALIBRATION_BINS = 15


def accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    return float((scores.argmax(axis=-1) == labels).mean())


def balanced_accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall of the classes that occur."""
    counts = np.bincount(labels)
    right = np.bincount(labels, weights=scores.argmax(axis=-1) == labels)
    return float((right[counts > 0] / counts[counts > 0]).mean())


def union_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    """The share of images that any member gets right: an upper bound that takes the labels to reach."""
    return float((logits.argmax(axis=-1) == labels).any(axis=0).mean())


def log_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(probabilities[np.arange(len(labels)), labels].clip(min=1e-15))


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(log_losses(probabilities, labels).mean())


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over equally wide bins of confidence."""
    confidence = probabilities.max(axis=-1)
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    gaps = np.bincount(bins, weights=confidence - (probabilities.argmax(axis=-1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


# From logits and labels; more is better.
FITNESS_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "log_loss": lambda logits, labels: -log_loss(softmax(logits), labels),
}
