"""Measure how often members disagree.

Their decisions are shaped (members, images) for classes. With a last axis of labels or numbers, two members differ on
an image by the mean absolute difference along it.
"""

import numpy as np


def _differences(decisions: np.ndarray, row: np.ndarray) -> np.ndarray:
    return decisions != row if decisions.ndim == 2 else np.abs(decisions - row).mean(axis=2)


def disagreement_matrix(decisions: np.ndarray) -> np.ndarray:
    """Compute, for each pair of members, the share of images on which they differ."""
    return np.stack([_differences(decisions, row).mean(axis=1) for row in decisions])


def diversity(matrix: np.ndarray) -> float:
    """Average all n² cells, the zero diagonal included, as the MENNDL slides do."""
    return float(matrix.mean())


def pairwise_diversity(matrix: np.ndarray) -> float:
    """Average over distinct pairs, which does not grow with the number of members."""
    size = len(matrix)
    return float(matrix.sum() / (size * (size - 1))) if size > 1 else 0.0


def disagreement_by_image(decisions: np.ndarray) -> np.ndarray:
    """Compute, for each image, the share of distinct pairs of members that differ."""
    members = len(decisions)
    return np.sum([_differences(decisions, row).sum(axis=0) for row in decisions], axis=0) / max(
        1, members * (members - 1)
    )
