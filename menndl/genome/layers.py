"""The kinds of gene: their settings, where they may stand, how they print and what they add to a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from menndl.genome.genes import SPECTROGRAM_SIDE, STAGE
from menndl.graph.graph import INPUT, SPECTROGRAM, Argument, Graph, Node
from menndl.graph.operations import Shape


@dataclass
class _Link:
    name: str
    source: str
    convolutions_left: int
    stride: int = 1


class GraphBuilder:
    """Append operations to a graph, keeping track of the open residual link."""

    def __init__(self, input_shape: Shape, padding: str, drop_path: float) -> None:
        self._padding, self._drop_path = padding, drop_path
        self._nodes: list[Node] = []
        self._shapes = {INPUT: input_shape}
        self._last = INPUT
        self._link: _Link | None = None

    @property
    def shape(self) -> Shape:
        return self._shapes[self._last]

    def add(self, name: str, operation: str, inputs: tuple[str, ...] = (), **arguments: Argument) -> None:
        node = Node(name, operation, inputs or (self._last,), arguments)
        self._nodes.append(node)
        self._shapes[name] = node.footprint(self._shapes[node.inputs[0]]).shape
        self._last = name

    def add_spectrogram(self) -> None:
        """Turn a signal into an image. An input that is one already stays as it is."""
        if len(self.shape) == 2:
            self.add(SPECTROGRAM, "log_spectrogram", side=SPECTROGRAM_SIDE)

    @property
    def last(self) -> str:
        return self._last

    def go_back_to(self, name: str) -> None:
        """Have the next operation read an earlier node."""
        self._last = name

    def add_filters(self, name: str, operation: str, kernel: int, dilation: int = 1, **arguments: Argument) -> None:
        """Add a convolution, with the genome's padding along the axes that are long enough for it."""
        reach = dilation * (kernel // 2)
        # Early in training the images may be half their size.
        edges = [reach * (self._padding != "zeros" and side // 2 >= reach) for side in self.shape[1:]]
        if any(edges):
            sides = tuple(edge for edge in reversed(edges) for _ in range(2))
            self.add(f"{name}_pad", "edge_pad", sides=sides, circular=self._padding == "circular")
            arguments["padding"] = tuple(reach - edge for edge in edges)
        if dilation > 1:
            arguments["dilation"] = dilation
        self.add(name, operation, (), kernel=kernel, **arguments)

    def add_shortcut(self, name: str, source: str, stride: int) -> None:
        """Add an earlier node to the last one, through a projection if their shapes differ."""
        if self._drop_path and self._last != source:
            self.add(f"{name}_drop", "drop_path", rate=self._drop_path)
        branch, channels = self._last, self.shape[0]
        if self._shapes[source] != self.shape:
            self.add(f"{name}_projection", "conv", (source,), channels=channels, kernel=1, stride=stride, bias=False)
            source = self._last
        self.add(name, "add", (branch, source))

    def open_link(self, name: str, span: int) -> None:
        self.close_link()
        self._link = _Link(name, self._last, span)

    def advance_link(self, convolutions: int, stride: int) -> None:
        """Count a coming convolution or pooling against the open link, which ends once it has its span."""
        if self._link and self._link.convolutions_left == 0:
            self.close_link()
        if self._link:
            self._link.convolutions_left -= convolutions
            self._link.stride *= stride

    def close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            self.add_shortcut(link.name, link.source, link.stride)

    def finish(self) -> Graph:
        return Graph(self._shapes[INPUT], tuple(self._nodes))


@dataclass(frozen=True)
class LayerType:
    """A kind of gene. `settings` name fields of the space, and `emit` adds its nodes to a builder."""

    settings: tuple[str, ...]
    label: str
    emit: Callable[..., None]
    in_features: bool = True
    in_head: bool = True
    stacks: bool = False


def _whiten(graph: GraphBuilder, name: str, patch: int, stride: int) -> None:
    graph.add(name, "whiten", kernel=patch, stride=stride)


def _conv(graph: GraphBuilder, name: str, channels: int, kernel: int, stride: int, dilation: int = 1) -> None:
    graph.advance_link(convolutions=1, stride=stride)
    graph.add_filters(name, "conv", kernel, dilation, channels=channels, stride=stride, bias=True)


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


def _squeeze_excite(graph: GraphBuilder, name: str) -> None:
    images, channels = graph.last, graph.shape[0]
    graph.add(f"{name}_mean", "global_mean")
    graph.add(f"{name}_squeeze", "linear", units=max(4, channels // 4))
    graph.add(f"{name}_silu", "silu")
    graph.add(f"{name}_excite", "linear", units=channels)
    graph.add(f"{name}_sigmoid", "channel_sigmoid")
    graph.add(name, "channel_gate", (images, graph.last))


def _stage(
    graph: GraphBuilder,
    name: str,
    block: str,
    blocks: int,
    channels: int,
    kernel: int,
    stride: int,
    activation: str,
    excite: bool,
    dilation: int = 1,
) -> None:
    """Add blocks of normalised convolutions. The first of them has the stride."""
    graph.close_link()
    for number in range(blocks):
        part, source, step = f"{name}_{number}", graph.last, 1 if number else stride
        layers = _BLOCKS[block](graph.shape[0], channels, kernel, step)
        for place, (width, side, layer_stride) in enumerate(layers):
            own: dict[str, Any] = {"channels": width, "bias": False} if width else {}
            operation = "conv" if width else "depthwise_conv"
            graph.add_filters(
                f"{part}_conv{place}", operation, side, dilation if side > 1 else 1, stride=layer_stride, **own
            )
            graph.add(f"{part}_norm{place}", "batch_norm")
            if place < len(layers) - 1:
                graph.add(f"{part}_activation{place}", activation)
        if excite:
            _squeeze_excite(graph, f"{part}_gate")
        if block != "plain":
            if blocks > 1:
                # So that the sum does not grow with the depth.
                graph.add(f"{part}_scale", "scale", factor=blocks**-0.5)
            graph.add_shortcut(f"{part}_sum", source, step)
        graph.add(name if number == blocks - 1 else part, activation)


# From input channels, channels, kernel and stride, to those three of each convolution. No channels means depthwise.
_BLOCKS: dict[str, Callable[[int, int, int, int], list[tuple[int, int, int]]]] = {
    "plain": lambda inputs, channels, kernel, stride: [(channels, kernel, stride)],
    "residual": lambda inputs, channels, kernel, stride: [(channels, kernel, stride), (channels, kernel, 1)],
    "bottleneck": lambda inputs, channels, kernel, stride: [
        (narrow := max(4, channels // 4), 1, 1),
        (narrow, kernel, stride),
        (channels, 1, 1),
    ],
    "inverted": lambda inputs, channels, kernel, stride: [(3 * inputs, 1, 1), (0, kernel, stride), (channels, 1, 1)],
}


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
    STAGE: LayerType(
        ("block", "blocks", "channels", "kernel", "stride", "activation", "excite"),
        "{blocks}*{block}{kernel}x{channels}-{activation}/{stride}",
        _stage,
        in_head=False,
        stacks=True,
    ),
    "squeeze_excite": LayerType((), "se", _squeeze_excite, in_head=False),
}


CUSTOM_LAYERS: set[str] = set()
