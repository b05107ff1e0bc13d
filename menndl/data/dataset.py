"""Labelled images in the one form that the rest of the package sees, and the limits on their size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from menndl.errors import MenndlError
from menndl.graph.operations import Shape

# Each limit is checked on headers, before the memory is asked for.
MOST_IMAGES = 20_000_000
MOST_CLASSES = 20_000
MOST_CHANNELS = 1024
MOST_VALUES_IN_A_FILE = 500_000_000
MOST_VALUES_FOR_A_NETWORK = 2**24
MOST_TABLE_BYTES = 2**30


ClassName = int | str
SplitName = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Preprocessing:
    """What a model needs to know of its data. `image_shape` is (channels, height, width).

    `pixel_type` is what the images were stored as, and `white` its value for full brightness, where that is known.
    """

    image_shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: tuple[ClassName, ...]
    pixel_type: str | None = None
    white: float | None = None
    resized: bool = False


@dataclass(frozen=True)
class Description:
    """Everything but the pixels. Labels index `class_names`, and `groups` number the training images' groups.

    `fingerprint` ignores the order of the training images; `order` does not.
    """

    preprocessing: Preprocessing
    train_labels: np.ndarray
    test_labels: np.ndarray | None
    validation_indices: np.ndarray
    fingerprint: str
    order: str
    groups: np.ndarray | None = None

    @property
    def validation_labels(self) -> np.ndarray:
        return self.train_labels[self.validation_indices]


@dataclass(frozen=True)
class LeftOut:
    name: str
    why: str


@dataclass(frozen=True)
class Dataset:
    """Images are (count, height, width, channels), in their own dtype, mapped from disk. `train` includes validation.

    `duplicates` are pairs of positions, in the training and the test images.
    """

    description: Description
    train_images: np.ndarray
    test_images: np.ndarray | None
    notes: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    duplicates: Sequence[tuple[int, int]] = ()


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise MenndlError(f"There are {count:,} {what}, and the limit is {limit:,}. {remedy}")
