"""A folder of IDX files, plain or gzipped, as MNIST and Fashion-MNIST ship."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from menndl.data.found import DataOptions, Found, Labelled
from menndl.errors import MenndlError

_NAME = re.compile(r"(?:[^.].*-)?(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(folder: Path, options: DataOptions) -> Found | None:
    if not folder.is_dir():
        return None
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            key = ("train" if match[1].lower() == "train" else "test", match[2].lower())
            first = files.setdefault(key, path)
            if path.name.removesuffix(".gz") != first.name.removesuffix(".gz"):
                raise MenndlError(f"{folder} holds both {first.name} and {path.name}. Keep one data set to a folder.")
    if not files:
        return None

    def read(split: str) -> Labelled:
        for part in ("images", "labels"):
            if (split, part) not in files:
                raise MenndlError(f"{folder} holds IDX files, but none with the {split} {part}. Add that file.")
        return Labelled(_read_array(files[split, "images"]), _read_array(files[split, "labels"]))

    has_test = any(split == "test" for split, _ in files)
    return Found({"train": read("train"), "test": read("test")} if has_test else {"train": read("train")})


def _read_array(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        zeros, code, dimensions = struct.unpack_from(">HBB", content)
        if zeros or code not in _DTYPES:
            raise ValueError("its header is wrong")
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        values = np.frombuffer(content, _DTYPES[code], offset=4 + 4 * dimensions)
        if len(values) != math.prod(shape):
            raise ValueError(f"its header promises {math.prod(shape):,} values, and it holds {len(values):,}")
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise MenndlError(f"{path} is not a whole IDX file: {error}. Fetch it again.") from None
    return values.reshape(shape)
