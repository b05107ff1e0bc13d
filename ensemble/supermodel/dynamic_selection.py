"""Dynamic skill selection, the paper's Algorithm 2: raise the confidence on an unsure image by gradient ascent."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call


def smooth_max(confidences: Tensor) -> Tensor:
    return (confidences * confidences.softmax(-1)).sum(-1)


@torch.enable_grad()
def ascend(network: nn.Module, image: Tensor, step_size: float, steps: int, alpha: float) -> np.ndarray:
    """The class probabilities after each step, until one exceeds `alpha`. It works on a copy of the weights."""
    weights = {name: weight.detach().requires_grad_() for name, weight in network.named_parameters()}
    probabilities, path = functional_call(network, weights, image[None]).softmax(1)[0], []
    for _ in range(steps):
        gradients = torch.autograd.grad(smooth_max(probabilities), list(weights.values()))
        weights = {
            name: weight.detach().add(gradient, alpha=step_size).requires_grad_()
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        probabilities = functional_call(network, weights, image[None]).softmax(1)[0]
        path.append(probabilities.detach().cpu().numpy())
        if path[-1].max() > alpha:
            break
    return np.stack(path)


def dynamic_verdict(path: np.ndarray, alpha: float, fallback: int) -> int:
    return next((int(probabilities.argmax()) for probabilities in path if probabilities.max() > alpha), fallback)
