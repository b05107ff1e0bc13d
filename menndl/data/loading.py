"""Find the reader for a path."""

from collections.abc import Callable
from pathlib import Path

from menndl.data.cifar import read_cifar
from menndl.data.dataset import Dataset, Found
from menndl.data.digits import read_digits
from menndl.data.folders import read_folders
from menndl.data.idx import read_idx
from menndl.data.npz import read_npz
from menndl.data.preparation import prepare
from menndl.errors import MenndlError

# A reader returns None for a path that is not of its kind. The user's own folder named `digits` comes first.
READERS: tuple[Callable[[Path], Found | None], ...] = (read_npz, read_idx, read_cifar, read_folders, read_digits)


def load_dataset(path: Path) -> Dataset:
    for reader in READERS:
        if found := reader(path):
            return prepare(found)
    cause = f"Found no labelled images in {path}" if path.exists() else f"{path} does not exist"
    raise MenndlError(
        f"{cause}. Give a .npz file, a folder with one subfolder of images for each class, "
        "a folder of IDX files or of CIFAR-10's binary batches, or `digits`."
    )
