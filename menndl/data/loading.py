"""Find the reader for a path."""

from collections.abc import Callable
from pathlib import Path

from menndl.data.dataset import Dataset
from menndl.data.preparation import prepare
from menndl.data.readers.arrays import read_named_arrays, read_npy_folder
from menndl.data.readers.folders import read_folders
from menndl.data.readers.raw import DataOptions, RawDataset
from menndl.data.readers.standard import read_cifar, read_digits, read_idx
from menndl.data.readers.tables import read_table, tables_in
from menndl.errors import MenndlError, listing


def _read_folder(folder: Path, options: DataOptions) -> RawDataset | None:
    """Read class folders, or else, if there are not two of them, a table or arrays in the folder."""
    found = read_folders(folder, options)
    if not folder.is_dir() or (found and len(set(found.parts["train"].labels)) > 1 and not _asks_for_table(options)):
        return found
    if len(tables := tables_in(folder)) > 1:
        raise MenndlError(
            f"{folder} holds several tables: {listing([each.name for each in tables])}. Give one as DATA."
        )
    return read_table(tables[0], options) if tables else read_npy_folder(folder, options) or found


def _asks_for_table(options: DataOptions) -> bool:
    return bool(options.label_column or options.group_column not in (None, "none"))


# A reader returns None for a path that is not of its kind. The user's own folder named `digits` comes first.
READERS: tuple[Callable[[Path, DataOptions], RawDataset | None], ...] = (
    read_named_arrays,
    read_table,
    read_idx,
    read_cifar,
    _read_folder,
    read_digits,
)


def load_dataset(path: Path, options: DataOptions | None = None) -> Dataset:
    options = options or DataOptions()
    for reader in READERS:
        if found := reader(path, options):
            if options.group_column not in (None, "none") and found.parts["train"].groups is None:
                raise MenndlError(
                    f"--group-column needs a table, and {path} is not one. List the images in a CSV file."
                )
            return prepare(found, options)
    cause = f"Found no labelled images in {path}" if path.exists() else f"{path} does not exist"
    raise MenndlError(
        f"{cause}. Give a folder with one subfolder of images for each class, a CSV or Excel table of files and "
        "labels, a .npz, .npy or HDF5 file, a folder of IDX files or of CIFAR-10's binary batches, or `digits`."
    )
