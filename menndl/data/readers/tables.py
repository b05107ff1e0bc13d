"""Read a table of file names and labels, with a split and a group if it has them, or with a table for each split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from menndl.data.cells import TABLE_SUFFIXES
from menndl.data.dataset import LeftOut, SplitName
from menndl.data.readers.finder import FileFinder
from menndl.data.readers.names import SPLITS, beside_split, split_named_by, words_of
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.readers.sheets import Sheet, UnclearLabelsError, column_of, find_columns, read_sheet
from menndl.data.targets import guess_task
from menndl.errors import MenndlError, listing

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]{3,}[!?])")
_WHOLE_WITH_DECIMALS = re.compile(r"(-?[0-9]+)\.0+|(-?[0-9]+),0")


@dataclass(frozen=True)
class Table:
    """A table that lists files, with the files that each row may mean. `split` is the one that its name gives."""

    sheet: Sheet
    files: list[list[Path]]
    split: SplitName | None

    @classmethod
    def read(cls, path: Path, finder: FileFinder, split: SplitName | None = None, labelled: bool = True) -> "Table":
        sheet = read_sheet(path, finder.names_a_file, labelled)
        named = [SPLITS.get(cell.lower(), split) for cell in _split_cells(sheet)]
        return cls(sheet, finder.find(path, sheet.column(sheet.file_column), named), split)

    @property
    def path(self) -> Path:
        return self.sheet.path

    @property
    def found(self) -> int:
        return len({files[0] for files in self.files if files})

    def labelled(self, options: DataOptions, classes: Collection[str] = ()) -> tuple[RawDataset, bool]:
        """Label the files, and say whether it is sure which column holds the labels."""
        columns = find_columns(self.sheet, options, classes)
        cells, sources, notes = dict(columns.cells), dict(columns.sources), list[str]()
        if "split" not in cells and not options.as_version_1 and (splits := self._splits_of_folders()):
            cells["split"], sources["split"] = splits, "the files' folders"
        if (task := options.task or task_of(cells)) == "classification":
            cells["label"], notes = _with_one_spelling(cells["label"], classes)
        entries: dict[Path, list[tuple[int, dict[str, str]]]] = defaultdict(list)
        bad, left_out = [], []
        for position, ((line, _), files) in enumerate(zip(self.sheet.rows, self.files, strict=True)):
            row = {role: values[position] for role, values in cells.items()}
            name = row.pop("file")
            file = files[0] if files else self.path.parent / name.replace("\\", "/")
            if name and not options.files.admits(self._below(file)):
                left_out.append(LeftOut(str(file), "is left out by --include or --exclude"))
            elif why := fault_in(name, row, task) or ambiguity(files):
                bad.append(LeftOut(f"{name or self.path.name} (row {line})", why))
            else:
                entries[file].append((line, row))
        by_split: dict[SplitName, list[tuple[Path, dict[str, str]]]] = {"train": []}
        for file, [(first_line, row), *repeats] in entries.items():
            if differing := [line for line, others in repeats if others != row]:
                bad.append(LeftOut(str(file), f"is described differently in rows {listing([first_line, *differing])}"))
            else:
                by_split.setdefault(SPLITS[row.get("split", "train").lower()], []).append((file, row))
        if not by_split["train"]:
            cause = "".join(f"; for one, {each.name} {each.why}" for each in (bad + left_out)[:1])
            raise MenndlError(f"{self.path} lists no usable training image{cause}.")
        parts = {
            split: RawSplit(
                [file for file, _ in rows],
                np.array([row["label"] for _, row in rows]),
                np.array([group_name(row["group"]) for _, row in rows]) if "group" in cells else None,
            )
            for split, rows in by_split.items()
        }
        notes.insert(0, f"Columns: {', '.join(f'{role} from {source}' for role, source in sources.items())}.")
        if repeated := sum(len(rows) - 1 for rows in entries.values()):
            notes.append(f"{repeated:,} row(s) name a file again. Each file counts once.")
        if left_out:
            notes.append(f"--include and --exclude leave out {len(left_out):,} row(s).")
        return RawDataset(
            parts, notes, bad, layout=f"the table {self.path}", task=task, target_names=columns.target_names
        ), columns.sure

    def _below(self, file: Path) -> tuple[str, ...]:
        above = self.path.parent.parts
        return file.parts[len(above) :] if file.parts[: len(above)] == above else file.parts

    def _splits_of_folders(self) -> list[str]:
        """Give each row's split, if all the files lie in folders for training and for another split."""
        tops = [self._below(files[0])[0] if files else "" for files in self.files]
        named = {top: "" if beside_split(top) else split_named_by(top) or "" for top in set(tops) - {""}}
        splits = set(named.values())
        is_split = "" not in splits and "train" in splits and len(splits) > 1
        return [named.get(top, "train") for top in tops] if is_split else []


def task_of(cells: dict[str, list[str]], may_differ_from_release: bool = False) -> str:
    """Guess the task from a table's cells, by their roles."""
    labels = np.array(cells["label"])
    training = np.array(
        [SPLITS.get(cell.lower(), "train") == "train" for cell in cells.get("split", [""] * len(labels))]
    )
    return guess_task(labels[training], [labels[~training]], may_differ_from_release)


