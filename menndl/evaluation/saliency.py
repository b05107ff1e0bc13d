"""Find what a model's answer rests on, by hiding one part of the input at a time."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from menndl.inference import Inference

# By the number of spatial axes: the cells along each side, and how many of them a window covers.
_WINDOWS = {1: (64, 4), 2: (12, 3), 3: (6, 2)}
_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Saliency:
    """Maps of the input's size. `ensemble` is how far hiding a place lowers the answer for the chosen `output`.

    `disagreement` is the standard deviation of the members' own maps.
    """

    output: int
    ensemble: np.ndarray
    disagreement: np.ndarray


def saliency_of(model: "Inference", pixels: np.ndarray, logits: np.ndarray, output: int | None) -> Saliency:
    """Explain one image, given its members' `logits`. By default the output is the likeliest, or the first number."""
    task, weights, size = model.stored.task, model.stored.mixture.weights, pixels.shape[:-1]
    if output is None:
        output = int(model.answers(logits[:, None]).predictions.argmax()) if task.gives_probabilities else 0
    along_axes = [_windows(side, *_WINDOWS[len(size)]) for side in size]
    masks = [reduce(np.logical_and.outer, each) for each in product(*along_axes)]
    # The image's own median is less of a surprise to a network than black is.
    fill = np.median(pixels.reshape(-1, pixels.shape[-1]), axis=0).astype(pixels.dtype)
    step = max(1, _VALUES_AT_ONCE // pixels.size)
    hidden = [
        model.run(np.where(np.stack(masks[start : start + step])[..., None], fill, pixels)).logits
        for start in range(0, len(masks), step)
    ]
    falls = task.evidence(logits[:, None], output) - task.evidence(np.concatenate(hidden, axis=1), output)
    # Each place gets the mean of the windows that cover it, one axis at a time.
    maps = falls.reshape(len(falls), *map(len, along_axes))
    for windows in along_axes:
        maps = np.tensordot(maps, windows / windows.sum(axis=0), (1, 0))
    mean = np.average(maps, axis=0, weights=weights)
    return Saliency(output, mean, np.sqrt(np.average(np.square(maps - mean), axis=0, weights=weights)))


def _windows(side: int, cells: int, width: int) -> np.ndarray:
    """Mark the windows along one axis, in a row each. They run over the edges, so that all places have as many."""
    cell_of = np.arange(side) * min(cells, side) // side
    starts = np.arange(1 - width, cell_of[-1] + 1)[:, None]
    return (starts <= cell_of) & (cell_of < starts + width)
