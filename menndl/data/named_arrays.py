"""Arrays whose names say what they are, such as `x_train` or `train/labels`, in one file or in `.npy` files."""

import re
from pathlib import Path

from menndl.data.array_files import ARRAY_SUFFIXES, Reader, arrays_in
from menndl.data.dataset import SplitName
from menndl.data.found import SPLITS, DataOptions, Found, Labelled, listing
from menndl.errors import MenndlError

_ROLE_WORDS = {"x": "x image images imgs data", "y": "y label labels target targets", "groups": "group groups"}
_ROLES = {word: role for role, words in _ROLE_WORDS.items() for word in words.split()}


def meaning(name: str) -> tuple[str, SplitName] | None:
    """The role and the split."""
    words = re.split(r"[/_. -]+", name.lower())
    roles, splits = (
        [_ROLES[word] for word in words if word in _ROLES],
        [SPLITS[word] for word in words if word in SPLITS],
    )
    if len(roles) != 1 or len(splits) > 1 or len(words) > 1 + len(splits):
        return None
    return roles[0], splits[0] if splits else "train"


def read_named_arrays(path: Path, options: DataOptions) -> Found | None:
    if not (path.is_file() and path.suffix.lower() in ARRAY_SUFFIXES):
        return None
    if path.suffix.lower() != ".npy":
        return _found(path, arrays_in(path, options.scratch), options)
    if not meaning(path.stem):
        raise MenndlError(f"Name {path} x_train.npy, and put its labels beside it as y_train.npy.")
    return read_npy_folder(path.parent, options)


def read_npy_folder(folder: Path, options: DataOptions) -> Found | None:
    files = [path for path in sorted(folder.glob("*")) if path.suffix.lower() == ".npy" and meaning(path.stem)]
    arrays = {name: read for path in files for name, read in arrays_in(path, options.scratch).items()}
    return _found(folder, arrays, options) if arrays else None


def _found(path: Path, arrays: dict[str, Reader], options: DataOptions) -> Found:
    names: dict[tuple[str, SplitName], str] = {}
    # A name with a split comes before one without: beside `x_train`, `labels` may well be the classes' names.
    for name in sorted(arrays, key=lambda name: not name.lower().startswith(("x_", "y_"))):
        key = meaning(name)
        if (
            key
            and (key[0] != "groups" or options.group_column != "none")
            and (options.given_validation or key[1] != "validation")
        ):
            names.setdefault(key, name)
    splits: list[SplitName] = list(dict.fromkeys(["train", *(split for _, split in names)]))
    if missing := [f"{role}_{split}" for split in splits for role in "xy" if (role, split) not in names]:
        raise MenndlError(
            f"{path} lacks {' and '.join(missing)}; it holds: {listing(list(arrays), 20) or 'nothing'}. "
            "Save x_train and y_train, and optionally x_test and y_test."
        )
    parts = {
        split: Labelled(
            arrays[names["x", split]](),
            arrays[names["y", split]](),
            arrays[names["groups", split]]() if ("groups", split) in names else None,
        )
        for split in splits
    }
    unused = [name for name in arrays if name not in names.values()]
    return Found(parts, [f"Not used from {path.name}: {listing(unused)}."] if unused else [])
