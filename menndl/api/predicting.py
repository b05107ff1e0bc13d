"""A table of predictions, in memory and as CSV."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from menndl.data.folders import printable
from menndl.data.found import listing
from menndl.data.preparation import require_sound
from menndl.data.stacking import kept, left_out
from menndl.errors import MenndlError, warn
from menndl.model import Model, verdicts
from menndl.store.files import replacing

COLUMNS = ["input", "label", "confidence", "disagreement"]
_FORMULA = re.compile(r"(?![+-][0-9]*\.?[0-9]+\Z)(\s*[=+@-]|[\t\r])")


def predictions(model: Model, images: Path | np.ndarray, out: Path | None, skip_bad: bool) -> pd.DataFrame:
    if out:
        _require_replaceable(out)
    source, columns = verdicts(model, images)
    require_sound(bad := left_out(source), skip_bad)
    if bad:
        warn(f"Left out {len(bad):,} image(s): {listing([f'{each.name} {each.why}' for each in bad])}.")
    names = [printable(source.name(position)) for position in kept(source).tolist()]
    frame = pd.DataFrame(dict(zip(COLUMNS, [names, *columns], strict=True)))
    if out:
        with replacing(out) as path:
            path.write_text(as_csv(frame), encoding="utf-8", newline="")
    return frame


def as_csv(frame: pd.DataFrame) -> str:
    """An apostrophe goes before text that a spreadsheet would take for a formula."""
    as_text = frame.map(lambda cell: f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell)
    # With CRLF, as in RFC 4180, a cell that holds either character is quoted.
    return as_text.to_csv(index=False, float_format="%.6g", lineterminator="\r\n")


def _require_replaceable(out: Path) -> None:
    """Earlier predictions may be overwritten; a mistyped path must not cost the user a table of labels."""
    if out.suffix.lower() != ".csv":
        raise MenndlError(f"--out is {out}. Give a file whose name ends in .csv.")
    if out.exists():
        with out.open("rb") as file:
            if file.readline(1000).strip() not in (b"", ",".join(COLUMNS).encode()):
                raise MenndlError(f"{out} exists, and does not hold predictions. Give another file for --out.")
