"""Turn what a reader found into a checked, described dataset."""

import hashlib
import json

import numpy as np

from menndl.data.arrays import as_images, as_labels
from menndl.data.dataset import Dataset, Description, Found, Preprocessing
from menndl.data.splits import shared_split
from menndl.errors import MenndlError

_VALUES_FOR_STATISTICS = 16_000_000


def prepare(found: Found) -> Dataset:
    train_images = as_images(found.train.images, "x_train")
    names, train_labels = np.unique(as_labels(found.train.labels, "y_train", len(train_images)), return_inverse=True)
    if len(names) < 2:
        raise MenndlError(f"The training data has {len(names)} class(es). A classifier needs at least two.")
    _, height, width, channels = train_images.shape
    shape = (channels, height, width)

    test_images = test_labels = None
    if found.test is not None and len(found.test.images):
        test_images = as_images(found.test.images, "x_test", shape)
        test_labels = _positions(as_labels(found.test.labels, "y_test", len(test_images)), names)

    hashes = _hashes(train_images)
    canonical = np.lexsort((train_labels, hashes))
    mean, std = _statistics(train_images, canonical)
    test_parts = () if test_images is None or test_labels is None else (_hashes(test_images), test_labels)
    header = np.frombuffer(json.dumps([shape, [str(name) for name in names]]).encode(), np.uint8)
    description = Description(
        Preprocessing(shape, mean, std, tuple(names.tolist())),
        train_labels,
        test_labels,
        shared_split(train_labels, hashes),
        fingerprint=_digest(header, hashes[canonical], train_labels[canonical], *test_parts),
        order=_digest(hashes, train_labels),
    )
    return Dataset(description, train_images, test_images, found.notes)


def _positions(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    unknown = sorted(set(labels.tolist()) - set(names.tolist()))
    if unknown:
        raise MenndlError(
            f"The test set has classes that the training set lacks: {', '.join(map(repr, unknown[:10]))}. "
            "Name the classes alike in both, or remove those images."
        )
    return np.searchsorted(names, labels)


def _hashes(images: np.ndarray) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(image.data).digest()[:8] for image in images), "<u8")


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _statistics(images: np.ndarray, canonical: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, over a sample that does not depend on the images' order."""
    sample = images[canonical[: max(1, _VALUES_FOR_STATISTICS // images[0].size)]]
    channels = np.ascontiguousarray(sample.reshape(-1, images.shape[-1]).T, dtype=np.float64)
    std = channels.std(axis=1)
    return tuple(channels.mean(axis=1).tolist()), tuple(np.where(std > 0, std, 1).tolist())
