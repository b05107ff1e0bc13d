"""The public functions' arguments, as the package's own types."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from menndl.data.readers.raw import DataOptions, ImageSize, parse_size
from menndl.store.journal import Budget
from menndl.store.run import Run

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class SearchRequest:
    data: Path
    run: Run
    budget: Budget
    config: Path | None
    flags: Mapping[str, object]
    began: float
    disk_bytes: int | None
    reading: DataOptions


def as_path(name: PathName) -> Path:
    return Path(name).expanduser()


def as_runs(names: PathName | Sequence[PathName]) -> list[Run]:
    return [Run(as_path(name)) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def data_options(
    size: ImageSize | None, skip_bad: bool, label_column: str | None, group_column: str | None
) -> DataOptions:
    return DataOptions(None if size is None else parse_size(size), skip_bad, label_column, group_column)
