"""GraSP pruning (Wang, Zhang and Grosse, 2020): keep the weights that preserve the flow of the gradient."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.supermodel.network import Stage
from ensemble.supermodel.paper.examples import LabelledImages, of_each_class

# The authors' value. It keeps the softmax smooth.
_TEMPERATURE = 200.0
_IMAGES_PER_CLASS = 10
_BATCH = 128
Masks = dict[str, Tensor]


def connections(network: nn.Module) -> dict[str, Tensor]:
    """List the weights of convolutions and dense layers."""
    return {f"{name}.weight": each.get_parameter("weight") for name, each in network.named_modules() if _connects(each)}


def _connects(module: nn.Module) -> bool:
    if isinstance(module, Stage):
        return module.layer.operation in ("conv", "linear")
    return isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear)


def grasp_scores(network: nn.Module, examples: LabelledImages) -> dict[str, Tensor]:
    """Score each weight w by -w·Hg, from the loss's gradient g and Hessian H. The highest are removed."""
    # A copy, so that the running statistics stay as they are.
    network = copy.deepcopy(network).train()
    named = connections(network)
    weights, batches = list(named.values()), np.array_split(np.arange(len(examples)), -(-len(examples) // _BATCH))

    def gradient(rows: np.ndarray, create_graph: bool) -> tuple[Tensor, ...]:
        logits = network(examples.read(rows)) / _TEMPERATURE
        loss = functional.cross_entropy(logits, torch.from_numpy(examples.targets[rows]).to(logits.device))
        return torch.autograd.grad(loss * len(rows) / len(examples), weights, create_graph=create_graph)

    total, product = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    for rows in batches:
        torch._foreach_add_(total, gradient(rows, False))
    for rows in batches:
        torch._foreach_add_(product, torch.autograd.grad(gradient(rows, True), weights, total))
    return {name: -weight.detach() * each for (name, weight), each in zip(named.items(), product, strict=True)}


def grasp_masks(network: nn.Module, examples: LabelledImages, sparsity: float, rng: np.random.Generator) -> Masks:
    """Mark the weights to keep, ranked over the whole network."""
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
