"""NumPy archives of `x_train`, `y_train`, and optionally `x_test`, `y_test`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from menndl.data.dataset import Found, Labelled
from menndl.errors import MenndlError

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> Found | None:
    if not path.is_file() or path.suffix.lower() != ".npz":
        return None
    if not zipfile.is_zipfile(path):
        raise MenndlError(f"{path} is not a whole .npz archive. Save it again with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:
        stored = {name.lower(): name for name in archive.files}
        needed = _KEYS if stored.keys() & _KEYS[2:] else _KEYS[:2]
        if missing := [key for key in needed if key not in stored]:
            raise MenndlError(
                f"{path} lacks {' and '.join(missing)}; it holds: {', '.join(archive.files) or 'nothing'}. "
                "Save x_train and y_train, and optionally x_test and y_test."
            )
        arrays = []
        for key in needed:
            try:
                arrays.append(archive[stored[key]])
            except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                raise MenndlError(
                    f"Cannot read {key} in {path}: {error}. Save it again as a plain array of numbers or strings."
                ) from None
    unused = [name for key, name in stored.items() if key not in needed]
    notes = (f"Not used from {path.name}: {', '.join(unused)}.",) if unused else ()
    return Found(Labelled(*arrays[:2]), Labelled(*arrays[2:]) if arrays[2:] else None, notes)
