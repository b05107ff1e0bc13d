"""Choose validation images."""

import numpy as np

from menndl.errors import MenndlError

VALIDATION_SHARE = 0.1
# More would say little more, and would cost every network training data and time.
_MOST_SHARED = 5000


def shared_split(labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A share of each class, chosen and ordered by the images' hashes, so that listing order plays no part."""
    share = min(VALIDATION_SHARE, _MOST_SHARED / len(labels))
    order = np.lexsort((hashes, labels))
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    chosen = np.concatenate(
        [members[: min(max(1, round(share * len(members))), len(members) - 1)] for members in classes]
    )
    if len(chosen) == 0:
        raise MenndlError("Every class has a single training image, which leaves none for validation. Add images.")
    return chosen


def random_split(images: int, seed: int) -> np.ndarray:
    count = max(1, round(VALIDATION_SHARE * images))
    return np.sort(np.random.default_rng(seed).permutation(images)[:count])
