"""A table of predictions, in memory and as CSV."""

from pathlib import Path

import numpy as np
import pandas as pd

from menndl.api.spreadsheets import require_replaceable, write_csv
from menndl.data.folders import printable
from menndl.data.found import listing
from menndl.data.preparation import require_sound
from menndl.data.stacking import kept, left_out
from menndl.errors import warn
from menndl.model import Model, verdicts

COLUMNS = ["input", "label", "confidence", "disagreement"]


def predictions(model: Model, images: Path | np.ndarray, out: Path | None, skip_bad: bool) -> pd.DataFrame:
    if out:
        require_replaceable(out, COLUMNS, "predictions")
    source, columns = verdicts(model, images)
    require_sound(bad := left_out(source), skip_bad)
    if bad:
        warn(f"Left out {len(bad):,} image(s): {listing([f'{each.name} {each.why}' for each in bad])}.")
    names = [printable(source.name(position)) for position in kept(source).tolist()]
    frame = pd.DataFrame(dict(zip(COLUMNS, [names, *columns], strict=True)))
    if out:
        write_csv(frame, out)
    return frame
