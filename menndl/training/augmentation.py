"""Shift, flip, erase, mix and resize whole batches on their device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from menndl.genome.genes import SHORTEST_RESIZED_SIDE

_SHIFT_GROUPS = 8
# Until this share of the schedule, this share of each side.
_RESIZING_STAGES = ((0.2, 0.5), (0.5, 0.75))


def augmented(images: Tensor, shift: float, flip: bool, rng: np.random.Generator) -> Tensor:
    """Shift and flip a batch. It is in random order, so slices can share an offset, and one half be mirrored."""
    height, width = images.shape[2:]
    rows, columns = round(shift * height), round(shift * width)
    if flip:
        half = len(images) // 2
        images[:half] = mirrored(images[:half])
    if rows or columns:
        groups = functional.pad(images, (columns, columns, rows, rows), mode="replicate").chunk(_SHIFT_GROUPS)
        offsets = rng.integers((2 * rows + 1, 2 * columns + 1), size=(len(groups), 2)).tolist()
        crops = [
            group[..., top : top + height, left : left + width]
            for group, (top, left) in zip(groups, offsets, strict=True)
        ]
        images = torch.cat(crops).contiguous(memory_format=torch.channels_last)
    return images


def erased(images: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """Set a rectangle with this share of each side to the mean, at another place in each slice of the batch."""
    sides = np.array(images.shape[2:])
    extent = np.maximum(1, np.round(share * sides)).astype(int)
    groups = images.chunk(_SHIFT_GROUPS)
    for group, (top, left) in zip(groups, rng.integers(sides - extent + 1, size=(len(groups), 2)), strict=True):
        group[..., top : top + extent[0], left : left + extent[1]] = 0
    return images


def mirrored(images: Tensor) -> Tensor:
    return images.flip(3)


def resized(images: Tensor, progress: float) -> Tensor:
    """Shrink a batch early in training, when steps learn coarse features that cost less to see on small images."""
    scale = next((scale for until, scale in _RESIZING_STAGES if progress < until), 1)
    size = tuple(max(round(scale * side), min(side, SHORTEST_RESIZED_SIDE)) for side in images.shape[2:])
    return images if size == images.shape[2:] else functional.interpolate(images, size, mode="bilinear")
