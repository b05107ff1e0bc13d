"""Read a table in which each row holds a whole example: a signal, or the pixels of a square grey image."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np

from menndl.data.cells import NumberedRows, Row, is_file_name, sheets_of
from menndl.data.dataset import SplitName
from menndl.data.numbers import are_numbers, is_missing, is_number, parse_numbers
from menndl.data.readers.finder import FileFinder
from menndl.data.readers.names import SPLITS
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.readers.sheets import Sheet, column_of, find_columns, label_columns
from menndl.data.readers.survey import survey_of
from menndl.data.readers.tables import fault_in, group_name, is_table, options_for_held_out, sibling_tables, task_of
from menndl.errors import MenndlError, listing

_PIXEL_HEADING = re.compile(r"(pixel|pix|px|p)[ _.]?\d+(_\d+)?|\d+x\d+", re.IGNORECASE)
_FEWEST_VALUES, _FEWEST_PIXELS, _ROWS_SAMPLED = 8, 64, 40
_ROLES = ("label", "split", "group", "file")


@dataclass(frozen=True)
class ValueTable:
    """The examples, and a sheet of the table's other columns. `span` names the columns that the values came from."""

    examples: np.ndarray
    sheet: Sheet
    label_headings: tuple[str, ...]
    span: str

    @classmethod
    def read(cls, path: Path, options: DataOptions, length: int | None = None) -> "ValueTable | None":
        """Read a table's first sheet of values, if it has one. `length` is the number of values that a model takes."""
        for rows in sheets_of(path) if path.is_file() and is_table(path) else ():
            start = list(islice(rows, _ROWS_SAMPLED))
            width = Counter(len(row) for _, row in start).most_common(1)[0][0] if start else 0
            start = [(line, row) for line, row in start if sum(map(bool, row)) > min(_FEWEST_VALUES, width / 2)]
            if width < _FEWEST_VALUES or not start or any(is_file_name(cell) for _, row in start[:2] for cell in row):
                continue
            header = start.pop(0)[1] if _is_header(start[0][1], [row for _, row in start[1:]]) else []
            sample = [[row[column] if row[column:] else "" for _, row in start] for column in range(width)]
            labels = label_columns(path, header, width, options.label_column) or _unheaded_label(header, sample, length)
            values = _value_columns(header, sample, labels)
            if len(values) >= _FEWEST_VALUES and (options.dims == 1 or not _lists_files(path, header, sample, options)):
                return cls._of(path, header, width, chain(start, rows), values, labels, options.dims)
        return None

    @classmethod
    def _of(
        cls,
        path: Path,
        header: Row,
        width: int,
        rows: Iterator[tuple[int, Row]],
        values: list[int],
        labels: list[int],
        dims: int | None,
    ) -> "ValueTable":
        others, numbers, rest = sorted(set(range(width)) - set(values)), [], NumberedRows()
        for line, row in rows:
            if row != header:
                if any(row[width:]) or len(row) < width - 1:
                    raise MenndlError(f"Row {line} of {path} has {len(row):,} cells, and the others have {width:,}.")
                row += [""] * (width - len(row))
                numbers.append(_numbers([row[column] for column in values], f"Row {line} of {path}"))
                rest.append((line, [*(row[column] for column in others), str(line)]))
        headings = [header[each] if header[each:] else f"column {each + 1}" for each in range(width)]
        own = [*(headings[column] for column in others), ""]
        ids = column_of("file", own)
        sheet = Sheet(path, own, rest, len(others) if ids is None or others[ids] in labels else ids)
        examples = _shaped(np.stack(numbers), bool(_PIXEL_HEADING.fullmatch(headings[values[0]])), dims, path)
        span = f"{headings[values[0]]!r} to {headings[values[-1]]!r}"
        return cls(examples, sheet, tuple(headings[column] for column in labels), span)

    def labelled(self, options: DataOptions) -> RawDataset:
        path, options = self.sheet.path, replace(options, label_column=self.label_headings)
        if len(self.sheet.header) == 1:
            raise MenndlError(f"{path} has no column `label`. Give --label-column with its heading or its number.")
        columns = find_columns(self.sheet, options)
        cells = {role: values for role, values in columns.cells.items() if role != "file"}
        task = options.task or task_of(cells, may_differ_from_release=True)
        for position, (line, _) in enumerate(self.sheet.rows):
            if why := fault_in("row", {role: values[position] for role, values in cells.items()}, task):
                raise MenndlError(f"Row {line} of {path} {why}. Mend or remove it.")
        splits = np.array([SPLITS[cell.lower()] for cell in cells.get("split", ["train"] * len(self.examples))])
        labels, groups = np.array(cells["label"]), np.array(list(map(group_name, cells.get("group", []))))
        parts = {
            split: RawSplit(self.examples[rows], labels[rows], groups[rows] if len(groups) else None)
            for split in list[SplitName](["train", "validation", "test"])
            if (rows := splits == split).any() or split == "train"
        }
        sources = [f"{role} from {source}" for role, source in columns.sources.items() if role != "file"]
        notes = [f"Columns: values from {self.span}, {', '.join(sources)}."]
        if unused := [each for each in self.sheet.header if each and not any(repr(each) in line for line in sources)]:
            notes.append(f"These columns are not used: {listing(unused)}.")
        layout = (
            f"a row of {'pixels for each image' if self.examples.ndim == 3 else 'values for each signal'}, in {path}"
        )
        return RawDataset(parts, notes, layout=layout, task=task, target_names=columns.target_names)


