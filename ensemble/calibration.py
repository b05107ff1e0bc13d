"""Temperature scaling of combined probabilities. It never changes which class is predicted."""

from functools import cache

import numpy as np

from ensemble.combination import softmax

# The temperature stays within this factor of one.
_LARGEST_FACTOR = 5.0
_STEPS = 8


def tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return softmax(np.log(probabilities.clip(min=1e-300)) / temperature)


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Minimises log loss, allowing for one unseen mistake so that a flawless small set does not breed certainty."""
    logits = np.log(probabilities.clip(min=1e-15))
    doubt = 1 / (len(labels) + 2)
    target = (1 - doubt) * logits[np.arange(len(labels)), labels].mean() + doubt * logits.mean()

    @cache
    def loss(temperature: float) -> float:
        return np.log(np.exp(logits / temperature).sum(axis=1)).mean() - target / temperature

    # The loss has one minimum, so ever shorter steps close in on it.
    best, ratio = 1.0, _LARGEST_FACTOR
    for _ in range(_STEPS):
        ratio **= 0.5
        best = min((best, best / ratio, best * ratio), key=loss)
    return best
