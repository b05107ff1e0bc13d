"""Turn what a reader found into a checked, described dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from menndl.data import notes
from menndl.data.checks import with_findings
from menndl.data.copies import crossing, find_copies, groups_of, is_slight
from menndl.data.dataset import (
    MOST_IMAGES,
    Dataset,
    Description,
    LeftOut,
    SplitName,
    by_cause,
    require_within,
)
from menndl.data.decoding.stacks import Files, Source, Stack, kept, left_out, stack, stack_for_training
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.splits import digest, fingerprints, hashes_of, shared_split, split_around_copies
from menndl.data.targets import Labels, array_name, as_classes, guess_task, task_doubts
from menndl.data.values import measure_values
from menndl.errors import MenndlError, listing
from menndl.task.classification import Classification

_MOST_LINES = 20


def prepare(found: RawDataset, options: DataOptions) -> Dataset:
    parts = {split: part for split, part in found.parts.items() if split == "train" or len(part.images)}
    if not options.given_validation:
        parts.pop("validation", None)
    require_within(sum(len(part.images) for part in parts.values()), MOST_IMAGES, "images", "Use a sample of them.")
    given = {split: part.labels for split, part in parts.items()}
    kind = (
        options.task
        or found.task
        or guess_task(given["train"], [each for split, each in given.items() if split != "train"])
    )
    labels = Labels.parse(given, {split: len(part.images) for split, part in parts.items()}, kind, found.target_names)
    unlabelled = [
        split for split, each in labels.values.items() if split != "train" and each.ndim > 1 and np.isnan(each).all()
    ]
    parts = {split: part for split, part in parts.items() if split not in unlabelled}
    labels = replace(labels, values={split: labels.values[split] for split in parts})
    # Checked again below, without the bad images. Here it spares the wait.
    labels.encoded()
    groups, sources = _groups(parts), _sources(parts, options)
    training: list[SplitName] = ["train", "validation"] if "validation" in parts else ["train"]

    stacked = stack_for_training(
        [sources[split] for split in training],
        options.size,
        options.scratch,
        options.as_version_1,
        options.padded,
        options.dims,
    )
    test_images = stack([sources["test"]], stacked[1], options.scratch) if stacked and "test" in sources else None
    bad = [*found.bad, *(each for source in sources.values() for each in left_out(source))]
    require_usable(bad, options.skip_bad and stacked is not None)
    assert stacked
    images, image_format, headers = stacked
    positions = {split: kept(source) for split, source in sources.items()}
    task, targets = labels.encoded(positions)
    train_targets = np.concatenate([targets[split] for split in training])
    test_targets = targets.get("test") if test_images is not None and len(test_images) else None
    group_numbers = None
    if groups:
        group_numbers = np.unique(
            np.concatenate([groups[each][positions[each]] for each in training]), return_inverse=True
        )[1]

    hashes = hashes_of(images)
    test_hashes = None if test_images is None or test_targets is None else hashes_of(test_images)
    test_images = None if test_hashes is None else test_images
    all_hashes = hashes if test_hashes is None else np.concatenate([hashes, test_hashes])
    copies, strata = find_copies(images, test_images, all_hashes, options.scratch), task.strata(train_targets)
    own = np.arange(len(positions["train"]), len(images))
    validation = plain = (
        own[np.argsort(hashes[own], kind="stable")] if len(own) else shared_split(strata, hashes, group_numbers)
    )
    own_split = validation if len(own) or groups else None
    # Moving the split for a slight leak would only keep the run from being pooled with those of earlier releases.
    if own_split is None and len(parted := crossing(copies.in_training, plain)) and not is_slight(parted, len(plain)):
        validation = split_around_copies(plain, strata, hashes, groups_of(copies.in_training, len(images)))
    if np.isnan(train_targets[validation]).all():
        raise MenndlError("None of the validation examples has a target. Leave out the examples that have none.")
    preprocessing = replace(
        measure_values(images, np.argsort(hashes, kind="stable")),
        white=image_format.white,
        padded=image_format.padded,
        resized=any(header.size != image_format.size for header in headers),
    )
    digests = fingerprints(preprocessing, task, (hashes, train_targets), (test_hashes, test_targets), own_split)
    moved = "" if validation is plain else digest(hashes[validation])
    description = Description(
        preprocessing, task, train_targets, test_targets, validation, *digests, group_numbers, moved
    )
    said = (
        *found.notes,
        *labels.notes,
        *(f"The {split} set has no targets, so it is not used." for split in unlabelled),
        *([f"The labels are taken for --task {kind}."] if kind != "classification" and not options.task else []),
        *(notes.layout_notes(parts["train"].images, images.shape[1:]) if options.dims is None else ()),
        *notes.format_notes(headers, image_format),
        *notes.decoding_notes(sources.values()),
        *([f"Left out {len(bad):,} image(s): {listing([each.name for each in bad], 3)}."] if bad else []),
    )
    file_names = {
        cached: [
            source.name(each)
            for split in splits
            if isinstance(source := sources.get(split), Files)
            for each in positions[split]
        ]
        for cached, splits in {"train": training, "test": list[SplitName](["test"])}.items()
    }
    doubts = tuple(task_doubts(task, train_targets) if isinstance(task, Classification) and not options.task else ())
    dataset = Dataset(
        description,
        images,
        test_images,
        said,
        (*bad, *found.passed_over),
        file_names,
        doubts=doubts,
        layout=found.layout,
    )
    name = partial(_name_at, [(sources[split], positions[split]) for split in (*training, "test") if split in sources])
    return with_findings(dataset, copies, all_hashes, name)


def _name_at(places: Sequence[tuple[Source, np.ndarray]], position: int) -> str:
    """Name an image by its position among all that were kept of several sources."""
    for source, positions in places:
        if position < len(positions):
            return source.name(positions[position])
        position -= len(positions)
    raise IndexError(position)


def require_usable(bad: Sequence[LeftOut], may_skip: bool) -> None:
    if bad and not may_skip:
        causes = list(by_cause(bad))
        lines = "".join(f"\n  {each}" for each in causes[:_MOST_LINES])
        more = "\n  and more, which `menndl inspect` lists" if causes[_MOST_LINES:] else ""
        raise MenndlError(
            f"{len(bad):,} image(s) cannot be used. Mend them, or give --skip-bad to leave them out.{lines}{more}"
        )


def _sources(parts: Mapping[SplitName, RawSplit], options: DataOptions) -> dict[SplitName, Source]:
    sources: dict[SplitName, Source] = {}
    shape = None
    for split in sorted(parts, key=lambda split: split != "train"):
        if isinstance(images := parts[split].images, np.ndarray):
            sources[split] = source = Stack.of(
                images, array_name("x", split), shape, options.size is not None, options.dims
            )
            shape = shape or (source.images.shape[-1], *source.images.shape[1:-1])
        else:
            sources[split] = Files(images, dims=options.dims)
    return sources


def _groups(parts: Mapping[SplitName, RawSplit]) -> dict[SplitName, np.ndarray]:
    groups = {
        split: as_classes(part.groups, array_name("groups", split), len(part.images)).astype(str)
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
