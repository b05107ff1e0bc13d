"""Decode a reader's images into stacks of one format, on disk, and note every image that will not go in."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from menndl.data.dataset import LeftOut
from menndl.data.decoding.files import decode, read_header
from menndl.data.decoding.formats import Format, choose_format, shapes_vary
from menndl.data.decoding.samples import BadImageError, Header, channels_last
from menndl.data.decoding.spool import in_chunks, spool
from menndl.graph.operations import Shape

_HEADERS_SAMPLED = 200
_READ_AHEAD, _BYTES_READ_AHEAD = 64, 2**20


@dataclass
class Files:
    """Image files to decode. `bad` gives the cause for each position that cannot be used.

    `remarks` give the positions that each change in decoding applied to.
    """

    paths: Sequence[Path]
    bad: dict[int, str] = field(default_factory=dict)
    remarks: dict[str, list[int]] = field(default_factory=dict)
    dims: int | None = None
    _headers: dict[int, Header] = field(default_factory=dict)
    _distinct: dict[Header, Header] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, position: int) -> str:
        return str(self.paths[position])

    def headers(self, as_version_1: bool = False, sampled: bool = False) -> Counter[Header]:
        """Count the usable files' headers, or those of a sample and of the files that have been decoded."""
        for position in range(0, len(self), 1 + sampled * len(self) // _HEADERS_SAMPLED):
            if position not in self._headers and position not in self.bad:
                try:
                    self._remember(position, read_header(self.paths[position], as_version_1, self.dims))
                except BadImageError as error:
                    self.bad[position] = str(error)
        return Counter(header for position, header in self._headers.items() if position not in self.bad)

    def chunks(self, target: Format) -> Iterator[np.ndarray]:
        self.remarks.clear()
        for position, path in enumerate(self.paths):
            if position % _READ_AHEAD == 0:
                _read_ahead(self.paths[position + _READ_AHEAD : position + 2 * _READ_AHEAD])
            if position in self.bad:
                continue
            try:
                decoded = decode(path, target.channels, target.as_version_1, self.dims)
                header, pixels = decoded.header, target.conform(decoded.pixels)
            except BadImageError as error:
                self.bad[position] = str(error)
                continue
            self._remember(position, header)
            for remark in (*decoded.remarks, *target.changes(header)):
                self.remarks.setdefault(remark, []).append(position)
            yield pixels[None]

    def _remember(self, position: int, header: Header) -> None:
        self._headers.setdefault(position, self._distinct.setdefault(header, header))


@dataclass
class Stack:
    """An array of (count, *sides, channels), whose values are taken as they are."""

    images: np.ndarray
    label: str
    bad: dict[int, str] = field(default_factory=dict)
    remarks: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, array: np.ndarray, label: str, like: Shape | None = None, any_size: bool = False, dims: int | None = None
    ) -> "Stack":
        return cls(channels_last(array, label, like, any_size, dims), label)

    def __len__(self) -> int:
        return len(self.images)

    def name(self, position: int) -> str:
        return f"{self.label}[{position}]"

    def headers(self, as_version_1: bool = False, sampled: bool = False) -> Counter[Header]:
        return +Counter(
            {Header(self.images.shape[1:-1], self.images.shape[-1], self.images.dtype.newbyteorder("=")): len(self)}
        )

    def own_format(self, target: Format) -> Format:
        """Give the target's size in the array's own type, so that resizing rounds as it did in training."""
        dtype = self.images.dtype.newbyteorder("=")
        return Format(target.size, target.channels, dtype, None)

    def chunks(self, target: Format) -> Iterator[np.ndarray]:
        start, own = 0, self.own_format(target)
        for chunk in in_chunks(self.images):
            good = (
                np.abs(chunk).max(axis=tuple(range(1, chunk.ndim))) <= np.finfo("f4").max
                if chunk.dtype.kind == "f"
                else None
            )
            if good is not None:
                self.bad |= dict.fromkeys((start + np.flatnonzero(~good)).tolist(), "has NaN or infinite pixels")
            start += len(chunk)
            chunk = chunk if good is None or good.all() else chunk[good]
            if chunk.shape[1:-1] == own.size:
                yield chunk
            else:
                yield from (own.conform(image)[None] for image in chunk)


Source = Files | Stack


def stack(sources: Sequence[Source], target: Format, scratch: Path | None) -> np.ndarray:
    arrays = [each.own_format(target).dtype for each in sources if isinstance(each, Stack)]
    shape = (sum(map(len, sources)), *target.size, target.channels)
    chunks = (chunk for source in sources for chunk in source.chunks(target))
    return spool(chunks, shape, np.result_type(*arrays) if arrays else target.dtype, scratch)


def stack_for_training(
    sources: Sequence[Source],
    size: Shape | None,
    scratch: Path | None,
    as_version_1: bool,
    padded: bool,
    dims: int | None,
) -> tuple[np.ndarray, Format, Counter[Header]] | None:
    """Stack the images as if the bad ones were not there, or return None if none is usable.

    Images are stretched to a given `size`, unless they are to be `padded`. Without one, that is decided here.
    """

    def all_headers(sampled: bool) -> Counter[Header]:
        return sum((source.headers(as_version_1, sampled) for source in sources), Counter[Header]())

    def format_for(headers: Counter[Header]) -> Format:
        pads = padded or (size is None and shapes_vary(headers))
        return replace(choose_format(headers, size, dims), as_version_1=as_version_1, padded=pads)

    images, target = None, None
    # If a sample is all alike, the rest most likely is too, which spares a pass over every header.
    if len(sample := all_headers(sampled=True)) == 1:
        before = [dict(source.bad) for source in sources]
        images = stack(sources, target := format_for(sample), scratch)
        refused = [source.bad for source in sources]
        if refused != before:
            # An image may have been refused only because the format was chosen without it.
            _set_bad(sources, before)
            if format_for(all_headers(sampled=False)) == target:
                _set_bad(sources, refused)
            else:
                images = None
    while headers := all_headers(sampled=False):
        if (chosen := format_for(headers)) == target and images is not None:
            return images, chosen, headers
        images, target = stack(sources, chosen, scratch), chosen
    return None


def _read_ahead(paths: Sequence[Path]) -> None:
    """Ask Linux to fetch files while others are decoded. Small files are otherwise bound by the disk's latency."""
    if sys.platform == "linux":
        for path in paths:
            with suppress(OSError, ValueError), path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, _BYTES_READ_AHEAD, os.POSIX_FADV_WILLNEED)


def _set_bad(sources: Sequence[Source], causes: Sequence[dict[int, str]]) -> None:
    for source, bad in zip(sources, causes, strict=True):
        source.bad = bad


def left_out(source: Source) -> list[LeftOut]:
    return [LeftOut(source.name(position), why) for position, why in sorted(source.bad.items())]


def kept(source: Source) -> np.ndarray:
    return np.delete(np.arange(len(source)), np.array(list(source.bad), int))
