"""Bring arrays of images and labels into one layout, or say why they cannot be."""

import re
import unicodedata

import numpy as np

from menndl.data.dataset import MOST_CLASSES, require_within
from menndl.errors import MenndlError


def as_labels(array: np.ndarray, name: str, images: int) -> np.ndarray:
    """One whole number or string for each image."""
    if array.ndim == 2 and 1 in array.shape and array.size == images:
        array = array.ravel()
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (images,):
        raise MenndlError(f"{name} has shape {array.shape}, but there are {images} images. Give one label for each.")
    if array.dtype.kind in "SU":
        return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "buif" or not (np.isfinite(array).all() and (array == np.round(array)).all()):
        raise MenndlError(f"{name} must hold class labels: whole numbers or text, with none missing.")
    return array.astype(np.int64)


def spelling(name: int | str) -> int | str:
    """macOS and Windows store one accented letter in two ways."""
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def class_names(labels: np.ndarray) -> list[int | str]:
    """Numbers within names count as numbers: `2` comes before `10`."""
    names = list({spelling(name): name for name in np.unique(labels).tolist()}.values())
    if len(names) < 2:
        raise MenndlError(f"The training data has {len(names)} class(es). A classifier needs at least two.")
    require_within(len(names), MOST_CLASSES, "classes", "Check that the labels are classes, and not ids.")
    return sorted(names, key=lambda name: _natural_order(str(name))) if labels.dtype.kind == "U" else names


def _natural_order(name: str) -> tuple[float, list[str | int]]:
    number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else np.inf
    return number, [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]{1,99})", name))]
