"""Choose one size, channel count and type for a set of images, and bring an image to it."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from menndl.data.dataset import MOST_CHANNELS, MOST_VALUES_FOR_A_NETWORK, require_within
from menndl.data.decoding.samples import BadImageError, Header
from menndl.errors import MenndlError
from menndl.graph.operations import Shape
from menndl.task.inputs import INPUT_NOUNS, Preprocessing, readable_shape

_WHITES = {np.dtype("u1"): 255.0, np.dtype("u2"): 65535.0}
# By the number of spatial axes.
_LONGEST_KEPT_SIDES, _LONGEST_CHOSEN_SIDES = {1: 65_536, 2: 512, 3: 128}, {1: 8192, 2: 128, 3: 64}
# Filtering can push an image that was meant to lie in 0..1 a little outside.
_LARGEST_UNIT_VALUE = 1.5
_LARGEST_OFFSET = 10_000
_PLAIN_STRETCH, _SHARE_STRETCHED = 1.25, 0.25


@dataclass(frozen=True)
class Format:
    """A size and type of image. 8- and 16-bit images are scaled so that full brightness becomes `white`."""

    size: Shape
    channels: int
    dtype: np.dtype
    white: float | None
    as_version_1: bool = False
    takes_any_floats: bool = False
    padded: bool = False

    @classmethod
    def of_model(cls, preprocessing: Preprocessing) -> "Format":
        channels, size = preprocessing.image_shape[0], preprocessing.image_shape[1:]
        dtype, white = np.dtype(preprocessing.pixel_type or "f4"), preprocessing.white
        unit_floats = white is None and dtype.kind == "f" and _has_unit_range(preprocessing)
        as_version_1 = preprocessing.value_range is None
        white = 1.0 if unit_floats else white
        return cls(size, channels, dtype, white, as_version_1, unit_floats, preprocessing.padded)

    def changes(self, header: Header) -> Iterator[str]:
        """Say what `conform` does to an image, beside resizing it."""
        if header.channels > self.channels:
            yield "colour is turned to grey"
        if self.white and header.dtype != self.dtype and self.white != (own := _WHITES.get(header.dtype, 1.0)):
            yield f"{header.dtype.name} values are scaled from 0..{own:g} to 0..{self.white:g}"

    def conform(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim != len(self.size) + 1:
            own, others = INPUT_NOUNS[pixels.ndim - 1], INPUT_NOUNS[len(self.size)]
            raise BadImageError(f"is one {own} among {others}s (see --dims)")
        if pixels.dtype.kind == "f" and not np.abs(pixels).max() <= np.finfo(np.float32).max:
            raise BadImageError("has NaN or infinite pixels")
        if pixels.shape[-1] != self.channels and not (pixels.ndim == 3 and {pixels.shape[-1], self.channels} == {1, 3}):
            raise BadImageError(f"has {pixels.shape[-1]} channel(s), and the training images have {self.channels}")
        scale = self._scale(pixels)
        if pixels.shape[-1] > self.channels:
            # As Pillow turns colour to grey.
            pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
        if pixels.shape[:-1] != self.size:
            pixels = (letterbox if self.padded else resize)(pixels, *self.size)
        if scale != 1:
            pixels = pixels * scale
        if self.dtype.kind != "f" and pixels.dtype.kind == "f":
            pixels = pixels.round()
        pixels = pixels.astype(self.dtype, copy=False)
        return pixels if pixels.shape[-1] == self.channels else pixels.repeat(self.channels, axis=-1)

    def _scale(self, pixels: np.ndarray) -> float:
        if self.white and pixels.dtype in _WHITES:
            return self.white / _WHITES[pixels.dtype]
        if self.white and pixels.dtype.kind == "f" and np.abs(pixels).max() <= _LARGEST_UNIT_VALUE:
            return self.white
        if self.white == 1 and pixels.dtype.kind == "f" and self.takes_any_floats:
            return 1
        if self.white or (self.dtype.kind != "f" and not np.can_cast(pixels.dtype, self.dtype)):
            raise BadImageError(
                f"holds {pixels.dtype} values up to {pixels.max():g}, whose scale is unclear beside images of "
                "another type (floats from 0 to 1 would be clear)"
            )
        return 1


def _has_unit_range(preprocessing: Preprocessing) -> bool:
    low, high = preprocessing.value_range or (0, 0)
    return 0 <= low < 0.5 < high <= 1


def scale_to_training(images: np.ndarray, preprocessing: Preprocessing) -> float:
    """Give the factor for an array that is plainly in 0..1 where the training images were in 0..255, or the reverse."""
    white, (_, brightest) = preprocessing.white, preprocessing.value_range or (0, 0)
    if not images.size:
        return 1
    if images.dtype == np.uint8 and _has_unit_range(preprocessing) and images.max() > 127:
        return 1 / 255
    if images.dtype.kind == "f" and white and brightest > white / 2 and 0 <= images.min() < images.max() <= 1:
        return white
    return 1


def resize(pixels: np.ndarray, *size: int) -> np.ndarray:
    """Stretch an image without cropping, averaging where it shrinks, into float32 unless that is too coarse."""
    if (
        pixels.dtype.itemsize > 2
        and abs(low := float(pixels.min())) > _LARGEST_OFFSET * (float(pixels.max()) - low) > 0
    ):
        return resize(pixels - low, *size).astype(np.float64) + low
    if len(size) == 1:
        return resize(pixels[None], 1, *size)[0]
    if len(size) == 3:
        slices = np.stack([resize(each, *size[1:]) for each in pixels])
        return resize(slices.reshape(len(slices), -1, 1), size[0], slices[0].size).reshape(*size, -1)
    height, width = size
    planes = (Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in np.moveaxis(pixels, 2, 0))
    return np.stack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes], axis=2)


def letterbox(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scale an image to fit without changing its shape, and fill the rest with the median of its border."""
    scale = min(height / pixels.shape[0], width / pixels.shape[1])
    rows, columns = (max(1, round(scale * side)) for side in pixels.shape[:2])
    inner, top, left = resize(pixels, rows, columns), (height - rows) // 2, (width - columns) // 2
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    whole = np.full((height, width, pixels.shape[2]), np.median(border, axis=0), inner.dtype)
    whole[top : top + rows, left : left + columns] = inner
    return whole


