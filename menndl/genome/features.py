"""Describe a genome by a fixed list of numbers, from which a regressor can learn. One mutation moves it by about 1."""

import math
from collections import Counter
from typing import cast

import numpy as np

from menndl.genome.genes import Genome
from menndl.genome.layers import CUSTOM_LAYERS
from menndl.graph.graph import Cost, Graph, Node

_CATEGORIES = {
    "optimiser": ("sgd", "adamw", "muon"),
    "anneal": ("cosine", "late"),
    "readout": ("max", "mean", "flatten"),
    "padding": ("replicate", "circular"),
}
_SHARES = {
    "activation": ("relu", "gelu", "silu"),
    "norm": ("layer",),
    "pooling": ("mean",),
    "block": ("residual", "bottleneck", "inverted"),
}


def features_of(genome: Genome, graph: Graph) -> list[float]:
    footprints, training = graph.footprints(), genome.training
    cost, chosen = Cost.of(footprints.values()), {**vars(training), **vars(genome)}
    filters = [
        node for node in graph.nodes if node.operation in ("conv", "depthwise_conv") and "projection" not in node.name
    ]
    shapes = np.log2([(footprints[node.name].shape[0], max(footprints[node.name].shape[1:])) for node in filters])
    # The width, resolution and reach of the filters at the start, the middle and the end.
    reaches = [math.log2(_extent(node)) for node in filters]
    profile = [np.interp((0, 0.5, 1), np.linspace(0, 1, len(filters)), values) for values in (*shapes.T, reaches)]
    side = max(graph.input_shape[1:])
    field = 1 + sum((_extent(node) - 1) * side / 2**size for node, size in zip(filters, shapes[:, 1], strict=True))
    counts = Counter(node.operation for node in graph.nodes)
    activations = sum(counts[name] for name in _SHARES["activation"])
    return [
        *np.log2(
            [cost.macs, cost.parameters**0.5, cost.activations**0.5, len(filters) ** 2, field, training.batch_size]
        ),
        *(0.7 * np.concatenate(profile)),
        *(math.log2(1 + counts[name]) for name in ("whiten", "linear", "add", "channel_gate", "max_pool", "dropout")),
        *(3 * min(1, count / len(filters)) for count in (counts["batch_norm"], activations)),
        *(0.7 * (chosen[name] == value) for name, values in _CATEGORIES.items() for value in values),
        *(_share(genome, name, value) for name, values in _SHARES.items() for value in values),
        *(float(any(gene.kind == kind for gene in genome.features)) for kind in sorted(CUSTOM_LAYERS)),
        1.5 * math.log2(training.learning_rate),
        0.5 * math.log2(0.25 + training.weight_decay),
        *(
            8 * training.label_smoothing,
            12 * training.shift,
            2 * training.mix,
            3 * training.erase,
            5 * training.drop_path,
        ),
        *(0.5 * training.flip, 0.7 * training.resize, 0.5 * training.average, 0.5 * training.focus),
        *(0.5 * training.flip_vertical, 0.5 * training.quarter_turns, math.log1p(training.rotate) / 3),
        *(5 * training.zoom, 3 * training.brightness, 1.5 * math.log2(genome.shrink)),
    ]


def _extent(node: Node) -> int:
    kernel, dilation = cast(int, node.arguments["kernel"]), cast(int, node.arguments.get("dilation", 1))
    return 1 + dilation * (kernel - 1)


def _share(genome: Genome, setting: str, value: str) -> float:
    values = [gene.settings[setting] for gene in genome.genes if setting in gene.settings]
    return values.count(value) / max(1, len(values))
