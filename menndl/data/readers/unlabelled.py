"""Images to predict on: a file, a folder, a table or list of files, or an array."""

import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from menndl.data.decoding.files import unread_kind
from menndl.data.decoding.scientific import is_scientific
from menndl.data.decoding.stacks import Files, Source, Stack
from menndl.data.readers.archives import is_archive
from menndl.data.readers.arrays import ARRAY_SUFFIXES, arrays_in, role_and_split
from menndl.data.readers.finder import FileFinder
from menndl.data.readers.layout import kinds_of
from menndl.data.readers.raw import DataOptions, FileFilter
from menndl.data.readers.survey import find_masks, is_image, survey_of
from menndl.data.readers.tables import Table, ambiguity, is_table
from menndl.data.readers.value_tables import ValueTable
from menndl.errors import MenndlError, listing, warn
from menndl.task.inputs import Preprocessing

_BATCH_VALUES = 2**23
_INPUT_FORMS = "Give an image file, a folder of them, a table or list of files, or an array file."


def open_input(given: Path | np.ndarray, preprocessing: Preprocessing, files: FileFilter | None = None) -> Source:
    files, dims = files or FileFilter(), preprocessing.dims
    if isinstance(given, np.ndarray):
        return _stack(given, "input", preprocessing)
    if not given.exists():
        raise MenndlError(f"{given} does not exist. {_INPUT_FORMS}")
    if given.is_file() and given.suffix.lower() in ARRAY_SUFFIXES:
        arrays = arrays_in(given, None)
        images = {key[1]: name for name in arrays if (key := role_and_split(name)) and key[0] == "x"}
        names = [images["test"]] if "test" in images else list(images.values()) or list(arrays)
        if len(names) != 1:
            raise MenndlError(f"It is unclear which array of {given} is meant: {listing(names)}. Name it x_test.")
        return _stack(arrays[names[0]](), names[0], preprocessing)
    if given.is_dir():
        return _folder(given, files, dims)
    if is_archive(given):
        raise MenndlError(f"{given} is an archive. Unpack it, and give the folder.")
    if not (is_table(given) or is_image(given) or is_scientific(given)):
        raise MenndlError(f"Found no images in {given}: it {unread_kind(given.suffix)}. {_INPUT_FORMS}")
    if dims < 3 and (
        table := ValueTable.read(given, DataOptions(files=files, dims=dims), math.prod(preprocessing.image_shape))
    ):
        return _stack(table.examples, given.name, preprocessing)
    return _listed(given, files, dims) if is_table(given) else Files([given], dims=dims)


def _folder(folder: Path, files: FileFilter, dims: int) -> Files:
    survey = survey_of(folder, files, keep_masks=True, dims=dims)
    unread = f" These kinds of file are not read: {kinds_of(survey.others)}." if survey.others else ""
    if not survey.images:
        raise MenndlError(f"Found no images in {folder}.{unread} {_INPUT_FORMS}")
    if unread:
        warn(unread.strip())
    if not files.include and (masks := list(find_masks(survey))):
        warn(f"{len(masks):,} files look like masks of other images: {listing(masks, 3)}. --exclude leaves them out.")
    return Files(survey.images, dims=dims)


def _listed(path: Path, files: FileFilter, dims: int) -> Files:
    """Take a file for each row, in order. A path that is not found from the table may be from the working folder."""
    table = Table.read(
        path, FileFinder(cache(partial(survey_of, path.parent, files, dims=dims))), "test", labelled=False
    )
    paths, bad = list[Path](), dict[int, str]()
    names = table.sheet.column(table.sheet.file_column)
    for (line, _), name, found in zip(table.sheet.rows, names, table.files, strict=True):
        file = found[0] if len(found) == 1 else Path(name or f"{path.name} (row {line})")
        if files.admits(file.parts):
            bad |= {len(paths): why} if (why := ambiguity(found) if name else "has no file name") else {}
            paths.append(file)
    return Files(paths, bad, dims=dims)


def _stack(array: np.ndarray, name: str, preprocessing: Preprocessing) -> Stack:
    channels, *size = shape = preprocessing.image_shape
    is_one_image = array.ndim == len(size) or (channels > 1 and array.shape in (shape, (*size, channels)))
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
