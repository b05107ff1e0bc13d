"""Turn what a reader found into a checked, described dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from menndl.data.dataset import (
    MOST_IMAGES,
    ClassName,
    Dataset,
    Description,
    LeftOut,
    Preprocessing,
    SplitName,
    require_within,
)
from menndl.data.decoding.files import Header
from menndl.data.decoding.formats import Format
from menndl.data.decoding.stacks import Files, Source, Stack, kept, left_out, stack, stack_for_training
from menndl.data.labels import as_labels, class_names, spelling
from menndl.data.notes import class_notes, format_notes
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.splits import fingerprints, hashes_of, shared_split
from menndl.errors import MenndlError, listing

_VALUES_FOR_STATISTICS = 16_000_000
_MOST_NAMED = 100
_SUFFIXES = {"train": "train", "validation": "val", "test": "test"}


def prepare(found: RawDataset, options: DataOptions) -> Dataset:
    parts = {split: part for split, part in found.parts.items() if split == "train" or len(part.images)}
    if not options.given_validation:
        parts.pop("validation", None)
    require_within(sum(len(part.images) for part in parts.values()), MOST_IMAGES, "images", "Use a sample of them.")
    labels = {split: as_labels(part.labels, f"y_{_SUFFIXES[split]}", len(part.images)) for split, part in parts.items()}
    # Checked again below, without the bad images. Here it spares the wait.
    _numbered(labels, class_names(labels["train"]))
    groups, sources = _groups(parts), _sources(parts, options)
    training: list[SplitName] = ["train", "validation"] if "validation" in parts else ["train"]

    stacked = stack_for_training([sources[split] for split in training], options.size, options.scratch)
    test_images = stack([sources["test"]], stacked[1], options.scratch) if stacked and "test" in sources else None
    bad = [*found.bad, *(each for source in sources.values() for each in left_out(source))]
    require_usable(bad, options.skip_bad and stacked is not None)
    assert stacked
    images, target, headers = stacked
    positions = {split: kept(source) for split, source in sources.items()}
    names = class_names(labels["train"][positions["train"]])
    numbers = _numbered({split: labels[split][positions[split]] for split in parts}, names)
    train_labels = np.concatenate([numbers[split] for split in training])
    test_labels = numbers.get("test") if test_images is not None and len(test_images) else None
    group_numbers = None
    if groups:
        group_numbers = np.unique(
            np.concatenate([groups[each][positions[each]] for each in training]), return_inverse=True
        )[1]

    hashes = hashes_of(images)
    test_hashes = None if test_images is None or test_labels is None else hashes_of(test_images)
    given = np.arange(len(positions["train"]), len(images))
    validation = (
        given[np.argsort(hashes[given], kind="stable")]
        if len(given)
        else shared_split(train_labels, hashes, group_numbers)
    )
    preprocessing = _preprocessing(images, np.argsort(hashes, kind="stable"), target, headers, names)
    own_split = validation if len(given) or groups else None
    digests = fingerprints(preprocessing, (hashes, train_labels), (test_hashes, test_labels), own_split)
    description = Description(preprocessing, train_labels, test_labels, validation, *digests, group_numbers)
    duplicates = _duplicates(hashes, test_hashes)
    notes = [*found.notes, *format_notes(headers, target), *class_notes(description, len(duplicates))]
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
    test_images = None if test_labels is None else test_images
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


def _numbered(labels: Mapping[SplitName, np.ndarray], names: Sequence[ClassName]) -> dict[SplitName, np.ndarray]:
    numbers, numbered = {spelling(name): number for number, name in enumerate(names)}, {}
    for split, values in labels.items():
        present, inverse = np.unique(values, return_inverse=True)
        if unknown := [repr(name) for name in present.tolist() if spelling(name) not in numbers]:
            raise MenndlError(
                f"The {split} set has classes that the training set lacks: {listing(unknown)}. "
                "Name the classes alike in both, or remove those images."
            )
        numbered[split] = np.array([numbers[spelling(name)] for name in present.tolist()], np.int64)[inverse]
    return numbered


def _groups(parts: Mapping[SplitName, RawSplit]) -> dict[SplitName, np.ndarray]:
    groups = {
        split: as_labels(part.groups, f"groups_{_SUFFIXES[split]}", len(part.images)).astype(str)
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
    images: np.ndarray, canonical: np.ndarray, target: Format, headers: Counter[Header], names: Sequence[ClassName]
) -> Preprocessing:
    """Each channel's mean and deviation come from a sample that does not depend on the images' order."""
    sample = images[canonical[: max(1, _VALUES_FOR_STATISTICS // images[0].size)]]
    channels = np.ascontiguousarray(sample.reshape(-1, images.shape[-1]).T, dtype=np.float64)
    std = channels.std(axis=1)
    return Preprocessing(
        (target.channels, target.height, target.width),
        tuple(channels.mean(axis=1).tolist()),
        tuple(np.where(std > 0, std, 1).tolist()),
        tuple(names),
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
