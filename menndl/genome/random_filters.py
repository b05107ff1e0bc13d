"""A trunk of random, untrained filters for signals and volumes, after MultiRocket (Tan et al., 2022).

A few dozen examples are too few to learn filters from, but enough to learn which of thousands of random ones matter.
The trunk's `side` is its number of filters.
"""

import math
from itertools import product

import numpy as np

from menndl.genome.genes import RANDOM_FILTERS, SHORTEST_FOR_SPECTROGRAM, Trunk
from menndl.genome.layers import GraphBuilder
from menndl.graph.graph import INPUT
from menndl.graph.operations import FILTER_TAPS, Shape

DIFFERENCES_NODE, MIXING_NODE = "differences", "mixing"
# By the number of axes. The first readout is over the whole. The second has a volume's parts, or a signal's intervals.
GRIDS = {1: (1, 3), 3: (1, 4)}
# A volume has fewer filters, since each gives a feature for each of 64 parts.
FILTER_COUNTS = {1: (4096, 2048, 1024, 512, 256), 3: (64, 32, 16)}
# A volume is averaged down to this side at most, so that a small filter sees structures and not noise.
_VOLUME_SIDE, _VOLUME_KERNEL = 32, 3
_FEWEST_DILATIONS, _MOST_DILATIONS, _FILTERS_IN_A_BANK = 4, 12, 48
# A bank fills whole vector registers.
_LANES = 16
# Intervals are sorted, so they see a signal with no more channels and samples than these.
_INTERVAL_SHAPE = (4, 1024)
# Padding, thresholding and averaging a filter's response take as long as about this many multiply-adds at each sample.
# The responses to a long signal outgrow the processor's cache, as timed on signals of 900 to 55,000 samples.
_OVERHEAD, _OVERHEAD_ON_LONG_SIGNALS = 60, 150


def has_random_filters(trunk: Trunk) -> bool:
    return trunk.architecture == RANDOM_FILTERS


def work_of_one_filter(shape: Shape) -> int:
    channels, *size = shape
    if len(size) == 1:
        overhead = _OVERHEAD_ON_LONG_SIGNALS if size[0] >= SHORTEST_FOR_SPECTROGRAM else _OVERHEAD
        return size[0] * (FILTER_TAPS * channels + overhead)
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
    """Filter the signal and its differences at many dilations, as they are and standardised window by window."""
    (channels, length), graph, features = signal_shape, GraphBuilder(signal_shape, "zeros", 0.0), {}
    count = int(np.clip(trunk.side / (4 * _FILTERS_IN_A_BANK), _FEWEST_DILATIONS, _MOST_DILATIONS))
    dilations = np.unique(np.geomspace(1, max(1, (length - 1) / (FILTER_TAPS - 1)), count).astype(int)).tolist()
    graph.add(f"{DIFFERENCES_NODE}_pad", "edge_pad", sides=(1, 0))
    graph.add(DIFFERENCES_NODE, "fixed_conv", channels=channels, kernel=2, stride=1)
    filters = _LANES * max(1, round(trunk.side / (4 * len(dilations) * _LANES)))
    for source, local, dilation in product((INPUT, DIFFERENCES_NODE), (False, True), dilations):
        name = f"{'local_' * local}filters_on_{source}_{dilation}"
        graph.add(name, "filter_bank", (source,), filters=filters, dilation=dilation, local=local)
        features[name] = graph.shape[0]
    if trunk.grid > 1:
        graph.add("coarse", "mean_pool", (INPUT,), size=math.ceil(length / _INTERVAL_SHAPE[1]))
        if channels > _INTERVAL_SHAPE[0]:
            graph.add(MIXING_NODE, "fixed_conv", channels=_INTERVAL_SHAPE[0], kernel=1, stride=1)
        graph.add("quantiles", "interval_quantiles")
        features[graph.last] = graph.shape[0]
    graph.add("readout", "side_by_side", tuple(features), width=sum(features.values()))
    return graph
