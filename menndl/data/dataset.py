"""Labelled images in the one form that the rest of the package sees, and the limits on their size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from menndl.errors import MenndlError
from menndl.task import Task
from menndl.task.inputs import Preprocessing

# Each limit is checked on headers, before the memory is asked for.
MOST_IMAGES = 20_000_000
MOST_CLASSES = 20_000
MOST_CHANNELS = 1024
MOST_VALUES_IN_A_FILE = 500_000_000
MOST_VALUES_FOR_A_NETWORK = 2**24
MOST_TABLE_BYTES = 2**30


SplitName = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Description:
    """Everything about a data set but its pixels. `groups` number the training images' groups.

    `fingerprint` ignores the order of the training images; `order` does not.
    """

    preprocessing: Preprocessing
    task: Task
    train_targets: np.ndarray
    test_targets: np.ndarray | None
    validation_indices: np.ndarray
    fingerprint: str
    order: str
    groups: np.ndarray | None = None

    @property
    def test_images(self) -> int:
        return 0 if self.test_targets is None else len(self.test_targets)

    @property
    def validation_targets(self) -> np.ndarray:
        return self.train_targets[self.validation_indices]


@dataclass(frozen=True)
class LeftOut:
    name: str
    why: str


@dataclass(frozen=True)
class Dataset:
    """Decoded images of (count, height, width, channels), mapped from disk. `train` includes validation.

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
