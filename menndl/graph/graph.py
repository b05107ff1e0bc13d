"""A network's structure, apart from its weights and from torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from menndl.errors import PLUGIN_HINT, look_up
from menndl.graph.operations import OPERATIONS, Footprint, Shape

INPUT = "input"
# The names of the nodes with which a network may begin.
SPECTROGRAM = "spectrogram"
SHRINK = "shrink"
_OF_TRUNKS = ("backbone_input", "radial_basis", "kernel_features", "flat_values", "log_spectrogram")
Argument = bool | int | float | tuple[int, ...]


@dataclass(frozen=True)
class Node:
    name: str
    operation: str
    inputs: tuple[str, ...]
    arguments: Mapping[str, Argument]

    def footprint(self, input_shape: Shape) -> Footprint:
        return _footprint(self.operation, input_shape, **self.arguments)


@lru_cache(2**16)
def _footprint(operation: str, input_shape: Shape, /, **arguments: Argument) -> Footprint:
    return look_up(OPERATIONS, operation, "operation", PLUGIN_HINT)(input_shape, **arguments)


@dataclass(frozen=True)
class Cost:
    """What a network costs for one image. `macs` counts the multiply-adds of convolutions and dense layers."""

    parameters: int
    macs: int
    activations: int

    @classmethod
    def of(cls, footprints: Collection[Footprint]) -> "Cost":
        return cls(
            parameters=sum(footprint.parameters for footprint in footprints),
            macs=sum(footprint.macs for footprint in footprints),
            activations=round(sum(footprint.held for footprint in footprints)),
        )


@dataclass(frozen=True)
class Graph:
    """Nodes in the order they run; the last gives the logits. `input_shape` has the channels first."""

    input_shape: Shape
    nodes: tuple[Node, ...]

    def footprints(self) -> dict[str, Footprint]:
        known = {INPUT: Footprint(self.input_shape)}
        for node in self.nodes:
            source = known[node.inputs[0]]
            known[node.name] = own = node.footprint(source.shape)
            if source.views != 1:
                known[node.name] = own._replace(macs=round(own.macs * source.views), views=own.views * source.views)
        return known

    @property
    def has_trunk(self) -> bool:
        """Whether it is built on pretrained weights, on random filters or on a spectrogram, or is a simple model."""
        return any(node.operation in _OF_TRUNKS for node in self.nodes)

    @property
    def sees_spectrogram(self) -> bool:
        return any(node.operation == "log_spectrogram" for node in self.nodes)

    def front_end(self) -> list[str]:
        """Name the first nodes, if those only make a smaller image of the input and learn nothing."""
        first = self.nodes[0]
        if first.operation == "backbone_input":
            is_smaller = math.prod(first.footprint(self.input_shape).shape[1:]) < math.prod(self.input_shape[1:])
            return [first.name] if is_smaller else []
        return [node.name for node in takewhile(lambda node: node.name in (SPECTROGRAM, SHRINK), self.nodes)]

    @property
    def holds_examples(self) -> bool:
        """Whether it has a released head, whose weights are a row of features for each training example."""
        return any(node.operation == "radial_basis" for node in self.nodes)

    @property
    def gives_maps(self) -> bool:
        return any(node.operation == "depth_to_space" for node in self.nodes)

    def steps(self) -> Shape:
        """Give how many times smaller each side gets. A network that gives maps takes any multiple of that."""
        sizes = [each.shape[1:] for each in self.footprints().values()]
        return tuple(own[0] // min(own) for own in zip(*sizes, strict=True))

    def cost(self) -> Cost:
        return Cost.of(self.footprints().values())
