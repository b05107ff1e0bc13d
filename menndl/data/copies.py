"""Find images that are copies or near copies of one another, such as one specimen at several exposures.

An image's detail is a grey thumbnail without its smooth part. The signs of random projections of that make a code.
Sorting by several parts of the code brings likely pairs side by side, so the work grows as n log n. A pair counts if
its details correlate well, and far better than either does with other training images. The search is made once more
with every image turned upright, so that mirror images and quarter turns are found too.

The thumbnail of one small object on an empty background shows little but its position. Such a pair must also share
the noise of its background, or stand out in a close-up among the close-ups of other objects.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from menndl.data.close_ups import CloseUps
from menndl.data.dataset import CopiedRows
from menndl.data.details import SMALLEST_SIDE, batches, details_of, distance_at_rank, of_length_one, room_to_stand_out

_CODE_BITS, _NEIGHBOURS = 256, 4
_LEAST_CORRELATION, _MOST_DIFFERING_BITS = 0.8, 62
_SAMPLE = 512
# A pair's distance may be this share of the distance to a sample of other training images.
# The share shrinks in larger sets, in which chance brings images closer.
_SHARE_OF_DISTANCE, _IMAGES_FOR_FULL_SHARE = 0.3, 2000
# Turning gives unrelated images more chances to agree, and a copy that was made by turning is nearly exact.
_SHARE_IF_TURNED = 0.1
# Simple outlines are often alike, so a close-up allows at most this much of the usual share.
_SHARE_IN_CLOSE_UP = 1 / 3
_LARGE_SET, _SLIGHT_SHARE = 1000, 0.01


@dataclass(frozen=True)
class Copies:
    """Pairs of positions: of two training images, and of a training image and a test image."""

    in_training: np.ndarray
    across_test: np.ndarray


def find_copies(train: np.ndarray, test: np.ndarray | None, hashes: np.ndarray, scratch: Path | None) -> Copies:
    """Find identical and nearly identical images. `hashes` cover both sets, but `test` affects no split."""
    stacks = [train] if test is None else [train, test]
    searches = []
    if train.ndim == 4 and min(train.shape[1:3]) >= SMALLEST_SIDE:
        stored, turns = details_of(stacks, scratch)
        searches = [_Details(stacks, stored[:, 0], hashes), _Details(stacks, stored[:, 1], hashes, turns)]

    def pairs_among(count: int, wanted_from: int) -> np.ndarray:
        _, distinct, copy_of = np.unique(hashes[:count], return_index=True, return_inverse=True)

        def wanted(pairs: np.ndarray) -> np.ndarray:
            return pairs[(pairs[:, 0] < np.minimum(pairs[:, 1], len(train))) & (pairs[:, 1] >= wanted_from)]

        identical = wanted(np.stack([distinct[copy_of], np.arange(count)], axis=1))
        near = [identical[:0], *(each.agreeing(wanted(each.likely_pairs(distinct))) for each in searches)]
        return np.concatenate([identical, np.unique(np.concatenate(near), axis=0)])

    across = np.empty((0, 2), int) if test is None else pairs_among(len(hashes), len(train)) - (0, len(train))
    return Copies(pairs_among(len(train), 0), across)


def crossing(pairs: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Pick the pairs that have one image among `held_out`, and put that one second."""
    inside = np.isin(pairs, held_out)
    return np.where(inside[:, :1], pairs[:, ::-1], pairs)[inside[:, 0] != inside[:, 1]]


def copied_rows(copies: Copies, validation: np.ndarray) -> CopiedRows:
    crossed = np.isin(validation, crossing(copies.in_training, validation)[:, 1])
    return CopiedRows(np.flatnonzero(crossed), np.unique(copies.across_test[:, 1]))


def without_copies(held_out: np.ndarray, pairs: np.ndarray, count: int) -> np.ndarray:
    """Keep the held-out positions, among `count`, that no chain of these pairs links to an image that is not."""
    linked = groups_of(pairs, count)
    return held_out[~np.isin(linked[held_out], np.delete(linked, held_out))]


def is_slight(pairs: np.ndarray, held_out: int) -> bool:
    """Tell whether the second images of these pairs are too few to matter, in a large held-out set."""
    return held_out >= _LARGE_SET and len(np.unique(pairs[:, 1])) < _SLIGHT_SHARE * held_out


def groups_of(pairs: np.ndarray, count: int) -> np.ndarray:
    """Number the images so that those linked by pairs share a number."""
    # Imported here so that `status` does not wait for it.
    from scipy.sparse import coo_array, csgraph

    return csgraph.connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)[1]


class _Details:
    """Hold every image's detail on disk, and its code in memory. The training images lead the `stacks`.

    If the images had `turns` to set them upright, only those that were turned differently can agree.
    """

    def __init__(
        self, stacks: list[np.ndarray], stored: np.ndarray, hashes: np.ndarray, turns: np.ndarray | None = None
    ) -> None:
        self._stored, self._turns, size = stored, turns, stored.shape[1]
        hashes = hashes[: len(stacks[0])]
        sampled = np.unique(hashes, return_index=True)[1][:_SAMPLE]
        self._sample, self._close_ups = self._unit(sampled), CloseUps(stacks, stored, turns, sampled)
        share = _SHARE_OF_DISTANCE if turns is None else _SHARE_IF_TURNED
        self._share = share * min(1, _IMAGES_FOR_FULL_SHARE / len(hashes)) ** (1 / 3)
        directions = np.random.default_rng(0).standard_normal((size, _CODE_BITS), np.float32)
        # What all the images have in common would give them all one code.
        centre = self._sample.mean(axis=0) @ directions
        self._codes = np.concatenate(
            [np.packbits(self._unit(rows) @ directions > centre, axis=1) for rows in batches(np.arange(len(stored)))]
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
        if self._turns is not None:
            pairs = pairs[(self._turns[pairs[:, 0]] != self._turns[pairs[:, 1]]).any(axis=1)]
        distances = np.concatenate(
            [1 - np.einsum("ij,ij->i", self._unit(rows[:, 0]), self._unit(rows[:, 1])) for rows in batches(pairs)]
        )
        close = distances <= 1 - _LEAST_CORRELATION
        involved, places = np.unique(pairs[close], return_inverse=True)
        others = np.concatenate([distance_at_rank(self._unit(rows) @ self._sample.T) for rows in batches(involved)])
        others = others[places.reshape(-1, 2)].min(axis=1)
        shares = self._share * room_to_stand_out(others)
        stand_out = distances[close] < shares * others
        pairs, shares = pairs[close][stand_out], shares[stand_out].clip(max=_SHARE_IN_CLOSE_UP * self._share)
        return pairs[self._close_ups.confirm(pairs, shares)]

    def _unit(self, positions: np.ndarray) -> np.ndarray:
        return of_length_one(self._stored[positions].astype(np.float32))
