"""Static skill selection, the paper's Algorithm 1: a mask of the weights for each class, tried on unsure images."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from ensemble.supermodel.paper.examples import LabelledImages, of_each_class
from ensemble.supermodel.paper.grasp import connections

_IMAGES_PER_CLASS = 32
# For each weight tensor, one row of packed bits for each class.
PackedMasks = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class GradientStatistics:
    """One class's gradients: for each weight, the share that are positive, and the mean of weight × gradient."""

    support: Tensor
    saliency: Tensor

    def by_quorum(self, share: float) -> Tensor:
        """Keep the weights that this share of the images support. The paper's share is 1."""
        return self.support >= share

    def by_saliency(self, dropped: float) -> Tensor:
        worst = self.saliency.kthvalue(max(1, round(dropped * len(self.saliency)))).values
        return (self.saliency > worst) | (self.saliency >= 0)


def gradient_statistics(
    network: nn.Module, examples: LabelledImages, classes: int, rng: np.random.Generator
) -> Iterator[GradientStatistics]:
    weights, chosen = list(connections(network).values()), of_each_class(examples, _IMAGES_PER_CLASS, rng)
    flat = torch.cat([weight.detach().flatten() for weight in weights])
    for label in range(classes):
        positive, total = torch.zeros_like(flat), torch.zeros_like(flat)
        rows = np.flatnonzero(chosen.targets == label)
        for row in rows:
            # The logarithm's gradient has the confidence's signs, and does not vanish as soon.
            confidence = network(chosen.read(slice(row, row + 1))).double().log_softmax(1)[0, label]
            gradient = torch.cat([each.flatten() for each in torch.autograd.grad(confidence, weights)])
            positive += gradient > 0
            total += gradient * float(confidence.detach().exp())
        yield GradientStatistics(positive / max(1, len(rows)), flat * total / max(1, len(rows)))


def packed(network: nn.Module, keep: Tensor) -> dict[str, np.ndarray]:
    """Pack one class's mask into bits."""
    weights = connections(network)
    parts = keep.cpu().split([weight.numel() for weight in weights.values()])
    return {name: np.packbits(part.numpy()) for name, part in zip(weights, parts, strict=True)}


@torch.no_grad()
def masked_confidences(network: nn.Module, masks: PackedMasks, images: Tensor) -> np.ndarray:
    """Compute each class's confidence under its own mask, shaped (images, classes)."""
    columns = []
    for label in range(len(next(iter(masks.values())))):
        weights = {}
        for name, bits in masks.items():
            weight = network.get_parameter(name)
            keep = np.unpackbits(bits[label], count=weight.numel()).reshape(weight.shape)
            weights[name] = weight * torch.from_numpy(keep).to(weight.device)
        columns.append(functional_call(network, weights, images).softmax(1)[:, label])
    return torch.stack(columns, 1).cpu().numpy()


def static_decisions(logits: np.ndarray, confidences: np.ndarray, alpha: float) -> np.ndarray:
    """Pick the likeliest class whose mask makes it sure, or else the one that its mask makes most confident."""
    sure = confidences > alpha
    return np.where(sure.any(1), np.where(sure, logits, -np.inf).argmax(1), confidences.argmax(1))
