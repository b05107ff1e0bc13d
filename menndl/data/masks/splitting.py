"""Split images with masks so that every class is on each side, and cut a few large scenes into blocks for that."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from menndl.data.masks.examples import Example
from menndl.task.segmentation import UNLABELLED

# Scenes are cut into about one of these numbers of blocks in all: the first, unless a later one parts more classes.
_BLOCK_COUNTS, _SHORTEST_BLOCK = (10, 20, 40), 16
_BLOCK_NAME = re.compile(r"(.*)\[\d+:\d+(?:, \d+:\d+)+\]", re.DOTALL)
# At most this share of the images is held out in addition, for the sake of rare classes.
_MOST_ADDED = 0.25


def rarest_classes(present: np.ndarray) -> np.ndarray:
    """Give each image a stratum for its rarest class. `present` marks each image's classes."""
    counts = present.sum(axis=0)
    # Classes that are in equally many images share a stratum only if that is all of them.
    ranks = np.where(counts == len(present), 0, 1 + np.argsort(np.argsort(-counts, kind="stable")))
    return np.unique((present * ranks).max(axis=1) * (len(present) > 2), return_inverse=True)[1]


def with_every_class(
    held_out: np.ndarray, present: np.ndarray, units: np.ndarray, keys: np.ndarray, may_add: bool = True
) -> np.ndarray:
    """Move whole units so that every class is trained on and, if it is in a second unit, held out too.

    `held_out` marks the images, `present` their classes, and the least of `keys` goes first among equals.
    """
    chosen, by_key = held_out.copy(), np.argsort(keys, kind="stable")
    rarest_first = [each for each in np.argsort(present.sum(axis=0), kind="stable") if present[:, each].any()]
    for number in rarest_first:
        if not present[~chosen, number].any():
            chosen[units == units[by_key[present[by_key, number]][0]]] = False
    room = max(1, int(_MOST_ADDED * len(chosen))) if may_add else 0
    for number in rarest_first:
        missing = ~present[chosen].any(axis=0)
        if not missing[number]:
            continue
        best, most_gained, in_training = None, 0, present[~chosen].sum(axis=0)
        for members in _units_among(by_key[present[by_key, number]], units):
            counts = present[members].sum(axis=0)
            leaves_some = (counts < in_training)[counts > 0].all()
            if leaves_some and len(members) <= room and (gained := (missing & (counts > 0)).sum()) > most_gained:
                best, most_gained = members, gained
        if best is not None:
            chosen[best] = True
            room -= len(best)
    return chosen if chosen.any() else held_out


def _units_among(rows: np.ndarray, units: np.ndarray) -> Iterator[np.ndarray]:
    """Yield all the positions of each unit that has one of these rows, in their order."""
    order = np.argsort(units, kind="stable")
    ordered = units[order]
    for unit in dict.fromkeys(units[rows].tolist()):
        yield order[np.searchsorted(ordered, unit) : np.searchsorted(ordered, unit, side="right")]


def in_blocks(scenes: Sequence[Example], classes: int, sides: int, as_released: bool) -> list[Example]:
    """Cut scenes into the fewest blocks that let the most classes be on each of this many sides of the splits."""

    def classes_parted(blocks: list[Example]) -> int:
        present = np.array([np.isin(np.arange(classes), np.unique(each.classes)) for each in blocks])
        parted = 0
        for _ in range(sides - 1):
            each_alone = np.arange(len(present))
            held_out = with_every_class(np.zeros(len(present), bool), present, each_alone, each_alone)
            parted += present[held_out].any(axis=0).sum()
            present = present[~held_out]
        return parted

    counts = _BLOCK_COUNTS[:1] if as_released else _BLOCK_COUNTS
    options = [[block for each in scenes for block in _blocks(each, math.ceil(n / len(scenes)))] for n in counts]
    return max(options, key=classes_parted)


def count_scenes(names: Sequence[str]) -> int:
    """Count the images from which examples of these names were cut, or give 0 if they are whole images."""
    matches = [_BLOCK_NAME.fullmatch(name) for name in names]
    return len({each[1] for each in matches if each}) if all(matches) else 0


def _blocks(example: Example, wanted: int) -> Iterator[Example]:
    size, parts = np.array(example.classes.shape), np.ones(example.classes.ndim, int)
    while parts.prod() < wanted and (size / (parts + 1)).max() >= _SHORTEST_BLOCK:
        parts[(size / (parts + 1)).argmax()] += 1
    edges = (np.linspace(0, side, count + 1).astype(int).tolist() for side, count in zip(size, parts, strict=True))
    for ranges in product(*map(pairwise, edges)):
        box, where = tuple(slice(*each) for each in ranges), ", ".join(f"{start}:{end}" for start, end in ranges)
        if (example.classes[box] != UNLABELLED).any():
            decoded = example.decoded._replace(pixels=example.pixels[box])
            name, classes = f"{example.name}[{where}]", example.classes[box]
            yield replace(example, name=name, decoded=decoded, classes=classes, unit=-1, scene=example.pixels)
