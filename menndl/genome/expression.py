"""Express a genome as a graph of operations, and describe it as a line of text."""

from collections.abc import Callable
from dataclasses import dataclass

from menndl.genome.genes import Gene, Genome
from menndl.graph.graph import INPUT, Argument, Graph, Node
from menndl.graph.operations import Shape


@dataclass
class _Link:
    name: str
    source: str
    convolutions_left: int
    stride: int = 1


class GraphBuilder:
    def __init__(self, input_shape: Shape) -> None:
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
        if link is None:
            return
        branch, shortcut, channels = self._last, link.source, self.shape[0]
        if self._shapes[shortcut] != self.shape:
            shortcut = f"{link.name}_projection"
            self.add(shortcut, "conv", (link.source,), channels=channels, kernel=1, stride=link.stride, bias=False)
        self.add(link.name, "add", (branch, shortcut))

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
# Maxima and long flat vectors give large first logits, which would waste the early steps.
_LOGIT_SCALES = {"max": 0.25, "mean": 1.0, "flatten": 0.25}


def node_name(gene: Gene) -> str:
    return f"{gene.kind}_{gene.id}"


def to_graph(genome: Genome, image_shape: Shape, outputs: int) -> Graph:
    builder = GraphBuilder(image_shape)
    for gene in genome.features:
        LAYER_TYPES[gene.kind].emit(builder, node_name(gene), **gene.settings)
    builder.close_link()
    builder.add("readout", READOUTS[genome.readout])
    for gene in genome.head:
        LAYER_TYPES[gene.kind].emit(builder, node_name(gene), **gene.settings)
    builder.add("classifier", "linear", units=outputs)
    builder.add("logits", "scale", factor=_LOGIT_SCALES[genome.readout])
    return _without_cancelled_biases(builder.finish())


def _without_cancelled_biases(graph: Graph) -> Graph:
    """Drop the biases that batch normalisation subtracts again, even through pooling."""
    normalised: set[str] = set()
    for node in reversed(graph.nodes):
        if node.operation == "batch_norm" or (node.operation.endswith("_pool") and node.name in normalised):
            normalised.update(node.inputs)
    nodes = (
        Node(node.name, node.operation, node.inputs, {**node.arguments, "bias": False})
        if node.operation == "conv" and node.name in normalised
        else node
        for node in graph.nodes
    )
    return Graph(graph.input_shape, tuple(nodes))


def label_of(gene: Gene) -> str:
    layer = LAYER_TYPES.get(gene.kind)
    return layer.label.format(**gene.settings).removesuffix("/1") if layer else gene.kind


def describe(genome: Genome) -> str:
    """Print every setting and no gene id, so that equal lines mean equal trainings."""
    features, head = map(label_of, genome.features), map(label_of, genome.head)
    training = genome.training
    return (
        f"{' '.join([*features, READOUTS[genome.readout], *head])} | {training.optimiser}"
        f" lr*{training.learning_rate:g} decay*{training.weight_decay:g} batch{training.batch_size}"
        f" smooth{training.label_smoothing:g}"
        + (f" shift{training.shift:g}" if training.shift else "")
        + (" flip" if training.flip else "")
        + (" resize" if training.resize else "")
    )
