"""What a reader is given, and what it gives back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from menndl.data.dataset import LeftOut, SplitName
from menndl.errors import MenndlError

ImageSize = int | str | tuple[int, int]
_SPLIT_WORDS: dict[SplitName, str] = {
    "train": "train training",
    "validation": "val valid validation dev",
    "test": "test testing",
}
SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}


@dataclass(frozen=True)
class DataOptions:
    """How to read data. `size` is (height, width), and decoded images go to an unnamed file in `scratch`."""

    size: tuple[int, int] | None = None
    skip_bad: bool = False
    label_column: str | None = None
    group_column: str | None = None
    given_validation: bool = True
    scratch: Path | None = None


@dataclass(frozen=True)
class RawSplit:
    """One split as it was found: files or an array in any layout, with the user's own labels and groups."""

    images: np.ndarray | Sequence[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class RawDataset:
    """What a reader found. `bad` entries stop a run unless skipped; `passed_over` were never meant as images."""

    parts: dict[SplitName, RawSplit]
    notes: list[str] = field(default_factory=list)
    bad: list[LeftOut] = field(default_factory=list)
    passed_over: list[LeftOut] = field(default_factory=list)


def parse_size(size: ImageSize) -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if not (match := re.fullmatch(r"\s*([1-9][0-9]{0,8})(?:\s*[x×X]\s*([1-9][0-9]{0,8}))?\s*", text)):
        raise MenndlError(f"--size is {size!r}. Give a side such as 64, or a height and a width such as 48x64.")
    return int(match[1]), int(match[2] or match[1])
