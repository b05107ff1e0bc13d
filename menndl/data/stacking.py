"""Decode a reader's images into stacks of one format, on disk, and note every image that will not go in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from menndl.data.arrays import channels_last
from menndl.data.conforming import Format, choose_format
from menndl.data.dataset import LeftOut
from menndl.data.decoding import BadImageError, Header, read_header, read_pixels
from menndl.data.spool import in_chunks, spool


@dataclass
class Files:
    """`bad` gives the cause for each position that has been found wanting."""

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
        """A resized array of whole numbers is rounded as the training images were, if it has their type."""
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
    """None if no image is sound. The result is what it would be if the bad ones were not there."""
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
