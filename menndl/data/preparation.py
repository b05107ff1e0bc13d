"""Turn what a reader found into a checked, described dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from menndl.data import notes
from menndl.data.checks import with_findings
from menndl.data.copies import Copies, crossing, find_copies, groups_of, is_slight
from menndl.data.dataset import (
    MOST_IMAGES,
    Dataset,
    LeftOut,
    Manifest,
    SplitName,
    by_cause,
    require_within,
)
from menndl.data.decoding.spool import spool
from menndl.data.decoding.stacks import Files, Source, Stack, kept, left_out, stack, stack_for_training
from menndl.data.folds import HoldOut
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.splits import digest, fingerprints, hashes_of, shared_split, split_around_copies
from menndl.data.targets import Labels, array_name, as_classes, guess_task, task_doubts
from menndl.data.values import measure_values
from menndl.errors import MenndlError, listing
from menndl.task.classification import Classification

_MOST_LINES = 20


@dataclass(frozen=True)
class _Split:
    """One split's examples: the `rows` of a source that are in it, and the labels and groups of all that source's."""

    source: Source
    labels: np.ndarray
    groups: np.ndarray | None
    rows: np.ndarray

    def names(self) -> list[str]:
        """Name the files, or give the positions in an array. Those in the training array are bare."""
        bare = isinstance(self.source, Stack) and self.source.label == array_name("x", "train")
        return [str(row) if bare else self.source.name(row) for row in self.rows.tolist()]


def prepare(found: RawDataset, options: DataOptions) -> Dataset:
    parts, labels, said = _labelled_parts(found, options)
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
    said += notes.layout_notes(parts["train"].images, images.shape[1:]) if options.dims is None else ()
    said += [*notes.format_notes(headers, image_format), *notes.decoding_notes(sources.values())]
    said += [f"Left out {len(bad):,} image(s): {listing([each.name for each in bad], 3)}."] * bool(bad)

    splits = {
        name: _Split(source, labels.values[name], groups.get(name), kept(source)) for name, source in sources.items()
    }
    if test_images is not None and not len(test_images):
        del splits["test"]
        test_images = None
    if options.hold_out and test_images is None:
        images, test_images = _hold_out(options.hold_out, splits, labels, images, options.scratch)
        said.append(
            f"{len(test_images):,} examples are held out for testing, with groups and near copies kept together."
        )
    elif options.hold_out:
        said.append("The data has a test set of its own, so --test-share is not used.")
    manifest, copies, hashes = _described(splits, labels, images, test_images, options.scratch)
    resized = any(header.size != image_format.size for header in headers)
    preprocessing = replace(
        manifest.preprocessing, white=image_format.white, padded=image_format.padded, resized=resized
    )

    names = {"train": [name for split in training for name in splits[split].names()]}
    names |= {"test": splits["test"].names()} if "test" in splits else {}
    # An array that is used whole needs no names.
    whole_arrays = isinstance(sources["train"], Stack) and not (bad or options.hold_out or training[1:])
    task, guessed = manifest.task, not options.task
    dataset = Dataset(
        replace(manifest, preprocessing=preprocessing),
        images,
        test_images,
        tuple(said),
        (*bad, *found.passed_over),
        {} if whole_arrays else names,
        doubts=tuple(task_doubts(task, manifest.train_targets) if isinstance(task, Classification) and guessed else ()),
        layout=found.layout,
    )
    return with_findings(
        dataset, copies, hashes, partial(_name_at, [splits[each] for each in (*training, "test") if each in splits])
    )


def _labelled_parts(found: RawDataset, options: DataOptions) -> tuple[dict[SplitName, RawSplit], Labels, list[str]]:
    """Choose the splits to use and parse their labels, with the notes on that."""
    parts = {split: part for split, part in found.parts.items() if split == "train" or len(part.images)}
    said = list(found.notes)
    if not options.given_validation:
        parts.pop("validation", None)
    if options.hold_out and options.hold_out.replaces_test and parts.pop("test", None):
        said.append("The folds are made of the training set. The data's own test set is not used.")
    require_within(sum(len(part.images) for part in parts.values()), MOST_IMAGES, "images", "Use a sample of them.")
    given = {split: part.labels for split, part in parts.items()}
    kind = (
        options.task
        or found.task
        or guess_task(given["train"], [each for split, each in given.items() if split != "train"])
    )
    labels = Labels.parse(given, {split: len(part.images) for split, part in parts.items()}, kind, found.target_names)
    said += labels.notes + [f"The labels are taken for --task {kind}."] * (
        kind != "classification" and not options.task
    )
    for split, values in labels.values.items():
        if split != "train" and values.ndim > 1 and np.isnan(values).all():
            del parts[split]
            said.append(f"The {split} set has no targets, so it is not used.")
    # Checked again later, without the bad images. Here it spares the wait.
    labels.encoded({split: labels.values[split] for split in parts})
    return parts, labels, said


def _hold_out(
    hold_out: HoldOut, splits: dict[SplitName, _Split], labels: Labels, images: np.ndarray, scratch: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Move some of the training split to a new test split, and give the images of both sides."""
    own = splits["train"]
    task, targets = labels.encoded({"train": own.labels[own.rows]})
    groups = None if own.groups is None else own.groups[own.rows]
    if not (mask := hold_out.mask(images[: len(own.rows)], task.strata(targets["train"]), groups, scratch)).any():
        raise MenndlError(
            "No example can be held out without taking a whole class from training. Add groups or images."
        )
    splits["train"], splits["test"] = replace(own, rows=own.rows[~mask]), replace(own, rows=own.rows[mask])
    tested = np.flatnonzero(mask)
    train, test = (
        spool((images[row] for row in rows), (len(rows), *images.shape[1:]), images.dtype, scratch)
        for rows in (np.delete(np.arange(len(images)), tested), tested)
    )
    return train, test


