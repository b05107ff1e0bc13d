"""Read a CSV file in which each row is a label and the pixels of one square grey image."""

import math
import re
from pathlib import Path

import numpy as np

from menndl.data.dataset import MOST_TABLE_BYTES, require_within
from menndl.data.readers.cells import is_file_name
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.data.readers.sheets import chosen_column, column_of
from menndl.data.readers.tables import sibling_tables
from menndl.errors import MenndlError

_PIXEL_CELL = re.compile(r'"?((pixel|pix|px|p)[ _.]?\d+(_\d+)?|\d+x\d+|-?[\d.]+(e[+-]?\d+)?)"?', re.IGNORECASE)
_FEWEST_PIXELS, _MOST_OTHER_COLUMNS = 64, 3
_REMEDY = "Save the images as arrays, with np.savez('data.npz', x_train=images, y_train=labels)."


def read_pixel_table(path: Path, options: DataOptions) -> RawDataset | None:
    if not (path.is_file() and (train := _read(path, options))):
        return None
    found = RawDataset({"train": train}, layout=f"a row of pixels for each image, in {path}")
    for sibling, split in sibling_tables(path):
        try:
            found.parts.update({split: part} if (part := _read(sibling, options)) else {})
        except MenndlError as error:
            found.notes.append(f"{sibling.name} is not used. {error}")
    return found


def _read(path: Path, options: DataOptions) -> RawSplit | None:
    if path.suffix.lower() != ".csv":
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(2**24).strip()
    separator = max(",;\t", key=line.count)
    first = [cell.strip() for cell in line.split(separator)]
    pixels = [column for column, cell in enumerate(first) if _PIXEL_CELL.fullmatch(cell)]
    if len(pixels) < max(_FEWEST_PIXELS, len(first) - _MOST_OTHER_COLUMNS) or any(map(is_file_name, first)):
        return None
    # Beside a column of files, numbers head the classes of a one-hot table.
    if column_of("file", first) is not None and first[pixels[-1]].strip('"').isdecimal():
        return None
    require_within(path.stat().st_size, MOST_TABLE_BYTES, f"bytes in {path}", _REMEDY)
    header = first if any(re.search("[a-df-z]", cell.lower()) for cell in first) else []
    label = column_of("label", header)
    if options.label_column:
        label = chosen_column(path, header, len(first), "label", options.label_column)
    elif (
        label is None and len(others := set(range(len(first))) - set(pixels)) == 1 and column_of("file", header) is None
    ):
        label = others.pop()
    if label is None:
        raise MenndlError(f"{path} holds pixels, and no column `label`. Give --label-column with its name or number.")
    pixels = [column for column in pixels if column != label]
    if (side := math.isqrt(len(pixels))) ** 2 != len(pixels):
        raise MenndlError(f"{path} holds {len(pixels):,} pixels in a row, which is no square grey image. {_REMEDY}")
    # Imported here because it takes a second, which other data need not pay.
    import pandas as pd

    try:
        frame = pd.read_csv(path, sep=separator, header=None, skiprows=int(bool(header)), converters={label: str.strip})
        values = frame[pixels].to_numpy(np.float32)
    except (ValueError, KeyError) as error:
        raise MenndlError(f"Cannot read the pixels in {path}: {error}. {_REMEDY}") from None
    if (labels := frame[label].to_numpy(str)).size and (labels == "").any():
        raise MenndlError(
            f"Row {np.argmax(labels == '') + 1 + bool(header)} of {path} has no label. Fill or remove it."
        )
    whole_bytes = ((values >= 0) & (values <= 255) & (values == values.round())).all()
    return RawSplit(values.astype("u1" if whole_bytes else "f4").reshape(-1, side, side), labels)
