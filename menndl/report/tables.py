"""Write CSV files that are safe to open in a spreadsheet, and the table of predictions."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from menndl.data.dataset import by_cause
from menndl.data.decoding.stacks import kept, left_out
from menndl.data.preparation import require_usable
from menndl.data.readers.raw import FileFilter
from menndl.errors import MenndlError, listing, printable, warn
from menndl.model import Model, prediction_columns
from menndl.store.files import replacing

_PREDICTIONS = re.compile(rb"input,(label,confidence,disagreement|\"?value.*spread).*", re.DOTALL)
_FORMULA = re.compile(r"(?![+-][0-9]*\.?[0-9]+\Z)(\s*[=+@-]|[\t\r])")


def as_csv(frame: pd.DataFrame) -> str:
    """Format a table, with an apostrophe before text that a spreadsheet would take for a formula."""
    as_text = frame.map(lambda cell: f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell)
    # With CRLF, as in RFC 4180, a cell that holds either character is quoted.
    # A measured value may have an offset that is large beside its error.
    digits = 10 if any(name.startswith("value") for name in frame) else 6
    return as_text.to_csv(index=False, float_format=f"%.{digits}g", lineterminator="\r\n")


def write_csv(frame: pd.DataFrame, out: Path) -> None:
    with replacing(out, sweep=True) as path:
        path.write_text(as_csv(frame), encoding="utf-8", newline="")


def require_replaceable_csv(out: Path, columns: Sequence[str] | re.Pattern[bytes], what: str) -> None:
    """Refuse to overwrite anything but an earlier result, such as the user's table of labels."""
    if out.suffix.lower() != ".csv":
        raise MenndlError(f"--out is {out}. Give a file whose name ends in .csv.")
    if out.exists():
        with out.open("rb") as file:
            line = file.readline(100_000).strip()
            if line and not (
                columns.match(line) if isinstance(columns, re.Pattern) else line == ",".join(columns).encode()
            ):
                raise MenndlError(f"{out} exists, and does not hold {what}. Give another --out.")


def predictions(
    model: Model, images: Path | np.ndarray, out: Path | None, skip_bad: bool, files: FileFilter, probabilities: bool
) -> pd.DataFrame:
    if out:
        require_replaceable_csv(out, _PREDICTIONS, "predictions")
    source, columns = prediction_columns(model, images, files, probabilities)
    require_usable(bad := left_out(source), skip_bad)
    if bad:
        warn(f"Left out {len(bad):,} image(s): {listing(list(by_cause(bad)))}.")
    names = [printable(source.name(position)) for position in kept(source).tolist()]
    frame = pd.DataFrame({"input": names, **columns})
    if out:
        write_csv(frame, out)
    return frame
