"""`data.h5`, and the decoded images that workers map into memory."""

from collections.abc import Sequence
from dataclasses import replace

import h5py
import numpy as np

from menndl.data.dataset import Dataset, Description
from menndl.data.readers.raw import DataOptions
from menndl.errors import MenndlError, printable
from menndl.store.files import read_task, reading_hdf5, replacing, write_task, writing_hdf5
from menndl.store.run import Run


def options_for(run: Run, options: DataOptions) -> DataOptions:
    """Set the options so that data is read as the run first read it, whatever this release would choose."""
    options = replace(options, scratch=run.folder)
    if not run.data.exists():
        return options
    with reading_hdf5(run.data, "data file") as file:
        _, height, width = read_task(file)[0].image_shape
        given_validation = bool(file.attrs.get("given_validation", False))
    return replace(options, size=options.size or (height, width), given_validation=given_validation)


def store_dataset(run: Run, dataset: Dataset) -> None:
    """Write whatever the run lacks, after checking that it is this data's run."""
    description = dataset.description
    if run.data.exists():
        _require_same(read_description(run), description, run)
    else:
        _write_description(run, dataset)
    for split, images in (("train", dataset.train_images), ("test", dataset.test_images)):
        if images is not None and not run.cache(split).exists():
            with replacing(run.cache(split)) as path, path.open("wb") as file:
                # `np.save` does not say why a write failed.
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(images))
                file.write(images.data)


def _require_same(stored: Description, given: Description, run: Run) -> None:
    if stored.fingerprint != given.fingerprint:
        raise MenndlError(
            f"{run.folder} is a run on different data. Give the same data and flags for it, or use another --out."
        )
    if stored.order != given.order:
        raise MenndlError(f"{run.folder} is a run on these images in another order. Keep it, or use another --out.")


def _write_description(run: Run, dataset: Dataset) -> None:
    description = dataset.description
    with writing_hdf5(run.data) as file:
        write_task(file, description.preprocessing, description.task)
        file.attrs.update(fingerprint=description.fingerprint, order=description.order, given_validation=True)
        names = [str(name) for name in description.task.class_names]
        file.create_dataset("class_names", data=names, dtype=h5py.string_dtype())
        file["validation_indices"] = description.validation_indices
        file["labels/train"] = description.train_targets
        if description.test_targets is not None:
            file["labels/test"] = description.test_targets
        if description.groups is not None:
            file["groups"] = description.groups
        for split, files in dataset.names.items():
            if files:
                file.create_dataset(f"files/{split}", data=list(map(printable, files)), dtype=h5py.string_dtype())


def read_description(run: Run) -> Description:
    with reading_hdf5(run.data, "data file") as file:
        return Description(
            *read_task(file),
            file["labels/train"][:],
            file["labels/test"][:] if "labels/test" in file else None,
            file["validation_indices"][:],
            file.attrs["fingerprint"],
            file.attrs["order"],
            file["groups"][:] if "groups" in file else None,
        )


def read_names(run: Run, split: str, positions: Sequence[int]) -> list[str]:
    with reading_hdf5(run.data, "data file") as file:
        files = file.get(f"files/{split}")
        return [f"{split} image {each}" if files is None else files.asstr()[each] for each in positions]


def map_images(run: Run, split: str) -> np.ndarray:
    if not run.cache(split).exists():
        raise MenndlError(f"{run.cache(split)} is gone. Repeat the run's `search` or `fit` command to restore it.")
    return np.load(run.cache(split), mmap_mode="r", allow_pickle=False)
