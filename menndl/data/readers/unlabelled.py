"""Images to predict on: a file, a folder or an array."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from menndl.data.decoding.stacks import Files, Source, Stack
from menndl.data.readers.arrays import ARRAY_SUFFIXES, arrays_in, role_and_split
from menndl.data.readers.folders import files_below, is_image
from menndl.errors import MenndlError, listing
from menndl.task.inputs import Preprocessing

_BATCH_VALUES = 2**23


def open_input(given: Path | np.ndarray, preprocessing: Preprocessing) -> Source:
    if isinstance(given, np.ndarray):
        return _stack(given, "input", preprocessing)
    if not given.exists():
        raise MenndlError(f"{given} does not exist. Give an image file, a folder of them, or an array file.")
    if given.is_file() and given.suffix.lower() in ARRAY_SUFFIXES:
        arrays = arrays_in(given, None)
        images = {key[1]: name for name in arrays if (key := role_and_split(name)) and key[0] == "x"}
        names = [images["test"]] if "test" in images else list(images.values()) or list(arrays)
        if len(names) != 1:
            raise MenndlError(f"It is unclear which array of {given} is meant: {listing(names)}. Name it x_test.")
        return _stack(arrays[names[0]](), names[0], preprocessing)
    if not (files := list(filter(is_image, files_below(given) if given.is_dir() else [given]))):
        raise MenndlError(f"Found no images in {given}. Give an image file, a folder of them, or an array file.")
    return Files(files)


def _stack(array: np.ndarray, name: str, preprocessing: Preprocessing) -> Stack:
    channels, height, width = shape = preprocessing.image_shape
    is_one_image = array.ndim == 2 or (channels > 1 and array.shape in (shape, (height, width, channels)))
    return Stack.of(array[None] if is_one_image else array, name, shape, preprocessing.resized)


def in_batches(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    values = 0
    for chunk in chunks:
        waiting.append(chunk)
        values += chunk.size
        if values >= _BATCH_VALUES:
            yield np.concatenate(waiting)
            waiting, values = [], 0
    if values:
        yield np.concatenate(waiting)
