"""A table's cells as text, and which column is which."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from menndl.data.dataset import MOST_TABLE_BYTES, require_within
from menndl.data.decoding.files import SUFFIXES
from menndl.data.readers.raw import DataOptions
from menndl.errors import MenndlError, listing

Row = list[str]
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", *_WORKBOOKS}
_ROWS_TO_FIND_THE_START = 100
# Headings in lower case with nothing but letters, the likeliest first.
_HEADINGS = {
    "file": "filename file filepath path imagepath imagefile imagename image img input name imageid id",
    "label": "label class classname labels category target y",
    "group": "group groupid patient patientid specimen specimenid subject subjectid",
    "split": "split subset set",
}


@dataclass(frozen=True)
class Sheet:
    """A table's rows, with their line numbers, and the column of each role in `_HEADINGS` that was found."""

    columns: dict[str, int]
    rows: list[tuple[int, Row]]
    header: Row


def read_sheet(path: Path, options: DataOptions) -> Sheet:
    require_within(path.stat().st_size, MOST_TABLE_BYTES, f"bytes in {path}", "Keep only the columns that are needed.")
    try:
        sheets = _workbook(path) if path.suffix.lower() in _WORKBOOKS else [_delimited(path)]
    except (OSError, MenndlError):
        raise
    except Exception as error:
        raise MenndlError(f"Cannot read the table {path}: {error}. Save it again, as CSV in UTF-8.") from None
    tidy = [
        [(line, [cell.strip() for cell in row]) for line, row in enumerate(rows, 1) if any(map(str.strip, row))]
        for rows in sheets
    ]
    usable = [
        (rows, start) for rows in tidy if (start := _find_start([row for _, row in rows[:_ROWS_TO_FIND_THE_START]]))
    ]
    if len(usable) != 1:
        cause = (
            "has several sheets of file names; keep one" if usable else "has no column of file names; head one `file`"
        )
        raise MenndlError(f"{path} {cause}, with the classes in a column `label`.")
    [(rows, (first, file_column))] = usable
    header = rows[first - 1][1] if first and sum(map(bool, rows[first - 1][1])) > 1 else []
    # Tables that were joined repeat their header.
    body = [(line, row) for line, row in rows[first:] if row != header]
    if not body:
        raise MenndlError(f"{path} has a header, and no rows below it.")
    return Sheet(_columns(path, header, file_column, body, options), body, header)


def _workbook(path: Path) -> list[list[Row]]:
    # Imported here because it takes a second, which other data need not pay.
    import pandas as pd

    frames = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine")
    return [frame.to_numpy().tolist() for frame in frames.values()]


def _delimited(path: Path) -> list[Row]:
    import charset_normalizer

    text = str(charset_normalizer.from_path(path, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "")

    def rows(separator: str) -> Iterator[Row]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)

    def fit(separator: str) -> tuple[int, int]:
        """The right separator sets file names apart from the rest."""
        start = [row for row in islice(rows(separator), _ROWS_TO_FIND_THE_START) if len(row) > 1]
        return sum(any(map(_is_file_name, row)) for row in start), len(start)

    return list(rows(max("\t;,|", key=fit)))


def _is_file_name(cell: str) -> bool:
    return "." + cell.strip().rpartition(".")[2].lower() in SUFFIXES and "." in cell


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _column_of(role: str, header: Row) -> int | None:
    headings = [_heading(cell) for cell in header]
    return next((headings.index(word) for word in _HEADINGS[role].split() if word in headings), None)


def _find_start(rows: list[Row]) -> tuple[int, int] | None:
    """Find the first row of data and its column of files, from a header or else from the cells."""
    for position, row in enumerate(rows):
        named = [column for column, cell in enumerate(row) if _is_file_name(cell)]
        if named and len(row) > 1 and sum(map(bool, row)) > 1:
            break
        if sum(map(bool, row)) > 1 and (column := _column_of("file", row)) is not None:
            cells = [(column, cell) for below in rows[position + 1 :] for column, cell in enumerate(below)]
            with_files = sorted({column for column, cell in cells if _is_file_name(cell)})
            return position + 1, column if column in with_files or not with_files else with_files[0]
    else:
        return None
    return position, named[0]


def _columns(path: Path, header: Row, file: int, rows: list[tuple[int, Row]], options: DataOptions) -> dict[str, int]:
    columns = {"file": file}
    for role, chosen in (("label", options.label_column), ("group", options.group_column)):
        if chosen and chosen != "none":
            if _heading(chosen) not in (headings := [_heading(cell) for cell in header]):
                raise MenndlError(
                    f"{path} has no column {chosen!r} for --{role}-column. It has: {listing(header, 20)}."
                )
            columns[role] = headings.index(_heading(chosen))
    filled = {column for _, row in rows for column, cell in enumerate(row) if cell} - set(columns.values())
    for role in ("label", "split") if options.group_column else ("label", "split", "group"):
        column = _column_of(role, header)
        if column is not None and column not in columns.values() and (column in filled or role == "label"):
            columns.setdefault(role, column)
    if "label" not in columns and len(others := filled - set(columns.values())) == 1:
        columns["label"] = others.pop()
    if "label" not in columns:
        raise MenndlError(
            f"It is unclear which column of {path} holds the classes: {listing(header, 20) or 'it has no header'}. "
            "Head it `label`, or name it with --label-column."
        )
    return columns
