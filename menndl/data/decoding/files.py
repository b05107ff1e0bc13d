"""One image file as an upright array of (height, width, channels), in its own type, without transparency."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from tifffile import PHOTOMETRIC

from menndl.data.dataset import MOST_CHANNELS, MOST_VALUES_IN_A_FILE

_TIFF_SUFFIXES = {".tif", ".tiff"}
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".webp", *_TIFF_SUFFIXES}
# Pillow would try every format it knows, and some run other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_GREY_MODES = {"1": "u1", "L": "u1", "LA": "u1", "I;16": "u2", "I;16B": "u2", "I": "i4", "F": "f4"}
# For each EXIF orientation: whether to mirror left and right, and then how many quarter turns anticlockwise.
_ORIENTATIONS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


class BadImageError(Exception):
    """An image cannot be used. The message completes a sentence that begins with its name."""


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    dtype: np.dtype


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        return _header(image)


def read_pixels(path: Path) -> np.ndarray:
    with _opened(path) as image:
        header, orientation = _header(image), _orientation(image)
        if isinstance(image, tifffile.TiffFile):
            pixels = _tiff_pixels(image)
        elif _is_deep_colour_png(image):
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif image.format == "TIFF":
            # Pillow turns these itself.
            pixels, orientation = np.asarray(_without_palette(image)), 1
        else:
            pixels = np.asarray(_without_palette(image))
    mirror, turns = _ORIENTATIONS.get(orientation, (False, 0))
    pixels = np.atleast_3d(pixels)[:, :: -1 if mirror else 1, : header.channels]
    return np.rot90(pixels, turns).astype(header.dtype, copy=False)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile | tifffile.TiffFile]:
    try:
        if path.suffix.lower() in _TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                page = tiff.pages.first
                if page.photometric in _PLAIN and page.bitspersample != 1:
                    yield tiff
                    return
        # Given a path, Pillow maps a turned TIFF with its sides swapped, which scrambles it.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            yield Image.open(file, formats=_FORMATS)
    except FileNotFoundError:
        raise BadImageError("is missing") from None
    except UnidentifiedImageError:
        raise BadImageError("cannot be decoded (it is empty, or of no known kind)") from None
    except (BadImageError, MemoryError):
        raise
    except Exception as error:
        # The decoders raise errors of many kinds on a damaged file.
        raise BadImageError(f"cannot be decoded ({error})") from None


def _header(image: ImageFile | tifffile.TiffFile) -> Header:
    if isinstance(image, tifffile.TiffFile):
        page, series = image.pages.first, image.series[0]
        height, width, dtype = page.imagelength, page.imagewidth, np.dtype(series.dtype).newbyteorder("=")
        channels = series.size // (height * width)
        if channels in (2, 4) and page.extrasamples and page.extrasamples[-1] in _ALPHA:
            channels -= 1
    elif _is_deep_colour_png(image):
        (width, height), dtype = image.size, np.dtype("u2")
        channels = 1 if str(image.tile[0].args).startswith("LA") else 3
    else:
        (width, height), dtype = image.size, np.dtype(_GREY_MODES.get(image.mode, "u1"))
        channels = 1 if image.mode in _GREY_MODES else 3
    if dtype.kind not in "uif":
        raise BadImageError(f"holds {dtype} values, but pixels must be real numbers")
    if channels > MOST_CHANNELS or height * width * channels > MOST_VALUES_IN_A_FILE:
        raise BadImageError(
            f"is {height}×{width} with {channels} channel(s), and the limits are "
            f"{MOST_VALUES_IN_A_FILE:,} values and {MOST_CHANNELS} channels"
        )
    # Pillow gives a TIFF's size as turned.
    turned = _orientation(image) > 4 and getattr(image, "format", None) != "TIFF"
    return Header(width, height, channels, dtype) if turned else Header(height, width, channels, dtype)


def _orientation(image: ImageFile | tifffile.TiffFile) -> int:
    if isinstance(image, tifffile.TiffFile):
        found = image.pages.first.tags.valueof(ExifTags.Base.Orientation)
    else:
        # The base method reads only the header, where a PNG's own would decode the pixels.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(found) if found in _ORIENTATIONS else 1


def _is_deep_colour_png(image: ImageFile) -> bool:
    """Tell a 16-bit colour PNG, which Pillow would cut to eight bits."""
    return image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args)


def _without_palette(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "LA") else image.mode if image.mode in _GREY_MODES else "RGB"
    return image if mode == image.mode else image.convert(mode)


def _tiff_pixels(tiff: tifffile.TiffFile) -> np.ndarray:
    """Read a TIFF, with its samples and the planes of a stack all as channels."""
    series, page = tiff.series[0], tiff.pages.first
    pixels = np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
    if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
        pixels = 2**page.bitspersample - 1 - pixels
    return pixels.reshape(*pixels.shape[:2], -1)