def shapes_vary(headers: Counter[Header]) -> bool:
    """Tell whether stretching all the images to their usual shape would plainly distort many."""
    shapes = [each.size[0] / each.size[1] for each in headers.elements() if len(each.size) == 2]
    if 2 * len(shapes) <= headers.total():
        return False
    usual = statistics.median_low(shapes)
    return sum(not 1 / _PLAIN_STRETCH < each / usual < _PLAIN_STRETCH for each in shapes) >= _SHARE_STRETCHED * len(
        shapes
    )


def choose_format(headers: Counter[Header], size: Shape | None, dims: int | None = None) -> Format:
    """Choose one format from the training images' headers. A `size` of one number is that of every side."""
    found = Counter(len(header.size) for header in headers.elements())
    if (dims := dims or found.most_common(1)[0][0]) not in found:
        raise MenndlError(f"--dims is {dims}, but the files hold {INPUT_NOUNS[min(found)]}s. Leave it out.")
    headers, channels = Counter({each: n for each, n in headers.items() if len(each.size) == dims}), Counter[int]()
    for header, count in headers.items():
        channels[3 if header.channels == 1 and dims == 2 else header.channels] += count
    [(usual, _)] = channels.most_common(1)
    if usual == 3 and not any(header.channels == 3 for header in headers):
        usual = 1
    size = size * dims if size and len(size) == 1 else size or _usual_size(headers, dims)
    if len(size) != dims:
        raise MenndlError(
            f"--size is {readable_shape(size)}, but {INPUT_NOUNS[dims]}s have {dims} side(s). See --dims."
        )
    require_within(usual, MOST_CHANNELS, "channels", "Check the order of the axes, or keep fewer.")
    require_within(math.prod(size) * usual, MOST_VALUES_FOR_A_NETWORK, "values in an image", "Give a smaller --size.")
    types = {header.dtype for header in headers}
    if types <= _WHITES.keys():
        widest = np.result_type(*types)
        return Format(size, usual, widest, _WHITES[widest])
    if types & _WHITES.keys():
        return Format(size, usual, np.dtype("f4"), 1.0)
    return Format(size, usual, np.result_type(*types), None)


def _usual_size(headers: Counter[Header], dims: int) -> Shape:
    size = tuple(statistics.median_low(header.size[axis] for header in headers.elements()) for axis in range(dims))
    if len({header.size for header in headers}) == 1 and max(size) <= _LONGEST_KEPT_SIDES[dims]:
        return size
    scale = min(1, _LONGEST_CHOSEN_SIDES[dims] / max(size))
    if dims == 3:
        # A scan often has far fewer slices than rows, and those are kept as far as they fit.
        return min(size[0], _LONGEST_CHOSEN_SIDES[3]), *(max(1, round(scale * side)) for side in size[1:])
    return tuple(max(1, round(scale * side)) for side in size)
