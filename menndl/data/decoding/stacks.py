"""Decode a reader's images into stacks of one format, on disk, and note every image that will not go in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from menndl.data.dataset import LeftOut
from menndl.data.decoding.files import BadImageError, Header, read_header, read_pixels
from menndl.data.decoding.formats import Format, choose_format
from menndl.data.decoding.spool import in_chunks, spool
from menndl.errors import MenndlError
from menndl.graph.operations import Shape


@dataclass
class Files:
    """Image files to decode. `bad` gives the cause for each position that cannot be used."""

    paths: Sequence[Path]
    bad: dict[int, str] = field(default_factory=dict)
    _headers: dict[int, Header] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, position: int) -> str:
        return str(self.paths[position])

    def headers(self) -> Counter[Header]:
        if self._headers is None:
            self._headers, shared = {}, dict[Header, Header]()
            for position, path in enumerate(self.paths):
                try:
                    self._headers[position] = shared.setdefault(header := read_header(path), header)
                except BadImageError as error:
                    self.bad[position] = str(error)
        return Counter(header for position, header in self._headers.items() if position not in self.bad)

    def chunks(self, target: Format) -> Iterator[np.ndarray]:
        for position, path in enumerate(self.paths):
            if position not in self.bad:
                try:
                    yield target.conform(read_pixels(path))[None]
                except BadImageError as error:
                    self.bad[position] = str(error)


@dataclass
class Stack:
    """An array of (count, height, width, channels), whose values are taken as they are."""

    images: np.ndarray
    label: str
    bad: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, array: np.ndarray, label: str, like: tuple[int, ...] | None = None, any_size: bool = False) -> "Stack":
        return cls(channels_last(array, label, like, any_size), label)

    def __len__(self) -> int:
        return len(self.images)

    def name(self, position: int) -> str:
        return f"{self.label}[{position}]"

    def headers(self) -> Counter[Header]:
        _, height, width, channels = self.images.shape
        return +Counter({Header(height, width, channels, self.images.dtype.newbyteorder("=")): len(self)})

    def own_format(self, target: Format) -> Format:
        """Give the target's size in the array's own type, so that resizing rounds as it did in training."""
        dtype = self.images.dtype.newbyteorder("=")
        return Format(target.height, target.width, target.channels, dtype, None)

    def chunks(self, target: Format) -> Iterator[np.ndarray]:
        start, own = 0, self.own_format(target)
        for chunk in in_chunks(self.images):
            good = np.abs(chunk).max(axis=(1, 2, 3)) <= np.finfo("f4").max if chunk.dtype.kind == "f" else None
            if good is not None:
                self.bad |= dict.fromkeys((start + np.flatnonzero(~good)).tolist(), "has NaN or infinite pixels")
            start += len(chunk)
            chunk = chunk if good is None or good.all() else chunk[good]
            if chunk.shape[1:3] == (own.height, own.width):
                yield chunk
            else:
                yield from (own.conform(image)[None] for image in chunk)


Source = Files | Stack


def stack(sources: Sequence[Source], target: Format, scratch: Path | None) -> np.ndarray:
    arrays = [each.own_format(target).dtype for each in sources if isinstance(each, Stack)]
    shape = (sum(map(len, sources)), target.height, target.width, target.channels)
    chunks = (chunk for source in sources for chunk in source.chunks(target))
    return spool(chunks, shape, np.result_type(*arrays) if arrays else target.dtype, scratch)


def stack_for_training(
    sources: Sequence[Source], size: tuple[int, int] | None, scratch: Path | None
) -> tuple[np.ndarray, Format, Counter[Header]] | None:
    """Stack the images as if the bad ones were not there, or return None if none is usable."""
    images, target = None, None
    while headers := sum((source.headers() for source in sources), Counter[Header]()):
        if (chosen := choose_format(headers, size)) == target and images is not None:
            return images, chosen, headers
        images, target = stack(sources, chosen, scratch), chosen
    return None


def left_out(source: Source) -> list[LeftOut]:
    return [LeftOut(source.name(position), why) for position, why in sorted(source.bad.items())]


def kept(source: Source) -> np.ndarray:
    return np.delete(np.arange(len(source)), np.array(list(source.bad), int))


def channels_last(array: np.ndarray, name: str, shape: Shape | None = None, any_size: bool = False) -> np.ndarray:
    """View an array as (count, height, width, channels). A known `shape`, channels first, settles the layout."""
    if array.dtype.kind not in "buif":
        raise MenndlError(f"{name} holds {array.dtype} values, but pixels must be real numbers.")
    if array.ndim not in (3, 4) or 0 in array.shape[1:]:
        raise MenndlError(
            f"{name} has shape {array.shape}. Give (count, height, width), (count, height, width, channels) "
            "or (count, channels, height, width)."
        )
    layouts = [array[..., None]] if array.ndim == 3 else [array, np.moveaxis(array, 1, -1)]
    if shape:
        exact = [images for images in layouts if images.shape[1:] == (*shape[1:], shape[0])]
        layouts = exact or [images for images in layouts if any_size and images.shape[3] == shape[0]]
        if not layouts:
            raise MenndlError(
                f"{name} has shape {array.shape}, but the training images are {shape[1]}×{shape[2]} "
                f"with {shape[0]} channel(s). Give a stack of images of that size."
            )
    return min(layouts, key=_implausibility)


def _implausibility(images: np.ndarray) -> tuple[bool, bool, int]:
    """Rank a layout: up to four channels are likeliest, then a square, then fewer channels."""
    _, height, width, channels = images.shape
    return channels > 4, height != width, channels
