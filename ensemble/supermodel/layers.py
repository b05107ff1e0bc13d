"""A network as plain data in which every channel names its sources, so that channels can be shared and removed."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

INPUT = "input"
# A layer's name, and one of its channels.
Unit = tuple[str, int]
Units = tuple[Unit, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """One operation on units. `size` is each unit's extent: two or three sides, or (values,) in a vector.

    A layer that mixes has a `weight` shaped (units, sources, ...). In any other, unit i reads source i of each operand.
    Every tensor's first axis runs over the units.
    """

    name: str
    operation: str
    sources: tuple[Units, ...]
    size: tuple[int, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def mixes(self) -> bool:
        return self.operation in ("conv", "fixed_conv", "linear")

    @property
    def width(self) -> int:
        return len(self.tensors["weight"] if self.mixes else self.sources[0])

    @property
    def units(self) -> Units:
        return tuple((self.name, channel) for channel in range(self.width))

    @property
    def macs(self) -> int:
        return (
            self.tensors["weight"].numel() * math.prod(self.size)
            if self.mixes or self.operation == "depthwise_conv"
            else 0
        )

    def having(self, **tensors: Tensor) -> "Layer":
        return replace(self, tensors={**self.tensors, **tensors})

    def rows(self, kept: Sequence[int]) -> "Layer":
        sources = self.sources if self.mixes else tuple(tuple(units[row] for row in kept) for units in self.sources)
        return replace(self, sources=sources, tensors={key: value[list(kept)] for key, value in self.tensors.items()})

    def columns(self, kept: Sequence[int]) -> "Layer":
        narrowed = self.having(weight=self.tensors["weight"][:, list(kept)])
        return replace(narrowed, sources=(tuple(self.sources[0][column] for column in kept),))

    def rewired(self, moves: Mapping[Unit, Unit]) -> "Layer":
        return replace(self, sources=tuple(tuple(moves.get(unit, unit) for unit in units) for units in self.sources))

    def folded(self) -> "Layer":
        """Rewrite the layer with one column for each source that it really reads."""
        if not self.mixes:
            return self
        places = {unit: place for place, unit in enumerate(dict.fromkeys(self.sources[0]))}
        weight = self.tensors["weight"]
        targets = torch.tensor([places[unit] for unit in self.sources[0]])
        summed = weight.new_zeros(len(weight), len(places), *weight.shape[2:]).index_add_(1, targets, weight)
        read = summed.transpose(0, 1).flatten(1).any(1).nonzero().flatten().tolist()
        return replace(self.having(weight=summed), sources=(tuple(places),)).columns(read or [0])


# In the order they run, with their tensors on the processor. The last gives the logits.
Layers = tuple[Layer, ...]


def macs(layers: Layers) -> int:
    return sum(layer.macs for layer in layers)


def unused(layers: Layers) -> set[Unit]:
    """Find the units that the logits do not depend on."""
    needed = set(layers[-1].units)
    for layer in reversed(layers):
        rows = [row for row, unit in enumerate(layer.units) if unit in needed]
        if rows and layer.operation == "layer_norm":
            needed.update(layer.units, layer.sources[0])
        elif rows and layer.mixes:
            needed.update(layer.sources[0])
        else:
            needed.update(units[row] for units in layer.sources for row in rows)
    return {unit for layer in layers for unit in layer.units} - needed


def kept_rows(layer: Layer, gone: Set[Unit]) -> list[int]:
    return [row for row, unit in enumerate(layer.units) if unit not in gone]


def without(layers: Layers, gone: Set[Unit]) -> Layers:
    """Remove these units from the tensors, and renumber the rest."""
    result, moves = [], dict[Unit, Unit]()
    for layer in layers:
        if rows := kept_rows(layer, gone):
            moves |= {(layer.name, old): (layer.name, new) for new, old in enumerate(rows)}
            if layer.mixes:
                layer = layer.columns([column for column, unit in enumerate(layer.sources[0]) if unit not in gone])
            result.append(layer.rows(rows).rewired(moves))
    return tuple(result)


def trimmed(layers: Layers) -> Layers:
    return without(layers, unused(layers))


def gathering(units: Units, widths: Mapping[str, int]) -> tuple[tuple[str, ...], tuple[int, ...] | None]:
    """Find the layers to concatenate for these units, and the channels to pick: None if it is all, in order."""
    starts, total = {}, 0
    for name in dict.fromkeys(name for name, _ in units):
        starts[name], total = total, total + widths[name]
    picks = tuple(starts[name] + channel for name, channel in units)
    return tuple(starts), None if picks == tuple(range(total)) else picks
