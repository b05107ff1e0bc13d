"""The optimisers that a genome may name, each with the usual values that its factors multiply."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from menndl.genome.genes import Training
from menndl.training.muon import Muon


def _sgd(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    rate, decay = 0.1 * training.learning_rate, 5e-4 * training.weight_decay
    return [SGD(parameters, rate, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)]


def _adamw(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    return [AdamW(parameters, 3e-3 * training.learning_rate, weight_decay=0.05 * training.weight_decay, fused=True)]


def _muon(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    filters = Muon([each for each in parameters if each.ndim == 4], 0.06 * training.learning_rate, dtype)
    return [filters, *_adamw([each for each in parameters if each.ndim != 4], training, dtype)]


OPTIMISERS: dict[str, Callable[[list[Tensor], Training, torch.dtype], list[Optimizer]]] = {
    "sgd": _sgd,
    "adamw": _adamw,
    "muon": _muon,
}
