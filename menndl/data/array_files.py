"""The arrays in a `.npy`, `.npz` or HDF5 file, by name. None is read until it is asked for, and none into memory."""

import math
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from numpy.lib import format as npy

from menndl.data.spool import CHUNK_BYTES, in_chunks, spool
from menndl.errors import MenndlError

Reader = Callable[[], np.ndarray]
_HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5"}
ARRAY_SUFFIXES = {".npy", ".npz", *_HDF5_SUFFIXES}


def arrays_in(path: Path, scratch: Path | None) -> dict[str, Reader]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {path.stem: partial(_read, path, path.stem, lambda: npy.open_memmap(path, "r"))}
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        else:
            with h5py.File(path, "r", locking=False) as file:
                names: list[str] = []
                file.visit(names.append)
                members = {name: name for name in names if isinstance(file[name], h5py.Dataset)}
    except (OSError, zipfile.BadZipFile) as error:
        raise MenndlError(f"{path} is not a whole {suffix} file ({error}). Save it again.") from None
    unpack = _from_npz if suffix == ".npz" else _from_hdf5
    return {
        name: partial(_read, path, name, partial(unpack, path, member, scratch)) for name, member in members.items()
    }


def _read(path: Path, name: str, reader: Reader) -> np.ndarray:
    try:
        return np.asarray(reader())
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise MenndlError(
            f"Cannot read {name} in {path}: {error}. Save it again as a plain array of numbers or strings."
        ) from None


def _from_npz(path: Path, member: str, scratch: Path | None) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, and reading those means running a pickle")
        if archive.getinfo(member).file_size - file.tell() != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its size does not fit its shape, {shape}")
        chunks = iter(partial(file.read, CHUNK_BYTES), b"")
        return spool(chunks, shape or (1,), dtype, scratch, "F" if by_columns else "C")


def _from_hdf5(path: Path, name: str, scratch: Path | None) -> np.ndarray:
    with h5py.File(path, "r", locking=False) as file:
        dataset = file[name]
        if h5py.check_string_dtype(dataset.dtype):
            return np.array(dataset.asstr("utf-8")[()], str)
        if dataset.dtype.hasobject or not dataset.shape:
            raise ValueError("it is not a regular array")
        return spool(in_chunks(dataset), dataset.shape, dataset.dtype, scratch)
