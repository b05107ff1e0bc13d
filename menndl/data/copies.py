"""Find images that are copies or near copies of one another, such as one specimen at several exposures.

An image's detail is a grey thumbnail without its smooth part. The signs of random projections of that make a code.
Sorting by several parts of the code brings likely pairs side by side, so the work grows as n log n. A pair counts if
its details correlate well, and far better than either does with other training images.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from menndl.data.dataset import CopiedRows
from menndl.data.decoding.spool import spool

_THUMBNAIL_SIDE, _SMOOTHING = 32, 1.5
# Smaller images agree by chance, so among them, as among signals and volumes, only identical ones count.
_SMALLEST_SIDE = 12
_CODE_BITS, _NEIGHBOURS = 256, 4
_LEAST_CORRELATION, _MOST_DIFFERING_BITS = 0.8, 62
# A pair's distance is compared with that to the eighth nearest of a sample of training images.
_SAMPLE, _RANK_IN_SAMPLE = 512, 8
# It may be this share of that. The share shrinks in larger sets, in which chance brings images closer.
_SHARE_OF_DISTANCE, _IMAGES_FOR_FULL_SHARE = 0.3, 2000
_LARGE_SET, _SLIGHT_SHARE = 1000, 0.01
_VALUES_AT_ONCE, _ROWS_AT_ONCE = 2**21, 2048


@dataclass(frozen=True)
class Copies:
    """Pairs of positions: of two training images, and of a training image and a test image."""

    in_training: np.ndarray
    across_test: np.ndarray


def find_copies(train: np.ndarray, test: np.ndarray | None, hashes: np.ndarray, scratch: Path | None) -> Copies:
    """Find identical and nearly identical images. `hashes` cover both sets, but `test` affects no split."""
    stacks = [train] if test is None else [train, test]
    details = _Details(stacks, hashes, scratch) if train.ndim == 4 and min(train.shape[1:3]) >= _SMALLEST_SIDE else None

    def pairs_among(count: int, wanted_from: int) -> np.ndarray:
        _, distinct, copy_of = np.unique(hashes[:count], return_index=True, return_inverse=True)
        pairs = np.stack([distinct[copy_of], np.arange(count)], axis=1)
        if details:
            pairs = np.concatenate([pairs, details.likely_pairs(distinct)])
        pairs = pairs[(pairs[:, 0] < np.minimum(pairs[:, 1], len(train))) & (pairs[:, 1] >= wanted_from)]
        identical = hashes[pairs[:, 0]] == hashes[pairs[:, 1]]
        return np.concatenate([pairs[identical], *([details.agreeing(pairs[~identical])] if details else [])])

    across = np.empty((0, 2), int) if test is None else pairs_among(len(hashes), len(train)) - (0, len(train))
    return Copies(pairs_among(len(train), 0), across)


def crossing(pairs: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Pick the pairs that have one image among `held_out`, and put that one second."""
    inside = np.isin(pairs, held_out)
    return np.where(inside[:, :1], pairs[:, ::-1], pairs)[inside[:, 0] != inside[:, 1]]


def copied_rows(copies: Copies, validation: np.ndarray) -> CopiedRows:
    crossed = np.isin(validation, crossing(copies.in_training, validation)[:, 1])
    return CopiedRows(np.flatnonzero(crossed), np.unique(copies.across_test[:, 1]))


def is_slight(pairs: np.ndarray, held_out: int) -> bool:
    """Tell whether the second images of these pairs are too few to matter, in a large held-out set."""
    return held_out >= _LARGE_SET and len(np.unique(pairs[:, 1])) < _SLIGHT_SHARE * held_out


def groups_of(pairs: np.ndarray, count: int) -> np.ndarray:
    """Number the images so that those linked by pairs share a number."""
    # Imported here so that `status` does not wait for it.
    from scipy.sparse import coo_array, csgraph

    return csgraph.connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)[1]


