"""Labelled images in the one form that the rest of the package sees, and the limits on their size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from menndl.data.description import Description, LeftOut
from menndl.errors import MenndlError
from menndl.task import Task
from menndl.task.inputs import Preprocessing

if TYPE_CHECKING:
    from menndl.data.masks.layout import Layout

# Each limit is checked on headers, before the memory is asked for.
MOST_IMAGES = 20_000_000
MOST_CLASSES = 20_000
MOST_CHANNELS = 1024
MOST_VALUES_IN_A_FILE = 500_000_000
MOST_VALUES_FOR_A_NETWORK = 2**24
MOST_TABLE_BYTES = 2**30


SplitName = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class CopiedRows:
    """The positions, in the validation set and in the test set, of copies and near copies of training examples."""

    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Manifest:
    """Everything about a data set but its pixels. `groups` number the training images' units.

    `fingerprint` ignores the order of the training images; `order` does not. `split` is empty unless near copies or
    rare classes moved the validation images, and then it is a hash of those.
    Runs that an earlier release began have no `description` or `copies`.
    """

    preprocessing: Preprocessing
    task: Task
    train_targets: np.ndarray
    test_targets: np.ndarray | None
    validation_indices: np.ndarray
    fingerprint: str
    order: str
    groups: np.ndarray | None = None
    split: str = ""
    test_groups: np.ndarray | None = None
    description: Description | None = None
    copies: CopiedRows | None = None
    # By the split, where images keep their own sizes. The preprocessing's shape is then that of the usual patch.
    layouts: Mapping[str, "Layout"] = field(default_factory=dict)

    @property
    def test_images(self) -> int:
        return 0 if self.test_targets is None else len(self.test_targets)

    @property
    def fresh_test_rows(self) -> np.ndarray:
        """Mark the test examples that are no copies of training examples."""
        return ~np.isin(np.arange(self.test_images), self.copies.test if self.copies else ())

    @property
    def strata_count(self) -> int:
        """Count the classes, or what stands for them in a split."""
        return int(self.task.strata(self.train_targets).max()) + 1

    @property
    def validation_targets(self) -> np.ndarray:
        return self.train_targets[self.validation_indices]


@dataclass(frozen=True)
class Dataset:
    """Decoded images of (count, *sides, channels), mapped from disk. `train` includes validation.

    Images with masks are as the manifest's `layouts` have them.

    `duplicates` and `near_copies` are pairs of positions, in the training and the test images. `doubts` are the notes
    which say that a result may be wrong. `test_facts` are the test examples' columns, with their `unit`.
    """

    manifest: Manifest
    train_images: np.ndarray
    test_images: np.ndarray | None
    notes: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    duplicates: Sequence[tuple[int, int]] = ()
    near_copies: Sequence[tuple[int, int]] = ()
    doubts: tuple[str, ...] = ()
    layout: str = ""
    test_facts: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Hashes of the names of the training examples' patients or specimens.
    training_units: Sequence[int] = ()


def by_cause(entries: Sequence[LeftOut]) -> Iterator[str]:
    """Give a line for each entry, but one line with three examples for a cause that many share."""
    causes: dict[str, list[LeftOut]] = {}
    for entry in entries:
        causes.setdefault(re.sub(r"[0-9]+|(?<=any of ).*", "", entry.why), []).append(entry)
    for alike in causes.values():
        if len(alike) > 3:
            others = f"{len(alike):,} in all, such as {alike[1].name} and {alike[2].name}"
            yield f"{alike[0].name} {alike[0].why}. The same holds for {others}"
        else:
            yield from (f"{each.name} {each.why}" for each in alike)


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise MenndlError(f"There are {count:,} {what}, and the limit is {limit:,}. {remedy}")
