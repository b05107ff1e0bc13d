"""What a search would make of some data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from menndl.data.dataset import Dataset, LeftOut
from menndl.data.loading import load_dataset
from menndl.data.readers.raw import DataOptions
from menndl.errors import printable
from menndl.task.classification import ClassName


@dataclass(frozen=True)
class ClassCount:
    name: ClassName
    train: int
    validation: int
    test: int


@dataclass(frozen=True)
class Duplicate:
    train: str
    test: str


@dataclass(frozen=True)
class DataReport:
    """How data is understood. `train` leaves out validation, and `shape` is (channels, height, width)."""

    classes: list[ClassCount]
    train: int
    validation: int
    test: int
    shape: list[int]
    pixel_type: str
    range: list[float]
    groups: int | None
    left_out: list[LeftOut]
    duplicates: list[Duplicate]
    notes: list[str]
    layout: str = ""
    near_copies: list[Duplicate] = field(default_factory=list)


def inspect_data(path: Path, options: DataOptions) -> DataReport:
    dataset = load_dataset(path, replace(options, skip_bad=True))
    description, images = dataset.description, dataset.train_images
    names = description.task.class_names
    test_targets = np.empty(0, int) if description.test_targets is None else description.test_targets
    both, validation, test = (
        np.bincount(labels, minlength=len(names))
        for labels in (description.train_targets, description.validation_targets, test_targets)
    )
    counts = np.stack([both - validation, validation, test])
    train_total, validation_total, test_total = counts.sum(axis=1).tolist()
    return DataReport(
        [ClassCount(name, *each) for name, each in zip(names, counts.T.tolist(), strict=True)],
        train_total,
        validation_total,
        test_total,
        list(description.preprocessing.image_shape),
        images.dtype.name,
        [images.min().item(), images.max().item()],
        None if description.groups is None else int(description.groups.max()) + 1,
        [LeftOut(printable(each.name), printable(each.why)) for each in dataset.left_out],
        _named(dataset, dataset.duplicates),
        [printable(note) for note in dataset.notes],
        printable(dataset.layout),
        _named(dataset, dataset.near_copies),
    )


def _named(dataset: Dataset, pairs: Sequence[tuple[int, int]]) -> list[Duplicate]:
    return [Duplicate(_name(dataset, "train", first), _name(dataset, "test", second)) for first, second in pairs]


def _name(dataset: Dataset, split: str, position: int) -> str:
    return printable(dataset.names[split][position]) if dataset.names.get(split) else f"{split} image {position}"
