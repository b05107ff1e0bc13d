"""Draw the weights of a trunk of random filters."""

import numpy as np
import torch
from torch import Tensor, nn

from menndl.genome.random_filters import DIFFERENCES_NODE
from menndl.graph.graph import Graph
from menndl.nn.network import Network
from menndl.store.files import Arrays

# The deviation of a response. The hard sigmoid is then nearly a step, but one that rounding errors cannot flip.
_RESPONSE_DEVIATION = 40.0
# The other filters sum to zero, and so see a signal's shape whatever its level.
_SHARE_THAT_SEE_THE_LEVEL = 0.25
_MOST_CHANNELS_IN_A_FILTER = 8


@torch.no_grad()
def draw_filters(graph: Graph, sample: Tensor) -> Arrays:
    """Draw the filters, with thresholds in the spread of their responses to the sample. Every worker gets the same.

    A threshold is no single response: thousands of those would be equations from which to solve for the signals.
    """
    network, rng = Network(graph).eval(), np.random.default_rng(0)
    if any(node.name == DIFFERENCES_NODE for node in graph.nodes):
        differences = torch.eye(sample.shape[1])[..., None, None] * torch.tensor([-1.0, 1.0])
        network.get_buffer(f"{DIFFERENCES_NODE}.weight").copy_(differences)

    @torch.no_grad()
    def set_thresholds(bank: nn.Conv2d | nn.Conv3d, inputs: object, output: Tensor) -> None:
        responses = output.movedim(1, 0).flatten(1)
        deviations = responses.std(1)
        thresholds = responses.mean(1) + deviations * torch.from_numpy(rng.normal(size=len(responses)))
        scale = _RESPONSE_DEVIATION / deviations.clamp(min=1e-3)
        bank.weight.mul_(scale.view(-1, *[1] * (bank.weight.ndim - 1)))
        bank.get_parameter("bias").copy_(-scale * thresholds)

    for bank in network.children():
        if isinstance(bank, nn.Conv2d | nn.Conv3d):
            bank.weight.copy_(torch.from_numpy(_filters(tuple(bank.weight.shape), rng)))
            bank.get_parameter("bias").zero_()
            bank.register_forward_hook(set_thresholds)
    network(sample.cpu())
    return network.weights()


def _filters(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw filters that each read one channel, or a few."""
    weights, (count, channels) = rng.normal(size=shape).reshape(*shape[:2], -1), shape[:2]
    centred = rng.random(count) > _SHARE_THAT_SEE_THE_LEVEL
    weights[centred] -= weights[centred].mean(axis=-1, keepdims=True)
    read = ((1 + min(channels, _MOST_CHANNELS_IN_A_FILTER)) ** rng.random((count, 1))).astype(int)
    return (weights * (rng.random((count, channels)).argsort(axis=1) < read)[..., None]).reshape(shape)
