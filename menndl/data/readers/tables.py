"""A table of file names and labels, with a split and a group if it has them."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from menndl.data.dataset import LeftOut, SplitName
from menndl.data.readers.folders import files_below, is_image
from menndl.data.readers.raw import SPLITS, DataOptions, RawDataset, RawSplit
from menndl.data.readers.sheets import TABLE_SUFFIXES, read_sheet
from menndl.errors import MenndlError, listing

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]{3,}[!?])")


class _Finder:
    """Find a named file: by its path, or else by the end of a path below the folder, in any case or extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def candidates(self, name: str) -> list[Path]:
        typed = name.replace("\\", "/")
        if (exact := self._folder / typed).is_file():
            return [exact]
        wanted = PurePosixPath(_folded(typed)).parts
        named = self._by_name.get(wanted[-1], []) if wanted else []
        return [
            path
            for path in named
            if _folded(path.parent.as_posix()).split("/")[-len(wanted) + 1 :] == list(wanted[:-1]) or len(wanted) == 1
        ] or [exact]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in filter(is_image, files_below(self._folder)):
            for name in (path.name, path.stem):
                index[_folded(name)].append(path)
        return index


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _group(cell: str) -> str:
    """Normalise a group's name. One patient taken for two would leak, and two taken for one do no harm."""
    return unicodedata.normalize("NFKC", cell).upper()


def tables_in(folder: Path) -> list[Path]:
    # A text file in a folder is likelier to be notes.
    suffixes = TABLE_SUFFIXES - {".txt"}
    return [path for path in sorted(folder.glob("*")) if path.suffix.lower() in suffixes and path.name[0] not in ".~"]


def read_table(path: Path, options: DataOptions) -> RawDataset | None:
    if not (path.is_file() and path.suffix.lower() in TABLE_SUFFIXES):
        return None
    sheet, finder = read_sheet(path, options), _Finder(path.parent)
    entries: dict[Path, list[tuple[int, dict[str, str]]]] = defaultdict(list)
    bad = []
    for line, row in sheet.rows:
        cells = {role: row[column] if column < len(row) else "" for role, column in sheet.columns.items()}
        name = cells.pop("file")
        if why := _fault(name, cells) or _ambiguity(files := finder.candidates(name)):
            bad.append(LeftOut(f"{name or path.name} (row {line})", why))
        else:
            entries[files[0]].append((line, cells))
    by_split: dict[SplitName, list[tuple[Path, dict[str, str]]]] = {"train": []}
    for file, [(first_line, cells), *repeats] in entries.items():
        if differing := [line for line, others in repeats if others != cells]:
            bad.append(LeftOut(str(file), f"is described differently in rows {listing([first_line, *differing])}"))
        else:
            by_split.setdefault(SPLITS[cells.get("split", "train").lower()], []).append((file, cells))
    if not by_split["train"]:
        cause = f"; for one, {bad[0].name} {bad[0].why}" if bad else ""
        raise MenndlError(f"{path} lists no usable training image{cause}.")
    parts = {
        split: RawSplit(
            [file for file, _ in rows],
            np.array([cells["label"] for _, cells in rows]),
            np.array([_group(cells["group"]) for _, cells in rows]) if "group" in sheet.columns else None,
        )
        for split, rows in by_split.items()
    }
    roles = [
        f"{role} from {sheet.header[column]!r}" for role, column in sheet.columns.items() if column < len(sheet.header)
    ]
    notes = [f"Columns: {', '.join(roles)}."] if roles else []
    if repeated := sum(len(rows) - 1 for rows in entries.values()):
        notes.append(f"{repeated:,} row(s) name a file again. Each file counts once.")
    return RawDataset(parts, notes, bad)


def _fault(name: str, cells: dict[str, str]) -> str | None:
    if empty := [role for role, cell in {"file name": name, **cells}.items() if not cell]:
        return f"has no {empty[0]}"
    if errors := [role for role, cell in cells.items() if _SPREADSHEET_ERROR.fullmatch(cell)]:
        return f"has the error {cells[errors[0]]} for its {errors[0]}"
    if cells.get("split", "train").lower() not in SPLITS:
        return f"has the split {cells['split']!r}, which is none of train, val and test"
    return None


def _ambiguity(files: list[Path]) -> str | None:
    return f"could be any of {listing(files, 3)}" if len(files) > 1 else None
