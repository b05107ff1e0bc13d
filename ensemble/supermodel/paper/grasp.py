"""GraSP pruning (Wang, Zhang and Grosse, 2020): keep the weights that preserve the flow of the gradient."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.supermodel.network import Stage
from ensemble.supermodel.training import Examples, labels_for

# The authors' value. It keeps the softmax smooth.
_TEMPERATURE = 200.0
_IMAGES_PER_CLASS = 10
_BATCH = 128
Masks = dict[str, Tensor]


def connections(network: nn.Module) -> dict[str, Tensor]:
    """The weights of convolutions and dense layers."""
    return {f"{name}.weight": each.get_parameter("weight") for name, each in network.named_modules() if _connects(each)}


def _connects(module: nn.Module) -> bool:
    if isinstance(module, Stage):
        return module.layer.operation in ("conv", "linear")
    return isinstance(module, nn.Conv2d | nn.Linear)


def grasp_scores(network: nn.Module, examples: Examples) -> dict[str, Tensor]:
    """-w·Hg for each weight w, where g and H are the loss's gradient and Hessian. The highest are removed."""
    # A copy, so that the running statistics stay as they are.
    network = copy.deepcopy(network).train()
    named = connections(network)
    weights, batches = list(named.values()), np.array_split(examples.positions, -(-len(examples) // _BATCH))

    def gradient(positions: np.ndarray, create_graph: bool) -> tuple[Tensor, ...]:
        images = examples.read(positions)
        loss = functional.cross_entropy(network(images) / _TEMPERATURE, labels_for(examples, positions, images))
        return torch.autograd.grad(loss * len(positions) / len(examples), weights, create_graph=create_graph)

    total, product = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    for positions in batches:
        torch._foreach_add_(total, gradient(positions, False))
    for positions in batches:
        torch._foreach_add_(product, torch.autograd.grad(gradient(positions, True), weights, total))
    return {name: -weight.detach() * each for (name, weight), each in zip(named.items(), product, strict=True)}


def grasp_masks(network: nn.Module, examples: Examples, sparsity: float, rng: np.random.Generator) -> Masks:
    """True for the weights to keep, ranked over the whole network."""
    scores = grasp_scores(network, of_each_class(examples, _IMAGES_PER_CLASS, rng))
    flat = torch.cat([score.flatten() for score in scores.values()])
    keep = torch.zeros_like(flat, dtype=torch.bool)
    keep[flat.argsort(stable=True)[: round((1 - sparsity) * len(flat))]] = True
    parts = keep.split([score.numel() for score in scores.values()])
    return {name: part.reshape(score.shape) for (name, score), part in zip(scores.items(), parts, strict=True)}


@torch.no_grad()
def apply_masks(network: nn.Module, masks: Masks) -> None:
    for name, mask in masks.items():
        network.get_parameter(name).mul_(mask)


def of_each_class(examples: Examples, count: int, rng: np.random.Generator) -> Examples:
    shuffled = examples.draw(len(examples), rng)
    truth = shuffled.truth
    return shuffled.only(np.concatenate([np.flatnonzero(truth == label)[:count] for label in np.unique(truth)]))
