"""What a reader is given, and what it gives back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from menndl.data.dataset import LeftOut, SplitName
from menndl.data.folds import HoldOut
from menndl.errors import MenndlError

ImageSize = int | str | tuple[int, ...]
Patterns = str | Sequence[str]


@dataclass(frozen=True)
class FileFilter:
    """The patterns of `--include` and `--exclude`. Each matches one name in a file's path, or several in a row."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, include: Patterns | None, exclude: Patterns | None) -> "FileFilter":
        given = ([each] if isinstance(each, str) else each or () for each in (include, exclude))
        return cls(
            *(
                tuple(pattern.replace("\\", "/").removeprefix("./").strip("/").casefold() for pattern in each)
                for each in given
            )
        )

    def excludes(self, parts: Sequence[str]) -> bool:
        return _matches(parts, self.exclude)

    def admits(self, parts: Sequence[str]) -> bool:
        return not self.excludes(parts) and (not self.include or _matches(parts, self.include))


@dataclass(frozen=True)
class DataOptions:
    """How to read data. `size` has every side or one for all, and decoded images go to an unnamed file in `scratch`.

    `version_1_classes` are those of a run that an earlier release began, whose data must be read as it was then.
    """

    size: tuple[int, ...] | None = None
    skip_bad: bool = False
    label_column: str | tuple[str, ...] | None = None
    group_column: str | None = None
    given_validation: bool = True
    scratch: Path | None = None
    files: FileFilter = FileFilter()
    version_1_classes: frozenset[str] = frozenset()
    padded: bool = False
    task: str | None = None
    dims: int | None = None
    hold_out: HoldOut | None = None

    @property
    def as_version_1(self) -> bool:
        return bool(self.version_1_classes)

    @property
    def names_a_column(self) -> bool:
        return bool(self.label_column or self.group_column not in (None, "none"))


@dataclass(frozen=True)
class RawSplit:
    """One split as it was found: files or an array in any layout, with the user's own labels and groups."""

    images: np.ndarray | Sequence[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class RawDataset:
    """What a reader found. `bad` entries stop a run unless skipped; `passed_over` were never meant as images.

    `layout` says in a few words how the data was understood. A reader that has had to settle the `task` names it.
    """

    parts: dict[SplitName, RawSplit]
    notes: list[str] = field(default_factory=list)
    bad: list[LeftOut] = field(default_factory=list)
    passed_over: list[LeftOut] = field(default_factory=list)
    layout: str = "arrays"
    task: str | None = None
    target_names: tuple[str, ...] = ()

    @property
    def classes(self) -> set[str]:
        return {str(name) for name in np.unique(self.parts["train"].labels)}


def parse_size(size: ImageSize) -> tuple[int, ...]:
    sides = re.split("[x×X]", "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size))
    if len(sides) > 3 or not all(re.fullmatch(r"\s*[1-9][0-9]{0,8}\s*", side) for side in sides):
        raise MenndlError(f"--size is {size!r}. Give a side such as 64, or a height and a width such as 48x64.")
    return tuple(map(int, sides))


def _matches(parts: Sequence[str], patterns: tuple[str, ...]) -> bool:
    if not patterns:
        return False
    folded = [part.casefold() for part in parts]
    return any(
        all(map(fnmatchcase, folded[start : start + len(wanted)], wanted))
        for wanted in (pattern.replace("**/", "").split("/") for pattern in patterns)
        for start in range(len(folded) - len(wanted) + 1)
    )
