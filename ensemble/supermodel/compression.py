"""Bring a merged network within a budget of multiply-adds, as smaller dense tensors."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ensemble.errors import EnsembleError
from ensemble.supermodel.layers import Layer, Layers, Unit, macs, unused
from ensemble.supermodel.network import build
from ensemble.supermodel.pruning import least_useful
from ensemble.supermodel.refitting import by_place, refitted

# The estimates of harm hold for a network near the one that they were measured on.
_KEPT_EACH_ROUND = 0.7
_SAMPLE_ACTIVATIONS = 300_000_000
_SAMPLE_IMAGES = (64, 768)
_LEAST_CORRELATION = 0.95
_PLACES = 4096


def sample_size(layers: Layers) -> int:
    """Say how many training images to give `compress`."""
    fewest, most = _SAMPLE_IMAGES
    return min(most, max(fewest, _SAMPLE_ACTIVATIONS // sum(each.width * math.prod(each.size) for each in layers)))


def compress(layers: Layers, max_macs: int, sample: Tensor, softmax: bool = True) -> Layers:
    """Remove channels and refit. Without `softmax`, each output counts by itself, as numbers and labels do."""
    if macs(layers) > max_macs:
        layers = without_twins(layers, sample)
    while (cost := macs(layers)) > max_macs:
        gone = least_useful(layers, max(max_macs, int(_KEPT_EACH_ROUND * cost)), sample, softmax)
        if not gone:
            raise EnsembleError(
                f"With no channel left to remove, the network has {cost:,} multiply-adds. Allow more than {max_macs:,}."
            )
        layers = refitted(layers, layers, gone, sample)
    return layers


@torch.no_grad()
def without_twins(layers: Layers, sample: Tensor) -> Layers:
    # A unit that goes into a sum has to be computed whoever else reads it.
    needed = {unit for layer in layers if not layer.mixes for units in layer.sources for unit in units}
    twins: dict[Unit, tuple[Unit, float]] = {}
    for responses in _responses(layers, sample):
        twins |= _pair_up(responses, needed)
    if not twins:
        return layers
    changed = tuple(_reading_twins(layer, twins) if layer.mixes else layer for layer in layers)
    return refitted(layers, changed, unused(changed), sample)


def _responses(layers: Layers, sample: Tensor) -> list[dict[Unit, Tensor]]:
    """Record the activations of the units that filters read, grouped by size, in the order they are computed."""
    read = {unit for layer in layers if layer.mixes for unit in layer.sources[0]}
    by_size: dict[tuple[int, ...], dict[Unit, Tensor]] = defaultdict(dict)
    for layer, _, output in build(layers, sample).walk(sample):
        if not read.isdisjoint(layer.units):
            values = by_place(output)
            places = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))[:_PLACES]
            columns = zip(layer.units, values[places].T.cpu(), strict=True)
            by_size[layer.size] |= {unit: column for unit, column in columns if unit in read}
    return list(by_size.values())


def _pair_up(responses: dict[Unit, Tensor], needed: set[Unit]) -> dict[Unit, tuple[Unit, float]]:
    """Map each unit that can go to its twin, and to the factor that turns the twin's values into its own."""
    units, values = list(responses), torch.stack(list(responses.values()))
    values -= values.mean(1, keepdim=True)
    lengths = values.norm(dim=1).clamp(min=1e-12)
    values /= lengths[:, None]
    correlations, twins = (values @ values.T).tril(-1), {}
    for later, unit in enumerate(units):
        earlier = int(correlations[later].abs().argmax())
        correlation = float(correlations[later, earlier])
        if abs(correlation) >= _LEAST_CORRELATION and unit not in needed:
            twins[unit] = units[earlier], correlation * float(lengths[later] / lengths[earlier])
            correlations[:, later] = 0
    return twins


def _reading_twins(layer: Layer, twins: dict[Unit, tuple[Unit, float]]) -> Layer:
    replacements = [twins.get(unit, (unit, 1.0)) for unit in layer.sources[0]]
    factors = torch.tensor([factor for _, factor in replacements])
    scaled = layer.having(weight=(layer.tensors["weight"].movedim(1, -1) * factors).movedim(-1, 1))
    return scaled.rewired({unit: twin for unit, (twin, _) in twins.items()}).folded()
