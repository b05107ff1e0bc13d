"""Train on smaller images at first: early steps learn coarse features, and cost a fraction as much there."""

from torch import Tensor
from torch.nn import functional

from menndl.genome.genes import SHORTEST_RESIZED_SIDE

# Until this share of the schedule, this share of each side.
_STAGES = ((0.2, 0.5), (0.5, 0.75))


def resized(images: Tensor, progress: float) -> Tensor:
    scale = next((scale for until, scale in _STAGES if progress < until), 1)
    size = tuple(max(round(scale * side), min(side, SHORTEST_RESIZED_SIDE)) for side in images.shape[2:])
    return images if size == images.shape[2:] else functional.interpolate(images, size, mode="bilinear")
