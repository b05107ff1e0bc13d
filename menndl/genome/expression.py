"""Express a genome as a graph of operations, and describe it as a line of text."""

import math

from menndl.genome.backbones import trunk_builder
from menndl.genome.encoder_decoder import LEVEL, level_label, map_graph
from menndl.genome.genes import MAP, SIMPLE, Gene, Genome, Trunk
from menndl.genome.layers import LAYER_TYPES, GraphBuilder
from menndl.genome.random_filters import has_random_filters
from menndl.graph.graph import SHRINK, Graph, Node
from menndl.graph.operations import Shape

READOUTS = {"max": "global_max", "mean": "global_mean", "flatten": "flatten"}
# Maxima and long flat vectors give large first logits, which would waste the early steps.
_LOGIT_SCALES = {"max": 0.25, "mean": 1.0, "flatten": 0.25}
# As many axes as examples would span the examples.
MOST_HEAD_AXES, EXAMPLES_PER_AXIS, WAVES_PER_AXIS = 128, 5, 64


def node_name(gene: Gene) -> str:
    return f"{gene.kind}_{gene.id}"


def to_graph(genome: Genome, image_shape: Shape, outputs: int) -> Graph:
    if genome.readout == MAP:
        return map_graph(genome, image_shape, outputs)
    if genome.trunk:
        return _on_trunk(genome.trunk, image_shape, outputs)
    builder = GraphBuilder(image_shape, genome.padding, genome.training.drop_path)
    if genome.spectrogram:
        builder.add_spectrogram()
    if genome.shrink > 1:
        builder.add(SHRINK, "mean_pool", size=genome.shrink)
    for gene in genome.features:
        LAYER_TYPES[gene.kind].emit(builder, node_name(gene), **gene.settings)
    builder.close_link()
    builder.add("readout", READOUTS[genome.readout])
    for gene in genome.head:
        LAYER_TYPES[gene.kind].emit(builder, node_name(gene), **gene.settings)
    builder.add("classifier", "linear", units=outputs)
    builder.add("logits", "scale", factor=_LOGIT_SCALES[genome.readout])
    return _without_cancelled_biases(builder.finish())


def head_graph(trunk: Trunk, image_shape: Shape, outputs: int, axes: int, waves: int) -> Graph:
    """Give the graph of a frozen trunk with its head."""
    builder = trunk_builder(trunk, image_shape)
    builder.add("basis", "kernel_features", axes=axes, waves=waves)
    builder.add("classifier", "linear", units=outputs)
    return builder.finish()


def largest_head_graph(trunk: Trunk, image_shape: Shape, outputs: int, examples: float = math.inf) -> Graph:
    """Give the largest graph that a head on this many examples can have. Its fit settles the size."""
    axes = max(1, int(min(MOST_HEAD_AXES, examples / EXAMPLES_PER_AXIS)))
    return head_graph(trunk, image_shape, outputs, axes, WAVES_PER_AXIS * axes)


def _on_trunk(trunk: Trunk, image_shape: Shape, outputs: int) -> Graph:
    builder = trunk_builder(trunk, image_shape)
    if trunk.architecture == SIMPLE:
        builder.add("classifier", "linear", units=outputs)
        return builder.finish()
    if trunk.is_frozen:
        return largest_head_graph(trunk, image_shape, outputs)
    builder.add("head_norm", "batch_norm")
    builder.add("classifier", "linear", units=outputs)
    builder.add("logits", "scale", factor=trunk.output_scale / trunk.grid)
    return builder.finish()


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
    if gene.kind == LEVEL:
        return level_label(gene)
    layer = LAYER_TYPES.get(gene.kind)
    label = layer.label.format(**gene.settings).removesuffix("/1") if layer else gene.kind
    dilation = gene.settings.get("dilation", 1)
    return label + f"-d{dilation}" * (dilation != 1) + "-se" * bool(gene.settings.get("excite"))


def trunk_label(trunk: Trunk) -> str:
    if trunk.architecture == SIMPLE:
        return f"shrink{trunk.side} " * (trunk.side > 1) + "flatten"
    if has_random_filters(trunk):
        return f"{trunk.source}{trunk.side} grid{trunk.grid}"
    frozen = "frozen" if trunk.is_frozen else f"frozen{trunk.frozen}" + " fixed-depthwise" * trunk.fixed_depthwise
    return (
        f"{trunk.source} at{trunk.side} stages{trunk.cut} {frozen} grid{trunk.grid}"
        + " every-stage" * trunk.every_stage
        + (f" outputs*{trunk.output_scale:g}" if trunk.output_scale != 1 else "")
    )


def describe(genome: Genome) -> str:
    """Print every setting and no gene id, so that equal lines mean equal trainings."""
    features, head = map(label_of, genome.features), map(label_of, genome.head)
    training, trunk = genome.training, genome.trunk
    if trunk and genome.family == "simple":
        return f"{trunk_label(trunk)} | {training.optimiser}"
    if trunk and genome.is_frozen:
        return f"{trunk_label(trunk)} | kernel-ridge bandwidth*{trunk.bandwidth:g}"
    optional = {
        f"shift{training.shift:g}": training.shift,
        "flip": training.flip,
        "flip-vertical": training.flip_vertical,
        "quarter-turns": training.quarter_turns,
        f"rotate{training.rotate:g}": training.rotate,
        f"zoom{training.zoom:g}": training.zoom,
        f"brightness{training.brightness:g}": training.brightness,
        f"layer-decay{training.layer_decay:g}": training.layer_decay != 1,
        f"patch*{training.patch_side:g} foreground{training.foreground:g} dice{training.dice:g}": genome.readout == MAP,
        "resize": training.resize,
        f"mix{training.mix:g}": training.mix,
        f"erase{training.erase:g}": training.erase,
        f"droppath{training.drop_path:g}": training.drop_path,
        "average": training.average,
        "focus": training.focus,
        training.anneal: training.anneal != "linear",
    }
    padding = [f"pad-{genome.padding}"] * (genome.padding != "zeros")
    front_end = ["spectrogram"] if genome.spectrogram else []
    if genome.shrink > 1:
        front_end.append(f"shrink{genome.shrink}")
    if genome.readout == MAP:
        layers = [*([f"{trunk.source} stages{trunk.cut} frozen{trunk.frozen}"] if trunk else []), *features]
    else:
        layers = [trunk_label(trunk)] if trunk else [*front_end, *padding, *features, READOUTS[genome.readout], *head]
    return " ".join(
        [
            *(*layers, "|", training.optimiser),
            f"lr*{training.learning_rate:g} decay*{training.weight_decay:g} batch{training.batch_size}",
            f"smooth{training.label_smoothing:g}",
            *(word for word, on in optional.items() if on),
        ]
    )
