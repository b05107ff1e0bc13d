"""Turn what a reader found into a checked, described dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from menndl.data.dataset import MOST_CLASSES, MOST_IMAGES, Dataset, Description, LeftOut, SplitName, require_within
from menndl.data.decoding.files import Header
from menndl.data.decoding.formats import Format
from menndl.data.decoding.stacks import Files, Source, Stack, kept, left_out, stack, stack_for_training
from menndl.data.notes import class_notes, format_notes
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.splits import fingerprints, hashes_of, shared_split
from menndl.errors import MenndlError, listing
from menndl.task import Task
from menndl.task.classification import Classification
from menndl.task.inputs import Preprocessing

_VALUES_FOR_STATISTICS = 16_000_000
_MOST_NAMED = 100
_SUFFIXES = {"train": "train", "validation": "val", "test": "test"}


def prepare(found: RawDataset, options: DataOptions) -> Dataset:
    parts = {split: part for split, part in found.parts.items() if split == "train" or len(part.images)}
    if not options.given_validation:
        parts.pop("validation", None)
    require_within(sum(len(part.images) for part in parts.values()), MOST_IMAGES, "images", "Use a sample of them.")
    labels = {
        split: _as_labels(part.labels, f"y_{_SUFFIXES[split]}", len(part.images)) for split, part in parts.items()
    }
    # Checked again below, without the bad images. Here it spares the wait.
    _task_and_targets(labels)
    groups, sources = _groups(parts), _sources(parts, options)
    training: list[SplitName] = ["train", "validation"] if "validation" in parts else ["train"]

    stacked = stack_for_training([sources[split] for split in training], options.size, options.scratch)
    test_images = stack([sources["test"]], stacked[1], options.scratch) if stacked and "test" in sources else None
    bad = [*found.bad, *(each for source in sources.values() for each in left_out(source))]
    require_usable(bad, options.skip_bad and stacked is not None)
    assert stacked
    images, image_format, headers = stacked
    positions = {split: kept(source) for split, source in sources.items()}
    task, targets = _task_and_targets({split: labels[split][positions[split]] for split in parts})
    train_targets = np.concatenate([targets[split] for split in training])
    test_targets = targets.get("test") if test_images is not None and len(test_images) else None
    group_numbers = None
    if groups:
        group_numbers = np.unique(
            np.concatenate([groups[each][positions[each]] for each in training]), return_inverse=True
        )[1]

    hashes = hashes_of(images)
    test_hashes = None if test_images is None or test_targets is None else hashes_of(test_images)
    given = np.arange(len(positions["train"]), len(images))
    validation = (
        given[np.argsort(hashes[given], kind="stable")]
        if len(given)
        else shared_split(task.strata(train_targets), hashes, group_numbers)
    )
    preprocessing = _preprocessing(images, np.argsort(hashes, kind="stable"), image_format, headers)
    own_split = validation if len(given) or groups else None
    digests = fingerprints(preprocessing, task, (hashes, train_targets), (test_hashes, test_targets), own_split)
    description = Description(preprocessing, task, train_targets, test_targets, validation, *digests, group_numbers)
    duplicates = _duplicates(hashes, test_hashes)
    notes = [*found.notes, *format_notes(headers, image_format), *class_notes(description, len(duplicates))]
    if bad:
        notes.append(f"Left out {len(bad):,} image(s): {listing([each.name for each in bad])}.")
    file_names = {
        cached: [
            source.name(each)
            for split in splits
            if isinstance(source := sources.get(split), Files)
            for each in positions[split]
        ]
        for cached, splits in {"train": training, "test": list[SplitName](["test"])}.items()
    }
    test_images = None if test_targets is None else test_images
    return Dataset(description, images, test_images, tuple(notes), (*bad, *found.passed_over), file_names, duplicates)


def require_usable(bad: Sequence[LeftOut], may_skip: bool) -> None:
    if bad and not may_skip:
        lines = "".join(f"\n  {each.name} {each.why}" for each in bad[:_MOST_NAMED])
        more = f"\n  and {len(bad) - _MOST_NAMED:,} more, which `menndl inspect` lists" if bad[_MOST_NAMED:] else ""
        raise MenndlError(
            f"{len(bad):,} image(s) cannot be used. Mend them, or give --skip-bad to leave them out.{lines}{more}"
        )


def _sources(parts: Mapping[SplitName, RawSplit], options: DataOptions) -> dict[SplitName, Source]:
    sources: dict[SplitName, Source] = {}
    shape = None
    for split in sorted(parts, key=lambda split: split != "train"):
        if isinstance(images := parts[split].images, np.ndarray):
            sources[split] = source = Stack.of(images, f"x_{_SUFFIXES[split]}", shape, options.size is not None)
            shape = shape or (source.images.shape[3], *source.images.shape[1:3])
        else:
            sources[split] = Files(images)
    return sources


def _task_and_targets(labels: Mapping[SplitName, np.ndarray]) -> tuple[Task, dict[SplitName, np.ndarray]]:
    task = Classification.from_labels(labels["train"])
    require_within(task.output_size, MOST_CLASSES, "classes", "Check that the labels are classes, and not ids.")
    return task, {split: task.encode(values, split) for split, values in labels.items()}


def _groups(parts: Mapping[SplitName, RawSplit]) -> dict[SplitName, np.ndarray]:
    groups = {
        split: _as_labels(part.groups, f"groups_{_SUFFIXES[split]}", len(part.images)).astype(str)
        for split, part in parts.items()
        if part.groups is not None
    }
    if groups and (lacking := parts.keys() - groups.keys() - {"test"}):
        raise MenndlError(f"There are groups, but none for the {lacking.pop()} set. Add them.")
    sides = Counter(name for values in groups.values() for name in np.unique(values).tolist())
    if straddling := [repr(name) for name, count in sides.items() if count > 1]:
        raise MenndlError(
            f"These groups have images on both sides of a split: {listing(straddling)}. "
            "Move each to one side, or give `--group-column none`."
        )
    return groups


def _preprocessing(
    images: np.ndarray, canonical: np.ndarray, target: Format, headers: Counter[Header]
) -> Preprocessing:
    """Measure each channel's mean and deviation, on a sample that does not depend on the images' order."""
    sample = images[canonical[: max(1, _VALUES_FOR_STATISTICS // images[0].size)]]
    channels = np.ascontiguousarray(sample.reshape(-1, images.shape[-1]).T, dtype=np.float64)
    std = channels.std(axis=1)
    return Preprocessing(
        (target.channels, target.height, target.width),
        tuple(channels.mean(axis=1).tolist()),
        tuple(np.where(std > 0, std, 1).tolist()),
        images.dtype.name,
        target.white,
        resized=any(header[:2] != (target.height, target.width) for header in headers),
    )


def _duplicates(train: np.ndarray, test: np.ndarray | None) -> list[tuple[int, int]]:
    if test is None:
        return []
    distinct, first = np.unique(train, return_index=True)
    copied = np.flatnonzero(np.isin(test, distinct))
    return list(zip(first[np.searchsorted(distinct, test[copied])].tolist(), copied.tolist(), strict=True))


def _as_labels(array: np.ndarray, name: str, images: int) -> np.ndarray:
    """Convert to one whole number or string for each image."""
    if array.ndim == 2 and 1 in array.shape and array.size == images:
        array = array.ravel()
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (images,):
        raise MenndlError(f"{name} has shape {array.shape}, but there are {images} images. Give one label for each.")
    if array.dtype.kind in "SU":
        return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "buif" or not (np.isfinite(array).all() and (array == np.round(array)).all()):
        raise MenndlError(f"{name} must hold class labels: whole numbers or text, with none missing.")
    return array.astype(np.int64)