class _Details:
    """Hold every image's detail on disk, and its code in memory. The first stack is the training images."""

    def __init__(self, stacks: list[np.ndarray], hashes: np.ndarray, scratch: Path | None) -> None:
        train = stacks[0]
        step, size = max(1, _VALUES_AT_ONCE // train[0].size), np.minimum(train.shape[1:3], _THUMBNAIL_SIDE).prod()
        chunks = (_detail(images[start : start + step]) for images in stacks for start in range(0, len(images), step))
        self._stored = spool(chunks, (len(hashes), size), np.dtype("i1"), scratch)
        self._sample = self._unit(np.unique(hashes[: len(train)], return_index=True)[1][:_SAMPLE])
        self._share = _SHARE_OF_DISTANCE * min(1, _IMAGES_FOR_FULL_SHARE / len(train)) ** (1 / 3)
        directions = np.random.default_rng(0).standard_normal((size, _CODE_BITS), np.float32)
        # What all the images have in common would give them all one code.
        centre = self._sample.mean(axis=0) @ directions
        self._codes = np.concatenate(
            [np.packbits(self._unit(rows) @ directions > centre, axis=1) for rows in _batches(np.arange(len(hashes)))]
        )

    def likely_pairs(self, positions: np.ndarray) -> np.ndarray:
        codes, count, found = self._codes[positions], len(self._codes), []
        for start in range(0, codes.shape[1], 2):
            key = np.ascontiguousarray(codes[:, np.arange(start, start + 4) % codes.shape[1]]).view(">u4").ravel()
            order = np.argsort(key, kind="stable")
            words, ordered = codes[order].view(np.uint64), positions[order]
            for gap in range(1, _NEIGHBOURS + 1):
                near = np.flatnonzero(np.bitwise_count(words[gap:] ^ words[:-gap]).sum(axis=1) <= _MOST_DIFFERING_BITS)
                first, second = np.sort([ordered[near], ordered[near + gap]], axis=0)
                found.append(first * count + second)
        return np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)

    def agreeing(self, pairs: np.ndarray) -> np.ndarray:
        distances = np.concatenate(
            [1 - np.einsum("ij,ij->i", self._unit(rows[:, 0]), self._unit(rows[:, 1])) for rows in _batches(pairs)]
        )
        close = distances <= 1 - _LEAST_CORRELATION
        involved, places = np.unique(pairs[close], return_inverse=True)
        rank = min(_RANK_IN_SAMPLE, len(self._sample) // 2) + 1
        others = np.concatenate(
            [1 - np.partition(self._unit(rows) @ self._sample.T, -rank)[:, -rank] for rows in _batches(involved)]
        )[places.reshape(-1, 2)].min(axis=1)
        # Among images that all look alike, a pair must stand out the more.
        return pairs[close][distances[close] < self._share * others * np.minimum(1, 2 * others)]

    def _unit(self, positions: np.ndarray) -> np.ndarray:
        details = self._stored[positions].astype(np.float32)
        return details / np.sqrt(np.einsum("ij,ij->i", details, details)).clip(min=1)[:, None]


def _batches(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, max(1, len(rows)), _ROWS_AT_ONCE))


def _detail(images: np.ndarray) -> np.ndarray:
    """Compute the images' details, each as a row of whole numbers from -127 to 127."""
    precision = np.float32 if images.dtype.itemsize <= 2 else np.float64
    grey: np.ndarray = images.astype(precision) @ np.ones(images.shape[3], precision)
    rows, columns = (_averaging(side) for side in grey.shape[1:])
    thumbnails = rows @ (grey - grey[:, :1, :1]) @ columns.T
    details = (thumbnails - _smoothing(len(rows)) @ thumbnails @ _smoothing(len(columns)).T).reshape(len(images), -1)
    largest = np.abs(details).max(axis=1, keepdims=True)
    return np.rint(details / np.where(largest > 0, largest, 1) * 127)


def _averaging(side: int) -> np.ndarray:
    cells = min(side, _THUMBNAIL_SIDE)
    belongs = np.arange(side) * cells // side == np.arange(cells)[:, None]
    return (belongs / belongs.sum(axis=1, keepdims=True)).astype(np.float32)


def _smoothing(side: int) -> np.ndarray:
    weights = np.exp(-0.5 * ((np.arange(side) - np.arange(side)[:, None]) / _SMOOTHING) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