def read_value_table(path: Path, options: DataOptions) -> RawDataset | None:
    if not (table := ValueTable.read(path, options)):
        return None
    found = table.labelled(options)
    for sibling, split in sibling_tables(path) if len(found.parts) == 1 else ():
        try:
            own = replace(options_for_held_out(found, options), dims=table.examples.ndim - 1)
            own = replace(
                own,
                label_column=own.label_column or tuple(each.removeprefix("column ") for each in table.label_headings),
            )
            if held_out := ValueTable.read(sibling, own):
                if held_out.span != table.span:
                    raise MenndlError(f"Its values are in {held_out.span}, and the training table's in {table.span}.")
                found.parts[split] = held_out.labelled(own).parts["train"]
        except MenndlError as error:
            found.notes.append(f"{sibling.name} is not used. {error}")
    return found


def _is_header(first: Row, below: Sequence[Row]) -> bool:
    """Tell a row of headings, which may be numbers such as wavelengths, from a first example."""
    if not below:
        return False
    if any(column_of(role, first) is not None for role in _ROLES):
        return True
    above_numbers = [cell for cell, lower in zip(first, below[0], strict=False) if is_number(lower)]
    if not all(is_number(cell) or (cell and is_missing(cell)) for cell in above_numbers):
        return True
    return _is_monotonic(first) and not _is_monotonic(below[0])


def _is_monotonic(row: Row) -> bool:
    steps = np.diff([float(cell) for cell in row[1:-1] if re.fullmatch(r"-?\d+(\.\d+)?", cell)])
    return len(steps) >= _FEWEST_VALUES - 3 and bool((steps > 0).all() or (steps < 0).all())


def _unheaded_label(header: Row, sample: list[list[str]], length: int | None) -> list[int]:
    """Find the classes of a table without a header, if a first or last column has whole numbers and the rest not."""
    if header or len(sample) == length:
        return []
    whole = [
        all(re.fullmatch(r"-?\d+(\.0*(e\+0+)?)?", cell) for cell in cells)
        for cells in (sample[0], sample[1], sample[-2], sample[-1])
    ]
    return [0] if whole[0] and not whole[1] else [len(sample) - 1] if whole[3] and not whole[2] else []


def _value_columns(header: Row, sample: list[list[str]], labels: list[int]) -> list[int]:
    """Find the longest run of numeric columns whose headings differ only in their numbers."""
    taken = {*labels, *(column_of(role, header) for role in _ROLES)}

    def pattern(column: int) -> str | None:
        cells = set(sample[column])
        numeric = are_numbers(cells) or 2 * sum(map(is_number, sample[column])) > len(sample[column])
        if column in taken or not (numeric or (0 < column < len(sample) - 1 and all(map(is_missing, cells)))):
            return None
        return re.sub(r"-?\d[\d.,]*([eE][+-]?\d+)?", "0", header[column]) if header[column:] else ""

    runs = [list(columns) for key, columns in groupby(range(len(sample)), pattern) if key is not None]
    return max(runs, key=len, default=[])


def _lists_files(path: Path, header: Row, sample: list[list[str]], options: DataOptions) -> bool:
    """Tell a table of files that has many columns of numbers, such as measurements or one-hot labels."""
    finder = FileFinder(cache(partial(survey_of, path.parent, options.files, dims=options.dims)))
    ids = [sample[column] for column in {0, column_of("file", header) or 0} if header and column < len(sample)]
    return any(
        2 * len(set(cells)) > len(cells) and 2 * sum(map(finder.names_a_file, cells)) > len(cells) for cells in ids
    )


def _numbers(cells: list[str], what: str) -> np.ndarray:
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = parse_numbers(cells, what)
    # Single precision halves the memory of a large table of pixels.
    return single if np.array_equal(single := values.astype("f4"), values) else values


def _shaped(values: np.ndarray, headed_as_pixels: bool, dims: int | None, path: Path) -> np.ndarray:
    """Fold the rows into square images, if they are asked for or look like pixels."""
    side, count = math.isqrt(values.shape[1]), values.shape[1]
    whole_bytes = ((values >= 0) & (values <= 255) & (values == values.round())).all()
    like_pixels = side**2 == count >= _FEWEST_PIXELS and (headed_as_pixels or whole_bytes)
    if dims == 1 or not (dims or like_pixels):
        return values
    if side**2 != count or dims == 3:
        raise MenndlError(
            f"{path} holds {count:,} values in a row, which is neither a square grey image nor, with --dims {dims}, "
            "a signal. Save the data as arrays, with np.savez('data.npz', x_train=images, y_train=labels)."
        )
    return values.astype("u1" if whole_bytes else "f4").reshape(-1, side, side)
