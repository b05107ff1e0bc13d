"""Bring a merged network within a budget of multiply-adds, as smaller dense tensors."""

import math

from torch import Tensor

from ensemble.errors import EnsembleError
from ensemble.supermodel.channels import least_useful
from ensemble.supermodel.layers import Layers, macs
from ensemble.supermodel.refitting import refitted
from ensemble.supermodel.twins import without_twins

# The estimates of harm hold for a network near the one that they were measured on.
_KEPT_EACH_ROUND = 0.7
_SAMPLE_ACTIVATIONS = 300_000_000
_SAMPLE_IMAGES = (64, 768)


def sample_size(layers: Layers) -> int:
    """How many training images to give `compress`."""
    fewest, most = _SAMPLE_IMAGES
    return min(most, max(fewest, _SAMPLE_ACTIVATIONS // sum(each.width * math.prod(each.size) for each in layers)))


def compress(layers: Layers, max_macs: int, sample: Tensor) -> Layers:
    if macs(layers) > max_macs:
        layers = without_twins(layers, sample)
    while (cost := macs(layers)) > max_macs:
        gone = least_useful(layers, max(max_macs, int(_KEPT_EACH_ROUND * cost)), sample)
        if not gone:
            raise EnsembleError(
                f"With no channel left to remove, the network has {cost:,} multiply-adds. Allow more than {max_macs:,}."
            )
        layers = refitted(layers, layers, gone, sample)
    return layers
