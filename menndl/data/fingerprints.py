"""Hashes that tell whether two runs have the same data. They are part of the file format."""

import hashlib
import json

import numpy as np

from menndl.data.dataset import Preprocessing


def hashes_of(images: np.ndarray) -> np.ndarray:
    return np.fromiter((int.from_bytes(hashlib.sha256(image.data).digest()[:8], "little") for image in images), "<u8")


def fingerprints(
    preprocessing: Preprocessing,
    train: tuple[np.ndarray, np.ndarray],
    test: tuple[np.ndarray | None, np.ndarray | None],
    own_validation: np.ndarray | None,
) -> tuple[str, str]:
    """Of the data in any order, and of the training images' order. A split is the images' hashes and their labels.

    `own_validation` is for a validation set that does not follow from the images alone.
    """
    # Classes are numbered here by plain sorting, whatever order they are shown in.
    names, renumbered = np.unique(preprocessing.class_names, return_inverse=True)
    hashes, labels = train[0], renumbered[train[1]]
    canonical = np.lexsort((labels, hashes))
    header = np.frombuffer(json.dumps([preprocessing.image_shape, [str(name) for name in names]]).encode(), np.uint8)
    parts = [header, hashes[canonical], labels[canonical]]
    if test[0] is not None:
        parts += [test[0], renumbered[test[1]]]
    if own_validation is not None:
        parts.append(hashes[own_validation])
    return _digest(*parts), _digest(hashes, labels)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
