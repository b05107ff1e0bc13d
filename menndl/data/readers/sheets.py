"""Find where a table's data starts, and which column is which."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from menndl.data.cells import (
    ROWS_TO_FIND_THE_START,
    NumberedRows,
    Row,
    columns_of_files,
    is_file_name,
    read_cells,
)
from menndl.data.numbers import are_numbers, bit_of
from menndl.data.readers.raw import DataOptions
from menndl.data.targets import COLUMN_BREAK
from menndl.errors import MenndlError, listing
from menndl.task import NO_SEGMENTATION

# Headings in lower case with nothing but letters, the likeliest first.
_HEADINGS = {
    "file": "filename file filepath path imagepath imagefile imagename image img input name imageid id",
    "label": "label class classname labels category target y",
    "group": "group groupid patient patientid specimen specimenid subject subjectid",
    "split": "split subset set",
}
_LIKELY_LABELS = {"species", "breed", "diagnosis", "dx", "finding", "classid", "labelid", "labelname", "categoryid"}
_FREE_TEXT = {"remark", "remarks", "note", "notes", "comment", "comments"}
_SEVERAL = "#SEVERAL!"


class UnclearLabelsError(MenndlError):
    pass


@dataclass(frozen=True)
class Sheet:
    """A table's rows, with their line numbers, below a header that may be empty."""

    path: Path
    header: Row
    rows: NumberedRows
    file_column: int

    def column(self, position: int) -> list[str]:
        return [row[position] if position < len(row) else "" for _, row in self.rows]

    def heading(self, position: int) -> str:
        return repr(self.header[position]) if position < len(self.header) else f"column {position + 1}"

    def has_heading(self, word: str) -> bool:
        return word in map(plain_heading, self.header)


@dataclass(frozen=True)
class Columns:
    """Each role's cells, and where they came from. `sure` says that the labels were not just the one column left.

    Labels from several columns are joined, and `target_names` are those columns' headings.
    """

    cells: dict[str, list[str]]
    sources: dict[str, str]
    sure: bool
    target_names: tuple[str, ...] = ()


def read_sheet(path: Path, names_a_file: Callable[[str], bool], labelled: bool = True) -> Sheet:
    """Read the one sheet that lists files. Without `labelled`, a bare list will do."""
    usable = []
    for rows in read_cells(path):
        start = [row for _, row in rows[:ROWS_TO_FIND_THE_START]]
        fewest = 2 if labelled or any(sum(map(bool, row)) > 1 for row in start) else 1
        found = _find_start(start, fewest)
        cells = [row[found[1]] for row in start[found[0] :] if row[found[1] :]] if found else []
        if not any(map(is_file_name, cells)) and not any(map(names_a_file, cells)):
            found = _find_ids(start, fewest, names_a_file) or found
        if found:
            usable.append((rows, *found, fewest))
    if len(usable) != 1:
        cause = (
            "has several sheets of file names; keep one" if usable else "has no column of file names; head one `file`"
        )
        raise MenndlError(f"{path} {cause}{', with the classes in a column `label`' * labelled}.")
    [(rows, first, file_column, fewest)] = usable
    header = rows[first - 1][1] if first and sum(map(bool, rows[first - 1][1])) >= fewest else []
    # Tables that were joined repeat their header.
    body = [(line, row) for line, row in rows[first:] if row != header]
    if not body:
        raise MenndlError(f"{path} has a header, and no rows below it.")
    return Sheet(path, header, body, file_column)


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def column_of(role: str, header: Row) -> int | None:
    headings = [plain_heading(cell) for cell in header]
    return next((headings.index(word) for word in _HEADINGS[role].split() if word in headings), None)


def chosen_column(path: Path, header: Row, width: int, role: str, chosen: str) -> int:
    """Find the column that a flag names, by its heading or else by its number, from 1."""
    if chosen in header:
        return header.index(chosen)
    if plain_heading(chosen) in (headings := [plain_heading(cell) for cell in header]):
        return headings.index(plain_heading(chosen))
    if chosen.isdecimal() and 1 <= int(chosen) <= width:
        return int(chosen) - 1
    has = listing(header, 20) or f"no header, so give a number from 1 to {width}"
    raise MenndlError(f"{path} has no column {chosen!r} for --{role}-column. It has: {has}.")


def label_columns(path: Path, header: Row, width: int, chosen: str | Sequence[str] | None) -> list[int]:
    """Find the columns that --label-column names. One value may name several, with commas between them."""
    headings = set(map(plain_heading, header))
    given = [chosen] if isinstance(chosen, str) else chosen or ()
    names = [
        part.strip() for each in given for part in ([each] if plain_heading(each) in headings else each.split(","))
    ]
    return [chosen_column(path, header, width, "label", name) for name in names if name not in ("", "none")]


def _find_start(rows: list[Row], fewest: int) -> tuple[int, int] | None:
    """Find the first row of data and its column of files, from a header or else from the cells."""
    for position, row in enumerate(rows):
        named = columns_of_files(enumerate(row))
        if named and sum(map(bool, row)) >= fewest:
            return position, named[0]
        if sum(map(bool, row)) >= fewest and (column := column_of("file", row)) is not None:
            cells = [(column, cell) for below in rows[position + 1 :] for column, cell in enumerate(below)]
            with_files = columns_of_files(cells)
            return position + 1, column if column in with_files or not with_files else with_files[0]
    return None


