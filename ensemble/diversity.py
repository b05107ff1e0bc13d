"""How often members disagree."""

import numpy as np


def disagreement_matrix(logits: np.ndarray) -> np.ndarray:
    """Cell (i, j) is the share of images on which members i and j predict different classes."""
    predictions = logits.argmax(axis=-1)
    return np.stack([(predictions != row).mean(axis=1) for row in predictions])


def diversity(matrix: np.ndarray) -> float:
    """The slides' measure: the mean over all n² cells, the zero diagonal included."""
    return float(matrix.mean())


def pairwise_diversity(matrix: np.ndarray) -> float:
    """The mean over distinct pairs, which does not grow with the number of members."""
    size = len(matrix)
    return float(matrix.sum() / (size * (size - 1))) if size > 1 else 0.0


def disagreement_by_image(logits: np.ndarray) -> np.ndarray:
    """For each image, the share of distinct pairs of members that predict different classes."""
    predictions, members = logits.argmax(axis=-1), len(logits)
    return np.sum([(predictions != row).sum(axis=0) for row in predictions], axis=0) / max(1, members * (members - 1))
