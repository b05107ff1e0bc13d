"""Copy a run's images to a node's own disk, once for all its workers, so that they spare a shared file system."""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from menndl.errors import DiskFullError, warn
from menndl.store.files import replacing
from menndl.store.image_cache import map_images
from menndl.store.run import Run

VARIABLE = "MENNDL_SCRATCH"
_SHARED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "cifs", "smb", "dvs", "wekafs", "fuse.")
# Not tmpfs or overlay, which on a node without a disk take the job's memory.
_DISKS = ("ext", "xfs", "btrfs", "zfs", "f2fs")
_CHUNK_BYTES, _MOST_OF_FREE_SPACE = 2**26, 0.8


def file_system_of(path: Path) -> str:
    path = path.resolve()
    mounts = [each for each in reversed(psutil.disk_partitions(all=True)) if path.is_relative_to(each.mountpoint)]
    return max(mounts, key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def refuses_locks(folder: Path) -> bool:
    """Tell whether `flock` fails in a folder, which need not exist yet. Each file system has its own errno for that."""
    nearest = next(filter(os.path.isdir, (folder, *folder.parents)))
    with suppress(OSError), tempfile.TemporaryFile(dir=nearest) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def private_folder(parent: Path) -> Path | None:
    """Make this user's folder in one that others may write to. Return None if it cannot be had for them alone."""
    with suppress(OSError):
        (folder := parent / f"menndl-{os.getuid()}").mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    return None


def staging_folder(run_folder: Path) -> Path | None:
    """Choose where to stage: the folder that the user named, or a local disk if the run is on a shared file system."""
    if VARIABLE in os.environ:
        folder = private_folder(Path(named).expanduser()) if (named := os.environ[VARIABLE]) else None
        if named and not folder:
            warn(f"{VARIABLE} is {named}, which is not a folder that you may write to. Images are read from the run.")
        return folder
    if not file_system_of(run_folder).startswith(_SHARED):
        return None
    disks = (place for place in _usual_places() if file_system_of(place).startswith(_DISKS))
    return next(filter(None, map(private_folder, disks)), None)


def _usual_places() -> list[Path]:
    given = [os.environ[name] for name in ("SLURM_TMPDIR", "PBS_JOBFS") if os.environ.get(name)]
    # Those of Frontier and Polaris.
    return list(map(Path, [*given, f"/mnt/bb/{os.environ.get('USER', '')}", "/local/scratch", tempfile.gettempdir()]))


def map_staged_images(run: Run, split: str, beat: Callable[[], None]) -> np.ndarray:
    """Map a split's images from this node's copy, or from the run if there can be none. `beat` reports progress."""
    images, source = map_images(run, split), run.cache(split)
    if not (folder := staging_folder(run.folder)):
        return images
    if refuses_locks(folder):
        warn(f"{folder} has no file locks, which workers need to share a copy there. {source} is read where it is.")
        return images
    version = f"{source.resolve()} {source.stat().st_size} {source.stat().st_mtime_ns}"
    copy = folder / f"{hashlib.sha256(os.fsencode(version)).hexdigest()[:32]}.npy"
    with suppress(OSError, DiskFullError):
        while True:
            with suppress(BlockingIOError), _locked(folder):
                if not copy.exists():
                    if source.stat().st_size > _MOST_OF_FREE_SPACE * shutil.disk_usage(folder).free:
                        break
                    _copy(source, copy, beat)
                return np.load(copy, mmap_mode="r", allow_pickle=False)
            beat()
            time.sleep(0.1)
    warn(f"{source} could not be copied to {folder}, which may be too small. It is read where it is.")
    return images


def remove_staged_images() -> None:
    """Delete the copies, with those of killed jobs. Workers that have mapped one keep it until they end."""
    for place in [Path(named).expanduser()] if (named := os.environ.get(VARIABLE)) else _usual_places():
        with suppress(OSError):
            if (place / f"menndl-{os.getuid()}").exists() and (folder := private_folder(place)):
                with _locked(folder):
                    for path in folder.glob("*.npy*"):
                        path.unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _copy(source: Path, copy: Path, beat: Callable[[], None]) -> None:
    with replacing(copy) as temporary, source.open("rb") as reading, temporary.open("wb") as writing:
        while chunk := reading.read(_CHUNK_BYTES):
            writing.write(chunk)
            beat()
