"""A trunk of random, untrained filters for signals and volumes, after ROCKET (Dempster et al., 2020).

A few dozen examples are too few to learn filters from, but enough to learn which of thousands of random ones matter.
The trunk's `side` is its number of filters.
"""

import math

import numpy as np

from menndl.genome.genes import Trunk
from menndl.genome.layers import GraphBuilder
from menndl.graph.graph import INPUT
from menndl.graph.operations import Shape

RANDOM_FILTERS, DIFFERENCES_NODE = "random-filters", "differences"
# By the number of axes. The readouts are over the whole, and in parts, which keeps roughly where a pattern is.
GRIDS = {1: (1, 3), 3: (1, 4)}
# A volume has fewer filters, since each gives a feature for each of 64 parts.
FILTER_COUNTS = {1: (4096, 2048, 1024, 512, 256), 3: (64, 32, 16)}
# A volume is averaged down to this side at most, so that a small filter sees structures and not noise.
_VOLUME_SIDE, _VOLUME_KERNEL = 32, 3
_KERNEL, _DILATIONS = 9, 10
# Padding, thresholding and averaging a filter's response take as long as about this many multiply-adds at each sample.
_OVERHEAD = 60


def has_random_filters(trunk: Trunk) -> bool:
    return trunk.architecture == RANDOM_FILTERS


def work_of_one_filter(shape: Shape) -> int:
    channels, *size = shape
    if len(size) == 1:
        return size[0] * (_KERNEL * channels + _OVERHEAD)
    places = math.prod(math.ceil(side / _shrink(shape)) for side in size)
    return places * (_VOLUME_KERNEL**3 * channels + _OVERHEAD)


def random_filter_builder(trunk: Trunk, shape: Shape) -> GraphBuilder:
    return (_for_signals if len(shape) == 2 else _for_volumes)(trunk, shape)


def _shrink(volume_shape: Shape) -> int:
    return math.ceil(max(volume_shape[1:]) / _VOLUME_SIDE)


def _for_volumes(trunk: Trunk, volume_shape: Shape) -> GraphBuilder:
    """Measure, in each part of the volume, how much of it each filter responds to."""
    graph = GraphBuilder(volume_shape, "zeros", 0.0)
    graph.add("shrink", "mean_pool", size=_shrink(volume_shape))
    graph.add("filters", "conv", channels=trunk.side, kernel=_VOLUME_KERNEL, stride=1, bias=True)
    graph.add("responses", "hard_sigmoid")
    graph.add("parts", "mean_pool", size=math.ceil(max(graph.shape[1:]) / trunk.grid))
    graph.add("readout", "flatten")
    return graph


def _for_signals(trunk: Trunk, signal_shape: Shape) -> GraphBuilder:
    """Filter the signal and its differences at many dilations. Measure how often, and how far, each is above zero."""
    (channels, length), graph = signal_shape, GraphBuilder(signal_shape, "zeros", 0.0)
    dilations = np.unique(np.geomspace(1, max(1, (length - 1) / (_KERNEL - 1)), _DILATIONS).astype(int)).tolist()
    graph.add(f"{DIFFERENCES_NODE}_pad", "edge_pad", sides=(1, 0))
    graph.add(DIFFERENCES_NODE, "fixed_conv", channels=channels, kernel=2, stride=1)
    filters, features, count = math.ceil(trunk.side / (2 * len(dilations))), [], 0
    for kind, source in (("values", INPUT), ("slopes", DIFFERENCES_NODE)):
        for dilation in dilations:
            name, reach = f"{kind}_{dilation}", dilation * (_KERNEL // 2)
            graph.add(f"{name}_pad", "edge_pad", (source,), sides=(reach, reach))
            graph.add(
                name, "conv", channels=filters, kernel=_KERNEL, stride=1, bias=True, dilation=dilation, padding=(0,)
            )
            for activation in ("hard_sigmoid", "relu")[: 2 if trunk.grid == 1 else 1]:
                graph.add(f"{name}_{activation}", activation, (name,))
                if trunk.grid == 1:
                    graph.add(f"{graph.last}_mean", "global_mean")
                else:
                    graph.add(f"{graph.last}_pool", "mean_pool", size=math.ceil(length / trunk.grid))
                    graph.add(f"{graph.last}_flat", "flatten")
                features.append(graph.last)
                count += graph.shape[0]
    graph.add("readout", "gather", tuple(features), picks=tuple(range(count)))
    return graph
