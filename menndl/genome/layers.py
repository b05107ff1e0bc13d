"""The layer types: their settings, where they may stand, how they print and what they add to a graph."""

from collections.abc import Callable
from dataclasses import dataclass

from menndl.genome.builder import GraphBuilder


@dataclass(frozen=True)
class LayerType:
    """`settings` name fields of the search space. `emit` takes a builder, a node name and those settings."""

    settings: tuple[str, ...]
    label: str
    emit: Callable[..., None]
    in_features: bool = True
    in_head: bool = True
    stacks: bool = False


def _whiten(graph: GraphBuilder, name: str, patch: int, stride: int) -> None:
    graph.add(name, "whiten", kernel=patch, stride=stride)


def _conv(graph: GraphBuilder, name: str, channels: int, kernel: int, stride: int) -> None:
    graph.advance_link(convolutions=1, stride=stride)
    graph.add(name, "conv", channels=channels, kernel=kernel, stride=stride, bias=True)


def _pool(graph: GraphBuilder, name: str, pooling: str) -> None:
    graph.advance_link(convolutions=0, stride=2)
    graph.add(name, f"{pooling}_pool", size=2)


def _norm(graph: GraphBuilder, name: str, norm: str) -> None:
    graph.add(name, f"{norm}_norm")


def _activation(graph: GraphBuilder, name: str, activation: str) -> None:
    graph.add(name, activation)


def _dropout(graph: GraphBuilder, name: str, dropout: float) -> None:
    graph.add(name, "dropout", rate=dropout)


def _dense(graph: GraphBuilder, name: str, units: int) -> None:
    graph.add(name, "linear", units=units)


def _residual(graph: GraphBuilder, name: str, span: int) -> None:
    graph.open_link(name, span)


LAYER_TYPES: dict[str, LayerType] = {
    "whiten": LayerType(("patch", "stride"), "whiten{patch}/{stride}", _whiten, in_head=False),
    "conv": LayerType(
        ("channels", "kernel", "stride"), "conv{kernel}x{channels}/{stride}", _conv, in_head=False, stacks=True
    ),
    "pool": LayerType(("pooling",), "{pooling}pool", _pool, in_head=False, stacks=True),
    "norm": LayerType(("norm",), "{norm}norm", _norm),
    "activation": LayerType(("activation",), "{activation}", _activation),
    "dropout": LayerType(("dropout",), "drop{dropout:g}", _dropout),
    "dense": LayerType(("units",), "dense{units}", _dense, in_features=False, stacks=True),
    "residual": LayerType(("span",), "skip{span}", _residual, in_head=False),
}
CUSTOM_LAYERS: set[str] = set()

READOUTS = {"max": "global_max", "mean": "global_mean", "flatten": "flatten"}
