"""What decoding gives: one signal, image or volume with its channels last, and how an array's axes are told apart."""

from typing import NamedTuple

import numpy as np

from menndl.errors import MenndlError
from menndl.graph.operations import Shape
from menndl.task.inputs import INPUT_NOUNS, readable_shape

_SIDES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class BadImageError(Exception):
    """An image cannot be used. The message completes a sentence that begins with its name."""


class Header(NamedTuple):
    size: Shape
    channels: int
    dtype: np.dtype


class Decoded(NamedTuple):
    """An image's pixels. Each remark completes a sentence that begins "In 3 image(s), "."""

    pixels: np.ndarray
    remarks: list[str]

    @property
    def header(self) -> Header:
        return Header(self.pixels.shape[:-1], self.pixels.shape[-1], self.pixels.dtype)


def channels_last(
    array: np.ndarray, name: str, shape: Shape | None = None, any_size: bool = False, dims: int | None = None
) -> np.ndarray:
    """View an array as (count, *sides, channels). A known `shape`, channels first, settles the layout."""
    if array.dtype.kind not in "buif":
        raise MenndlError(f"{name} holds {array.dtype} values, but pixels must be real numbers.")
    dims = len(shape) - 1 if shape else dims or {2: 1, 5: 3}.get(array.ndim, 2)
    noun, sides = INPUT_NOUNS[dims], _SIDES[dims]
    if array.ndim - dims not in (1, 2) or 0 in array.shape[1:]:
        raise MenndlError(
            f"{name} has shape {array.shape}. For {noun}s, give (count, {sides}), (count, {sides}, channels) "
            f"or (count, channels, {sides})."
        )
    layouts = [array[..., None]] if array.ndim == dims + 1 else [array, np.moveaxis(array, 1, -1)]
    if shape:
        exact = [images for images in layouts if images.shape[1:] == (*shape[1:], shape[0])]
        layouts = exact or [images for images in layouts if any_size and images.shape[-1] == shape[0]]
        if not layouts:
            raise MenndlError(
                f"{name} has shape {array.shape}, but the training {noun}s are {readable_shape(shape[1:])} "
                f"with {shape[0]} channel(s). Give a stack of {noun}s of that size."
            )
    return min(layouts, key=_implausibility)


def _implausibility(images: np.ndarray) -> tuple[bool, bool, int]:
    """Rank a layout: up to four channels are likeliest, then a square, then fewer channels."""
    _, *size, channels = images.shape
    return channels > 4, len(set(size[-2:])) > 1, channels
