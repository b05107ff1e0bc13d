"""Arrays that may be larger than memory, in unnamed files that vanish with their last reference, or with a kill."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from menndl.errors import DiskFullError, needing_room
from menndl.graph.operations import Shape
from menndl.support.units import readable_size

CHUNK_BYTES = 2**25


def spool(
    chunks: Iterable[bytes | np.ndarray],
    shape: Shape,
    dtype: np.dtype,
    folder: Path | None,
    order: Literal["C", "F"] = "C",
) -> np.ndarray:
    """Write chunks to a file, and map it. The first axis comes out short if they do not fill `shape`."""
    folder, item_bytes = folder or Path(tempfile.gettempdir()), math.prod(shape[1:]) * dtype.itemsize
    if (needed := shape[0] * item_bytes) > (free := shutil.disk_usage(folder).free):
        raise DiskFullError(
            f"The decoded images take {readable_size(needed)}, and {folder} has {readable_size(free)} free. "
            "Free some space, or give a smaller --size."
        )
    with needing_room(folder), tempfile.TemporaryFile(dir=folder) as file:
        for chunk in chunks:
            file.write(chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk, dtype).data)
        file.flush()
        if not file.tell():
            return np.empty((0 if item_bytes else shape[0], *shape[1:]), dtype)
        return np.asarray(np.memmap(file, dtype, "r", 0, (file.tell() // item_bytes, *shape[1:]), order))


def in_chunks(array: Any) -> Iterator[np.ndarray]:
    """Slice an array or an HDF5 dataset along its first axis."""
    step = max(1, CHUNK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (array[start : start + step] for start in range(0, len(array), step))
