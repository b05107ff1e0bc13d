"""Unpack zip and tar archives to a temporary folder."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from menndl.errors import DiskFullError, MenndlError, needing_room
from menndl.support.units import readable_size

_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
UNPACKED_PREFIX = ".unpacked-"


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS) and path.is_file()


@contextmanager
def unpacked(files: Sequence[Path], scratch: Path | None) -> Iterator[Path]:
    """Yield a folder in which each archive is a subfolder of its own name, and each other file is a link."""
    with tempfile.TemporaryDirectory(prefix=UNPACKED_PREFIX, dir=scratch) as folder:
        for file in files:
            if is_archive(file):
                _unpack(file, Path(folder, file.name))
            else:
                Path(folder, file.name).symlink_to(file.resolve())
        yield Path(folder)


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    try:
        with needing_room(folder):
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    _require_room(archive, (each.file_size for each in zipped.infolist()), folder)
                    zipped.extractall(folder)
            else:
                with tarfile.open(archive) as tar:
                    # A tar file has no index, so its headers are read until they end or exceed the room.
                    _require_room(archive, (member.size for member in tar), folder)
                    tar.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
        raise MenndlError(f"Cannot unpack {archive}: {error}. Fetch it again, or unpack it yourself.") from None


def _require_room(archive: Path, sizes: Iterable[int], folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if any(needed > free for needed in accumulate(sizes)):
        raise DiskFullError(f"{archive} holds more than the {readable_size(free)} that are free. Unpack it elsewhere.")
