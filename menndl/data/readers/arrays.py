"""Read `.npy`, `.npz`, MATLAB and HDF5 files whose arrays have names such as `x_train` or `train/labels`."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from numpy.lib import format as npy

from menndl.data.dataset import SplitName
from menndl.data.decoding.spool import CHUNK_BYTES, in_chunks, spool
from menndl.data.readers.names import SPLITS
from menndl.data.readers.raw import DataOptions, RawDataset, RawSplit
from menndl.errors import MenndlError, listing

Reader = Callable[[], np.ndarray]
_HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".he5"}
ARRAY_SUFFIXES = {".npy", ".npz", ".mat", *_HDF5_SUFFIXES}
_ROLE_WORDS = {"x": "x image images imgs data", "y": "y label labels target targets", "groups": "group groups"}
_ROLES = {word: role for role, words in _ROLE_WORDS.items() for word in words.split()}


def role_and_split(name: str) -> tuple[str, SplitName] | None:
    """Parse an array's name, such as `x_train`."""
    words = re.split(r"[/_. -]+", name.lower())
    roles, splits = (
        [_ROLES[word] for word in words if word in _ROLES],
        [SPLITS[word] for word in words if word in SPLITS],
    )
    if len(roles) != 1 or len(splits) > 1 or len(words) > 1 + len(splits):
        return None
    return roles[0], splits[0] if splits else "train"


def read_named_arrays(path: Path, options: DataOptions) -> RawDataset | None:
    if not (path.is_file() and path.suffix.lower() in ARRAY_SUFFIXES):
        return None
    if path.suffix.lower() != ".npy":
        return _found(path, arrays_in(path, options.scratch), options)
    if not role_and_split(path.stem):
        raise MenndlError(f"Name {path} x_train.npy, and put its labels beside it as y_train.npy.")
    return read_npy_folder(path.parent, options)


def read_npy_folder(folder: Path, options: DataOptions) -> RawDataset | None:
    files = [path for path in sorted(folder.glob("*")) if path.suffix.lower() == ".npy" and role_and_split(path.stem)]
    arrays = {name: read for path in files for name, read in arrays_in(path, options.scratch).items()}
    return _found(folder, arrays, options) if arrays else None


def _found(path: Path, arrays: dict[str, Reader], options: DataOptions) -> RawDataset:
    names: dict[tuple[str, SplitName], str] = {}
    # A name with a split comes before one without: beside `x_train`, `labels` may well be the classes' names.
    for name in sorted(arrays, key=lambda name: not name.lower().startswith(("x_", "y_"))):
        key = role_and_split(name)
        if (
            key
            and (key[0] != "groups" or options.group_column != "none")
            and (options.given_validation or key[1] != "validation")
        ):
            names.setdefault(key, name)
    splits: list[SplitName] = list(dict.fromkeys(["train", *(split for _, split in names)]))
    if missing := [f"{role}_{split}" for split in splits for role in "xy" if (role, split) not in names]:
        raise MenndlError(
            f"{path} lacks {' and '.join(missing)}; it holds: {listing(list(arrays), 20) or 'nothing'}. "
            "Save x_train and y_train, and optionally x_test and y_test."
        )
    parts, notes = {}, []
    for split in splits:
        images, labels = arrays[names["x", split]](), arrays[names["y", split]]()
        count = labels.size if labels.ndim < 2 or 1 in labels.shape else len(labels)
        if images.ndim > 1 and len(images) != count == images.shape[-1]:
            notes.append(
                f"The last axis of {names['x', split]}, of shape {images.shape}, is taken to count the images."
            )
            images = np.moveaxis(images, -1, 0)
        parts[split] = RawSplit(
            images, labels, arrays[names["groups", split]]() if ("groups", split) in names else None
        )
    naming = [name for name in arrays if name.lower() in ("target_names", "label_names")][:1]
    target_names = tuple(each.strip() for name in naming for each in arrays[name]().astype(str).ravel().tolist())
    if parts["train"].labels.shape[1:] != (len(target_names),) and len(target_names) != 1:
        naming, target_names = [], ()
    if unused := [name for name in arrays if name not in (*names.values(), *naming)]:
        notes.append(f"Not used from {path.name}: {listing(unused)}.")
    return RawDataset(parts, notes, layout=f"the arrays {listing(list(names.values()))}", target_names=target_names)


def arrays_in(path: Path, scratch: Path | None) -> dict[str, Reader]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {path.stem: partial(_read, path, path.stem, lambda: npy.open_memmap(path, "r"))}
    if suffix == ".mat" and not h5py.is_hdf5(path):
        return {name: partial(np.asarray, array) for name, array in _from_matlab(path).items()}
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
        array = spool(in_chunks(dataset), dataset.shape, dataset.dtype, scratch)
        # MATLAB stores its axes in reverse.
        return array.T if "MATLAB_class" in dataset.attrs else array


def _from_matlab(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import matlab

    try:
        return {name: array for name, array in matlab.loadmat(path).items() if not name.startswith("__")}
    except (matlab.MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error) as error:
        raise MenndlError(f"{path} is not a whole .mat file ({error}). Save it again.") from None
