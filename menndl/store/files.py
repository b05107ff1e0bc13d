"""Write files atomically, open HDF5 files of a known format version, and store dataclasses as JSON."""

import glob
import io
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from pydantic import TypeAdapter

from menndl.data.description import Description
from menndl.errors import DamagedFileError, MenndlError, needing_room
from menndl.store.checksums import USER_BLOCK_BYTES, file_matches, write_checksummed
from menndl.task import TASKS, Task
from menndl.task.inputs import Preprocessing

FORMAT_VERSION = 5
Arrays = Mapping[str, np.ndarray]
Stored = TypeVar("Stored")


@contextmanager
def replacing(path: Path, sweep: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written and on disk.

    `sweep` removes what killed writers of the same path have left, for files that no run will clear up after.
    """
    if sweep:
        remove_temporaries(path)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    with needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def remove_temporaries(path: Path) -> None:
    """Remove what other writers of this path have begun, so that none of them can finish."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"):
        with suppress(OSError):
            stale.unlink()


@contextmanager
def writing_hdf5(path: Path, sweep: bool = False) -> Iterator[h5py.File]:
    # Built in memory: HDF5 cannot close a file whose write has failed, and hides the cause.
    image = io.BytesIO()
    with h5py.File(image, "w", userblock_size=USER_BLOCK_BYTES) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        yield file
    with replacing(path, sweep) as temporary:
        write_checksummed(temporary, image.getbuffer())


@contextmanager
def reading_hdf5(path: Path, what: str, check: bool = True) -> Iterator[h5py.File]:
    """Open a file, once it has passed its checksum. HDF5 itself can crash on a damaged one."""
    if not path.is_file():
        raise MenndlError(f"There is no {what} at {path}.")
    try:
        if check and file_matches(path) is False:
            raise DamagedFileError(f"{path} is damaged, or was edited: it does not match its checksum.", path)
        with h5py.File(path, "r", locking=False) as file:
            require_known_version(int(file.attrs["format_version"]), path)
            yield file
    except PermissionError:
        raise MenndlError(f"Cannot read {path}: permission denied.") from None
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged, or is not a {what} of menndl's: {error}.", path) from None


def require_known_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise MenndlError(
            f"{path} has format version {version}, and this menndl reads up to {FORMAT_VERSION}. Upgrade menndl."
        )


def write_arrays(parent: h5py.Group, name: str, arrays: Arrays) -> None:
    group = parent.create_group(name)
    for key, array in arrays.items():
        group[key] = array


def read_arrays(group: h5py.Group) -> dict[str, np.ndarray]:
    return {key: np.asarray(dataset) for key, dataset in group.items()}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: object) -> str:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value).decode()


def from_json(kind: type[Stored], text: str | bytes) -> Stored:
    key: Any = kind
    return _adapter(key).validate_json(text)


def write_task(file: h5py.File, preprocessing: Preprocessing, task: Task, description: Description | None) -> None:
    """Store what goes into a network and what comes out. A run that an earlier release began has no description."""
    file.attrs.update(preprocessing=json.dumps(asdict(preprocessing)), task=to_json(task))
    if description:
        file.attrs["data_description"] = to_json(description)


def read_task(file: h5py.File) -> tuple[Preprocessing, Task, Description | None]:
    """Read what `write_task` stored. A file without a task has a classifier's among its preprocessing."""
    task = file.attrs.get("task", preprocessing := file.attrs["preprocessing"])
    kind = TASKS[json.loads(task).get("kind", "classification")]
    description = from_json(Description, file.attrs["data_description"]) if "data_description" in file.attrs else None
    return from_json(Preprocessing, preprocessing), from_json(kind, task), description
