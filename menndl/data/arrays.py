"""Bring arrays of images and labels into one layout, or say why they cannot be."""

import numpy as np

from menndl.errors import MenndlError
from menndl.graph.operations import Shape


def as_images(array: np.ndarray, name: str, shape: Shape | None = None) -> np.ndarray:
    """(count, height, width, channels). If `shape` is known, as (channels, height, width), it settles the layout."""
    if array.dtype.kind not in "buif":
        raise MenndlError(f"{name} holds {array.dtype} values, but pixels must be real numbers.")
    if array.ndim not in (3, 4) or 0 in array.shape[1:]:
        raise MenndlError(
            f"{name} has shape {array.shape}. Give (count, height, width), (count, height, width, channels) "
            "or (count, channels, height, width)."
        )
    layouts = [array[..., None]] if array.ndim == 3 else [array, np.moveaxis(array, 1, -1)]
    if shape:
        layouts = [images for images in layouts if images.shape[1:] == (*shape[1:], shape[0])]
        if not layouts:
            raise MenndlError(
                f"{name} has shape {array.shape}, but the training images are {shape[1]}×{shape[2]} "
                f"with {shape[0]} channel(s). Give a stack of images of that size."
            )
    images = min(layouts, key=_implausibility)
    if images.dtype.kind == "f":
        _require_finite(images, name)
    return np.ascontiguousarray(images, dtype=images.dtype.newbyteorder("="))


def _implausibility(images: np.ndarray) -> tuple[bool, bool, int]:
    """Up to four channels are likelier than more; then a square is likelier; then fewer channels are."""
    _, height, width, channels = images.shape
    return channels > 4, height != width, channels


def _require_finite(images: np.ndarray, name: str) -> None:
    extremes = np.maximum(images.max(axis=(1, 2, 3)), -images.min(axis=(1, 2, 3)))
    bad = np.flatnonzero(~(extremes <= np.finfo(np.float32).max))
    if len(bad):
        raise MenndlError(
            f"{name} has NaN or infinite pixels in {len(bad)} image(s), first at index {bad[0]}. Fill or remove them."
        )


def as_labels(array: np.ndarray, name: str, images: int) -> np.ndarray:
    """One whole number or string for each image."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (images,):
        raise MenndlError(f"{name} has shape {array.shape}, but there are {images} images. Give one label for each.")
    if array.dtype.kind in "SU":
        return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "buif" or not (np.isfinite(array).all() and (array == np.round(array)).all()):
        raise MenndlError(f"{name} must hold class labels: whole numbers or text, with none missing.")
    return array.astype(np.int64)
