"""A trunk of random, untrained filters for signals, after ROCKET (Dempster et al., 2020) and its successors.

A few dozen signals are too few to learn filters from, but enough to learn which of thousands of random ones matter.
The trunk's `side` is its number of filters.
"""

import math

import numpy as np

from menndl.genome.genes import Trunk
from menndl.genome.layers import GraphBuilder
from menndl.graph.graph import INPUT
from menndl.graph.operations import Shape

RANDOM_FILTERS, DIFFERENCES_NODE = "random-filters", "differences"
# The readouts: over the whole signal, and in thirds, which keeps roughly where a pattern is.
GRIDS = (1, 3)
_KERNEL, _DILATIONS = 9, 10
# Padding, thresholding and averaging a filter's response take as long as about this many multiply-adds at each sample.
_OVERHEAD = 60


def has_random_filters(trunk: Trunk) -> bool:
    return trunk.architecture == RANDOM_FILTERS


def work_of_one_filter(signal_shape: Shape) -> int:
    channels, length = signal_shape
    return length * (_KERNEL * channels + _OVERHEAD)


def random_filter_builder(trunk: Trunk, signal_shape: Shape) -> GraphBuilder:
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