def _find_ids(rows: list[Row], fewest: int, names_a_file: Callable[[str], bool]) -> tuple[int, int] | None:
    """Find the column whose cells name the most files, whatever its heading, and the first row in which it does."""
    full = [(position, row) for position, row in enumerate(rows) if sum(map(bool, row)) >= fewest]
    best: tuple[int, bool, int, int] | None = None
    for column in range(min(20, max(map(len, rows), default=0))):
        hits = {row[column]: position for position, row in reversed(full) if row[column:] and names_a_file(row[column])}
        if 2 * len(hits) >= len(full) > 0:
            first = min(hits.values())
            # A spreadsheet's row numbers have no heading, and may name files by chance.
            headed = not first or bool("".join(rows[first - 1][column : column + 1]))
            best = max(best or (0, False, 0, 0), (len(hits), headed, -column, first))
    if best is None:
        return None
    # The first files that are listed may be missing.
    header = next((position for position, row in full[:1] if position < best[3]), None)
    same_width = header is not None and len(rows[header]) == len(rows[best[3]])
    return header + 1 if header is not None and same_width else best[3], -best[2]


def find_columns(sheet: Sheet, options: DataOptions, classes: Collection[str] = ()) -> Columns:
    """Find the labels, and the split and group if there are any. Known `classes` can settle which is the label."""
    header, width = sheet.header, max(len(row) for _, row in sheet.rows)
    columns, targets = {"file": sheet.file_column}, label_columns(sheet.path, header, width, options.label_column)
    if options.group_column and options.group_column != "none":
        columns["group"] = chosen_column(sheet.path, header, width, "group", options.group_column)
    filled = {column for _, row in sheet.rows for column, cell in enumerate(row) if cell}
    if not targets and (column := column_of("label", header)) is not None and column not in columns.values():
        targets = [column]
    for role in ("split",) if options.group_column else ("split", "group"):
        if (column := column_of(role, header)) is not None and column in filled - {*columns.values(), *targets}:
            columns[role] = column
    others = {column: sheet.column(column) for column in sorted(filled - set(columns.values()))}

    def taking(chosen: Sequence[int], sure: bool = True) -> Columns:
        if all(map(is_file_name, sheet.column(chosen[0]))):
            raise MenndlError(f"In {sheet.path}, the labels in {sheet.heading(chosen[0])} are files. {NO_SEGMENTATION}")
        labels = list(map(COLUMN_BREAK.join, zip(*map(sheet.column, chosen), strict=True)))
        cells = {role: sheet.column(column) for role, column in columns.items()} | {"label": labels}
        sources = {"file": "", "label": listing(list(map(sheet.heading, chosen)))}
        sources |= {role: sheet.heading(column) for role, column in columns.items()}
        names = (header[column] if header[column:] and header[column] else f"column {column + 1}" for column in chosen)
        return Columns(cells, sources, sure, tuple(names))

    if targets:
        return taking(targets)
    bits = [column for column, values in others.items() if None not in map(bit_of, set(values))]
    if options.task == "multilabel" and bits:
        return taking(bits)
    if options.task == "regression":
        # A spreadsheet's row numbers have no heading.
        numbers = [
            each
            for each, values in others.items()
            if are_numbers(set(values)) and "".join(header[each : each + 1] or "1")
        ]
        if len(numbers) > 1:
            names = listing([header[each] if header[each:] else each + 1 for each in numbers], 20)
            raise UnclearLabelsError(
                f"{sheet.path} has several columns of numbers: {names}. Give --label-column for each target."
            )
        if numbers:
            return taking(numbers)
    # Row numbers, hashes and other paths are different in every row.
    headings = dict(enumerate(map(plain_heading, header)))
    repeating = {
        column: values
        for column, values in others.items()
        if len(set(values)) < len(values) and headings.get(column) not in _FREE_TEXT
    }
    likely = [column for column in others if headings.get(column) in _LIKELY_LABELS]
    known = [column for column, values in others.items() if set(values) <= set(classes)]
    for candidates in (list(others), known, likely, list(repeating)):
        if len(candidates) == 1:
            return taking(candidates, sure=not header or candidates[0] in (*likely, *known))
    if len(repeating) > 1 and max(repeating) < len(header) and (labels := _one_hot(header, repeating)):
        found = taking(list(repeating))
        if _SEVERAL in labels:
            return found
        return Columns(
            found.cells | {"label": labels}, found.sources | {"label": "the column that holds a 1"}, sure=True
        )
    choices = [
        f"{header[column] if column < len(header) else column + 1} ({listing(list(dict.fromkeys(values)), 3)})"
        for column, values in repeating.items()
    ]
    raise UnclearLabelsError(
        f"It is unclear which column of {sheet.path} holds the classes: {listing(header, 20) or 'it has no header'}. "
        "Head it `label`, or give --label-column" + (f" with one of: {listing(choices, 5)}." if choices else ".")
    )


def _one_hot(header: Row, columns: dict[int, list[str]]) -> list[str] | None:
    """Give each row the heading of its 1, if nearly all cells are 0 or 1. A row with another cell gets an error."""
    bits = {cell: bit_of(cell) if cell else 0 for values in columns.values() for cell in set(values)}
    if any(sum(bits[cell] is None for cell in values) > len(values) / 10 for values in columns.values()):
        return None

    def label(row: tuple[str, ...]) -> str:
        names = [header[column] for column, cell in zip(columns, row, strict=True) if bits[cell] == 1]
        if any(bits[cell] not in (0, 1) for cell in row):
            return "#VALUE!"
        return names[0] if len(names) == 1 else _SEVERAL * bool(names)

    return list(map(label, zip(*columns.values(), strict=True)))
