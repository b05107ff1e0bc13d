"""Turn members' logits, shaped (members, images, classes), into one set of class probabilities."""

from collections.abc import Callable, Sequence

import numpy as np

Combiner = Callable[[np.ndarray, Sequence[float]], np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def mean_softmax(logits: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    return np.average(softmax(logits), axis=0, weights=weights)


def mean_logits(logits: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    return softmax(np.average(logits, axis=0, weights=weights))


def majority_vote(logits: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Shares of the vote. A trace of the mean softmax breaks ties, which would otherwise favour the first class."""
    ballots = logits.argmax(axis=-1)[..., None] == np.arange(logits.shape[-1])
    trace = 1e-6
    return (1 - trace) * np.average(ballots, axis=0, weights=weights) + trace * mean_softmax(logits, weights)


COMBINERS: dict[str, Combiner] = {"softmax": mean_softmax, "vote": majority_vote, "logits": mean_logits}