def options_for_held_out(found: RawDataset, options: DataOptions) -> DataOptions:
    """Have another split's table read as the training table was."""
    if found.task in (None, "classification"):
        return replace(options, task="classification")
    columns = tuple(name.removeprefix("column ") for name in found.target_names)
    return replace(options, task=found.task, label_column=columns)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def sibling_tables(path: Path) -> list[tuple[Path, SplitName]]:
    """Find the tables that are named as a training table is, but for another split."""

    def pattern(table: Path) -> list[str]:
        return [*(word for word in words_of(table.stem) if word not in SPLITS), *re.findall(r"\d+", table.stem)]

    if split_named_by(path.stem) != "train":
        return []
    others = (each for each in sorted(path.parent.iterdir()) if is_table(each) and each.name[0] not in ".~")
    return [
        (each, split)
        for each in others
        if (split := split_named_by(each.stem)) and split != "train" and pattern(each) == pattern(path)
    ]


def with_held_out_tables(
    found: RawDataset, tables: Sequence[tuple[Path, SplitName]], finder: FileFinder, options: DataOptions
) -> RawDataset:
    """Add the validation and test sets that the data lacks, from tables of their own. Say why any is not used."""
    for path, split in tables:
        try:
            if split in found.parts or options.as_version_1:
                raise MenndlError("the run or the data has its splits already")
            table = Table.read(path, finder, split, labelled=False)
            held_out, _ = table.labelled(options_for_held_out(found, options), found.classes)
            _require_fitting(table, held_out, found, split)
        except MenndlError as error:
            why = "no column holds its labels" if isinstance(error, UnclearLabelsError) else str(error).rstrip(".")
            found = replace(found, notes=[*found.notes, f"{path} is not used: {why}."])
            continue
        part = held_out.parts["train"]
        lost = [LeftOut(str(file), "is missing") for file in part.images if not file.exists()] + held_out.bad
        present = np.array([file.exists() for file in part.images])
        groups = None if part.groups is None or found.parts["train"].groups is None else part.groups[present]
        part = RawSplit(
            [file for file, there in zip(part.images, present, strict=True) if there], part.labels[present], groups
        )
        notes = [f"{len(lost):,} row(s) of {path} are not used: {lost[0].name} {lost[0].why}."] if lost else []
        found = replace(
            found,
            parts=found.parts | {split: part},
            notes=found.notes + notes,
            passed_over=found.passed_over + lost,
            layout=f"{found.layout}, with {path.name} for {split}",
        )
    return found


def _require_fitting(table: Table, held_out: RawDataset, found: RawDataset, split: SplitName) -> None:
    part = held_out.parts["train"]
    if 2 * table.found < len(table.files):
        raise MenndlError("most of its files are missing")
    if len(held_out.classes) < 2:
        raise MenndlError("all its rows have one label, as a template for predictions has")
    if held_out.task == "classification" and (unknown := sorted(held_out.classes - found.classes)):
        raise MenndlError(f"it has classes that the training set lacks: {listing(unknown, 3)}")
    if any(not set(part.images).isdisjoint(other.images) for other in found.parts.values()):
        raise MenndlError("it lists files that another split has")
    if split == "validation" and part.groups is None and found.parts["train"].groups is not None:
        raise MenndlError("it lacks the training table's column of groups")


def ambiguity(files: list[Path]) -> str | None:
    return f"could be any of {listing(files, 3)}" if len(files) > 1 else None


def _split_cells(sheet: Sheet) -> list[str]:
    column = column_of("split", sheet.header)
    return [""] * len(sheet.rows) if column is None else sheet.column(column)


def _with_one_spelling(labels: list[str], classes: Collection[str]) -> tuple[list[str], list[str]]:
    """Write `1.0` as `1` where both occur, as they do in joined tables, and return a note on that."""
    spellings: dict[str, str] = {}
    for label in (*classes, *sorted(set(labels), key=lambda label: (len(label), label))):
        spellings.setdefault(_whole(label), label)
    changed = {label: usual for label in sorted(set(labels)) if (usual := spellings[_whole(label)]) != label}
    pairs = listing([f"{label} and {usual}" for label, usual in changed.items()], 3)
    return [changed.get(label, label) for label in labels], [f"These count as one label: {pairs}."] * bool(changed)


def _whole(label: str) -> str:
    return match[1] or match[2] if (match := _WHOLE_WITH_DECIMALS.fullmatch(label)) else label


def group_name(cell: str) -> str:
    """Normalise a group's name. One patient taken for two would leak, and two taken for one do no harm."""
    return unicodedata.normalize("NFKC", cell).upper()


def fault_in(name: str, cells: dict[str, str], task: str) -> str | None:
    """Say why a row cannot be used. Only a class must be there: a number may be missing, and a list empty."""
    cells = {role: cell for role, cell in cells.items() if role != "label" or task == "classification"}
    if empty := [role for role, cell in {"file name": name, **cells}.items() if not cell]:
        return f"has no {empty[0]}"
    if errors := [role for role, cell in cells.items() if _SPREADSHEET_ERROR.fullmatch(cell)]:
        return f"has the error {cells[errors[0]]} for its {errors[0]}"
    if cells.get("split", "train").lower() not in SPLITS:
        return f"has the split {cells['split']!r}, which is none of train, val and test"
    return None
