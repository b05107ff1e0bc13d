"""Give a network its pretrained weights, and the mapping from the run's pixels to what they expect."""

from collections.abc import Sequence

import numpy as np
import torch

from menndl.genome.backbones import INPUT_NODE, Backbone, trunk_graph
from menndl.genome.genes import Trunk
from menndl.graph.joining import join
from menndl.graph.operations import Shape
from menndl.nn.network import Network, built
from menndl.store.backbone_file import Pretrained
from menndl.store.files import Arrays
from menndl.task.inputs import Preprocessing

# Where the data has no known white, this many standard deviations either side of its mean are black and white.
_DEVIATIONS_TO_WHITE = 3


def input_weights(preprocessing: Preprocessing, backbone: Backbone) -> Arrays:
    """Compute the linear map from the run's normalised channels to the backbone's normalised colours.

    One channel becomes grey, two become red and blue, and more than three are averaged in three neighbouring groups.
    """
    if preprocessing.dims == 1:
        # A backbone sees a signal's spectrogram, which has a scale of its own.
        channels = len(preprocessing.mean)
        preprocessing = Preprocessing(preprocessing.image_shape, (0.0,) * channels, (1.0,) * channels)
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    darkest, brightest = preprocessing.value_range or (-np.inf, np.inf)
    if preprocessing.pixel_type == "uint8" and brightest > 127:
        black, white = np.zeros_like(mean), np.full_like(mean, 255)
    else:
        black = np.maximum(darkest, mean - _DEVIATIONS_TO_WHITE * std)
        white = np.minimum(brightest, mean + _DEVIATIONS_TO_WHITE * std)
        if len(mean) == 3 and std.max() < _DEVIATIONS_TO_WHITE * std.min() and white.min() > black.max():
            # Channels of a like range are colours, whose balance is kept.
            black, white = np.full(3, black.min()), np.full(3, white.max())
    span = np.where(white > black, white - black, 1)
    mixing = torch.nn.functional.adaptive_avg_pool1d(torch.eye(len(mean)), 3).T.numpy()
    weight = mixing * (std / span) / np.array(backbone.std)[:, None]
    bias = (mixing @ ((mean - black) / span) - backbone.mean) / backbone.std
    return {f"{INPUT_NODE}.weight": weight.astype("f4"), f"{INPUT_NODE}.bias": bias.astype("f4")}


def load_trunk(network: Network, pretrained: Pretrained, preprocessing: Preprocessing) -> list[str]:
    """Load the trunk of a network that is to be fine-tuned, and start its classifier at zero. Name what was loaded."""
    own, given = network.state_dict(), {**pretrained.weights, **input_weights(preprocessing, pretrained.backbone)}
    network.load_state_dict({name: torch.tensor(given[name]) for name in own if name in given}, strict=False)
    own["classifier.weight"].zero_()
    return [name for name in own if name in given]


def feature_network(trunks: Sequence[Trunk], weights: Arrays, image_shape: Shape) -> tuple[Network, list[int]]:
    """Build one network that gives several trunks' features side by side, and say how many each has."""
    joined = join([(trunk_graph(trunk, image_shape), weights) for trunk in trunks])
    footprints = joined.graph.footprints()
    return built(joined.side_by_side(), joined.weights), [footprints[name].shape[0] for name in joined.outputs]
