"""Choose one size, channel count and type for a set of images, and bring an image to it."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from menndl.data.dataset import MOST_CHANNELS, MOST_VALUES_FOR_A_NETWORK, require_within
from menndl.data.decoding.files import BadImageError, Header
from menndl.task.inputs import Preprocessing

_WHITES = {np.dtype("u1"): 255.0, np.dtype("u2"): 65535.0}
_LONGEST_KEPT_SIDE, _LONGEST_CHOSEN_SIDE = 512, 128
# Filtering can push an image that was meant to lie in 0..1 a little outside.
_LARGEST_UNIT_VALUE = 1.5
_LARGEST_OFFSET = 10_000
_PLAIN_STRETCH, _SHARE_STRETCHED = 1.25, 0.25


@dataclass(frozen=True)
class Format:
    """A size and type of image. 8- and 16-bit images are scaled so that full brightness becomes `white`."""

    height: int
    width: int
    channels: int
    dtype: np.dtype
    white: float | None
    as_version_1: bool = False
    takes_any_floats: bool = False
    padded: bool = False

    @classmethod
    def of_model(cls, preprocessing: Preprocessing) -> "Format":
        channels, height, width = preprocessing.image_shape
        dtype, white = np.dtype(preprocessing.pixel_type or "f4"), preprocessing.white
        unit_floats = white is None and dtype.kind == "f" and _has_unit_range(preprocessing)
        as_version_1 = preprocessing.value_range is None
        white = 1.0 if unit_floats else white
        return cls(height, width, channels, dtype, white, as_version_1, unit_floats, preprocessing.padded)

    def changes(self, header: Header) -> Iterator[str]:
        """Say what `conform` does to an image, beside resizing it."""
        if header.channels > self.channels:
            yield "colour is turned to grey"
        if self.white and header.dtype != self.dtype and self.white != (own := _WHITES.get(header.dtype, 1.0)):
            yield f"{header.dtype.name} values are scaled from 0..{own:g} to 0..{self.white:g}"

    def conform(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype.kind == "f" and not np.abs(pixels).max() <= np.finfo(np.float32).max:
            raise BadImageError("has NaN or infinite pixels")
        if pixels.shape[2] != self.channels and {pixels.shape[2], self.channels} != {1, 3}:
            raise BadImageError(f"has {pixels.shape[2]} channel(s), and the training images have {self.channels}")
        scale = self._scale(pixels)
        if pixels.shape[2] > self.channels:
            # As Pillow turns colour to grey.
            pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
        if pixels.shape[:2] != (self.height, self.width):
            pixels = (letterbox if self.padded else resize)(pixels, self.height, self.width)
        if scale != 1:
            pixels = pixels * scale
        if self.dtype.kind != "f" and pixels.dtype.kind == "f":
            pixels = pixels.round()
        pixels = pixels.astype(self.dtype, copy=False)
        return pixels if pixels.shape[2] == self.channels else pixels.repeat(self.channels, axis=2)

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


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Stretch an image without cropping, averaging where it shrinks, into float32 unless that is too coarse."""
    if (
        pixels.dtype.itemsize > 2
        and abs(low := float(pixels.min())) > _LARGEST_OFFSET * (float(pixels.max()) - low) > 0
    ):
        return resize(pixels - low, height, width).astype(np.float64) + low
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
    usual = statistics.median_low(header.height / header.width for header in headers.elements())
    unusual = (
        n for each, n in headers.items() if not 1 / _PLAIN_STRETCH < each.height / each.width / usual < _PLAIN_STRETCH
    )
    return sum(unusual) >= _SHARE_STRETCHED * headers.total()


def choose_format(headers: Counter[Header], size: tuple[int, int] | None) -> Format:
    """Choose one format from the training images' headers."""
    channels = Counter[int]()
    for header, count in headers.items():
        channels[3 if header.channels == 1 else header.channels] += count
    [(usual, _)] = channels.most_common(1)
    if usual == 3 and not any(header.channels == 3 for header in headers):
        usual = 1
    height, width = size or _usual_size(headers)
    require_within(usual, MOST_CHANNELS, "channels", "Check the order of the axes, or keep fewer.")
    require_within(height * width * usual, MOST_VALUES_FOR_A_NETWORK, "values in an image", "Give a smaller --size.")
    types = {header.dtype for header in headers}
    if types <= _WHITES.keys():
        widest = np.result_type(*types)
        return Format(height, width, usual, widest, _WHITES[widest])
    if types & _WHITES.keys():
        return Format(height, width, usual, np.dtype("f4"), 1.0)
    return Format(height, width, usual, np.result_type(*types), None)


def _usual_size(headers: Counter[Header]) -> tuple[int, int]:
    height = statistics.median_low(header.height for header in headers.elements())
    width = statistics.median_low(header.width for header in headers.elements())
    uniform = len({header[:2] for header in headers}) == 1
    if uniform and max(height, width) <= _LONGEST_KEPT_SIDE:
        return height, width
    scale = min(1, _LONGEST_CHOSEN_SIDE / max(height, width))
    return max(1, round(scale * height)), max(1, round(scale * width))
