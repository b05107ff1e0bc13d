"""Find the principal axes of features that many examples share, and which so give no single example away."""

import numpy as np
import torch

from menndl.genome.expression import EXAMPLES_PER_AXIS

# An outlier would get an axis of its own.
_LARGEST_SHARE_OF_ONE = 1 / 3
_NEGLIGIBLE = 1e-5
# A randomised SVD finds the last axes well only if it looks for a few more.
_SPARE_AXES = 10


def distinct_examples(centred: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Count the examples, with those of a unit as one in so far as they are alike. Also give that likeness, 0 to 1."""
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    sums = np.add.reduceat(centred[np.argsort(units, kind="stable")], np.cumsum(sizes) - sizes)
    likeness = (np.square(sums).sum(axis=1) / sizes).sum() / max(np.square(centred).sum(), _NEGLIGIBLE)
    return min(len(centred), len(sizes) + (1 - likeness) * len(centred)), likeness


def shared_axes(centred: np.ndarray, units: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Give at most this many axes, as rows, and the variance along each.

    The examples of a unit count as one in so far as they are alike.
    """
    units = np.unique(units, return_inverse=True)[1]
    distinct, likeness = distinct_examples(centred, units)
    if not (count := min(most, centred.shape[1], round(distinct) // EXAMPLES_PER_AXIS)):
        return centred[:0], np.empty(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = torch.svd_lowrank(torch.from_numpy(centred).float(), min(count + _SPARE_AXES, *centred.shape))
    loadings, lengths, axes = (each[..., :count].numpy() for each in found)
    shares = np.array([max(each.max(), likeness * np.bincount(units, each).max()) for each in np.square(loadings).T])
    kept = (shares <= _LARGEST_SHARE_OF_ONE) & (lengths > _NEGLIGIBLE * lengths[0])
    return axes.T[kept], np.square(lengths[kept]) / len(centred)
