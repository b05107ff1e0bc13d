"""One folder of image files for each class, with or without `train/`, `val/` and `test/` above them."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from menndl.data.dataset import LeftOut, SplitName
from menndl.data.decoding.files import SUFFIXES
from menndl.data.readers.raw import SPLITS, DataOptions, RawDataset, RawSplit
from menndl.errors import MenndlError, listing, printable


def read_folders(root: Path, options: DataOptions) -> RawDataset | None:
    if not root.is_dir():
        return None
    files = list(files_below(root))
    images = [(path, path.parts[len(root.parts) :]) for path in files if is_image(path)]
    # A folder is a split, and not a class of the same name, if it has folders of images inside.
    splits = {
        parts[0]: SPLITS[parts[0].lower()] for _, parts in images if len(parts) > 2 and parts[0].lower() in SPLITS
    }
    if splits and "train" not in splits.values():
        raise MenndlError(
            f"{root} has {next(iter(splits))}/ with classes inside, but no train/. Name the training folder so."
        )
    by_split: dict[SplitName, list[tuple[Path, str]]] = {}
    unlabelled = []
    for path, parts in images:
        if len(parts) > 1 + bool(splits) and (not splits or parts[0] in splits):
            by_split.setdefault(splits.get(parts[0], "train"), []).append((path, parts[bool(splits)]))
        else:
            unlabelled.append(
                LeftOut(str(path), "is not in a class folder" + " of train/, val/ or test/" * bool(splits))
            )
    if not by_split:
        return None
    parts_found = {
        split: RawSplit([path for path, _ in each], np.array([printable(label) for _, label in each]))
        for split, each in by_split.items()
    }
    others = [LeftOut(str(path), "is not an image of a known kind") for path in files if not is_image(path)]
    notes = [f"Not used: {listing([each.name for each in unlabelled + others], 3)}."] if unlabelled or others else []
    return RawDataset(parts_found, notes, passed_over=unlabelled + others)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """List files in the order of their paths, through links, without what systems, editors and runs leave."""
    if (real := folder.resolve()) in above or ((folder / "settings.json").is_file() and (folder / "data.h5").is_file()):
        return
    entries = [entry for entry in os.scandir(folder) if not _is_litter(entry.name)]
    # Class and split folders sort by their names, and what lies in them by its whole path.
    for entry in sorted(
        entries, key=lambda entry: entry.name + "/" * (entry.is_dir() and _is_inside_class(folder, above))
    ):
        if entry.is_dir():
            yield from files_below(folder / entry.name, (*above, real))
        else:
            yield folder / entry.name


def _is_inside_class(folder: Path, above: tuple[Path, ...]) -> bool:
    return len(above) > 1 or (len(above) == 1 and folder.name.lower() not in SPLITS)


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
