"""A folder of CIFAR-10's binary batches: a label byte, then three planes of 32×32."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from menndl.data.found import DataOptions, Found, Labelled
from menndl.errors import MenndlError

_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])


def read_cifar(folder: Path, options: DataOptions) -> Found | None:
    if (folder / "cifar-10-batches-bin").is_dir():
        folder /= "cifar-10-batches-bin"
    batches = sorted(folder.glob("data_batch_*.bin"))
    if not batches:
        if (folder / "data_batch_1").is_file():
            raise MenndlError(
                f"{folder} is CIFAR-10's Python version, whose files are pickles. Use its binary version."
            )
        return None
    parts = [_read_batches(batches), *(_read_batches([path]) for path in folder.glob("test_batch.bin"))]
    names_file = folder / "batches.meta.txt"
    if names_file.is_file():
        names = _read_names(names_file, classes=1 + max(int(part.labels.max()) for part in parts))
        parts = [replace(part, labels=names[part.labels]) for part in parts]
    return Found({"train": parts[0], "test": parts[1]} if parts[1:] else {"train": parts[0]})


def _read_batches(paths: list[Path]) -> Labelled:
    for path in paths:
        size = path.stat().st_size
        if size == 0 or size % _RECORD.itemsize:
            raise MenndlError(f"{path} is not a whole number of {_RECORD.itemsize}-byte records. Fetch it again.")
    records = np.concatenate([np.fromfile(path, _RECORD) for path in paths])
    return Labelled(np.moveaxis(records["image"], 1, -1), records["label"])


def _read_names(path: Path, classes: int) -> np.ndarray:
    try:
        names = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise MenndlError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    if len(set(names)) < max(classes, len(names)):
        raise MenndlError(f"{path} must give each of the {classes} classes its own name, one to a line.")
    return np.array(names)