def _described(
    splits: Mapping[SplitName, _Split],
    labels: Labels,
    images: np.ndarray,
    test_images: np.ndarray | None,
    scratch: Path | None,
) -> tuple[Manifest, Copies, np.ndarray]:
    """Choose the validation images and describe the data. Also give its copies, and the hashes of all its images."""
    task, targets = labels.encoded({name: split.labels[split.rows] for name, split in splits.items()})
    training = [name for name in list[SplitName](["train", "validation"]) if name in splits]
    train_targets, test_targets = np.concatenate([targets[name] for name in training]), targets.get("test")
    groups, test_groups = (
        _group_numbers([splits[name] for name in names if name in splits])
        for names in (training, list[SplitName](["test"]))
    )

    hashes, test_hashes = hashes_of(images), None if test_images is None else hashes_of(test_images)
    all_hashes = hashes if test_hashes is None else np.concatenate([hashes, test_hashes])
    copies, strata = find_copies(images, test_images, all_hashes, scratch), task.strata(train_targets)
    given = np.arange(len(splits["train"].rows), len(images))
    validation = plain = (
        given[np.argsort(hashes[given], kind="stable")] if len(given) else shared_split(strata, hashes, groups)
    )
    own_split = validation if len(given) or groups is not None else None
    # Moving the split for a slight leak would only keep the run from being pooled with those of earlier releases.
    if own_split is None and len(parted := crossing(copies.in_training, plain)) and not is_slight(parted, len(plain)):
        validation = split_around_copies(plain, strata, hashes, groups_of(copies.in_training, len(images)))
    if np.isnan(train_targets[validation]).all():
        raise MenndlError("None of the validation examples has a target. Leave out the examples that have none.")
    values = measure_values(images, np.argsort(hashes, kind="stable"))
    digests = fingerprints(values, task, (hashes, train_targets), (test_hashes, test_targets), own_split)
    moved = "" if validation is plain else digest(hashes[validation])
    return (
        Manifest(values, task, train_targets, test_targets, validation, *digests, groups, moved, test_groups),
        copies,
        all_hashes,
    )


def _group_numbers(splits: Sequence[_Split]) -> np.ndarray | None:
    groups = [each.groups[each.rows] for each in splits if each.groups is not None]
    return np.unique(np.concatenate(groups), return_inverse=True)[1] if groups else None


def _name_at(splits: Sequence[_Split], position: int) -> str:
    """Name an image by its position among those of several splits."""
    for split in splits:
        if position < len(split.rows):
            return split.source.name(split.rows[position])
        position -= len(split.rows)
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
    if groups.keys() == {"test"}:
        return groups
    if groups and (lacking := parts.keys() - groups.keys() - {"test"}):
        raise MenndlError(f"There are groups, but none for the {lacking.pop()} set. Add them.")
    sides = Counter(name for values in groups.values() for name in np.unique(values).tolist())
    if straddling := [repr(name) for name, count in sides.items() if count > 1]:
        raise MenndlError(
            f"These groups have images on both sides of a split: {listing(straddling)}. "
            "Move each to one side, or give `--group-column none`."
        )
    return groups
