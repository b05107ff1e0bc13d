"""The optimisers that a genome may name, each with the usual values that its factors multiply."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from menndl.genome.genes import Training

# torch's own Muon takes only matrices.
_MOMENTUM = 0.8
_ITERATIONS = 3
_QUINTIC = (3.4445, -4.7750, 2.0315)
_PRETRAINED_RATE = 0.2


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for convolutions (Jordan et al., 2024). It holds filters at a fixed mean length."""

    # Tells GradScaler to hand over its scale and verdict as tensors, and not to wait for the device to read them.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, parameters: Iterable[Tensor], lr: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": lr})
        # float16 has too little range for the iteration.
        self._dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self._lengths: dict[Tensor, float] = {}

    def keep_present_lengths(self) -> None:
        """Hold each layer at its present length and not at one, which would upset a trained network."""
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self._lengths = {weight: float(weight.detach().norm()) / len(weight) ** 0.5 for weight in weights}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                gradient = weight.grad
                if hasattr(self, "grad_scale"):
                    gradient = torch.where(self.found_inf > 0, 0, gradient / self.grad_scale)
                momentum = self.state[weight]["momentum"].mul_(_MOMENTUM).add_(gradient)
                # Flattening in memory order is free, and the order of the columns does not matter.
                direction = gradient.add(momentum, alpha=_MOMENTUM).permute(0, 2, 3, 1)
                update = _orthogonalised(direction.flatten(1).to(self._dtype)).reshape(direction.shape)
                length = self._lengths.get(weight, 1.0)
                # Pruning can leave a layer with no weights at all.
                weight.mul_(length * len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
                weight.sub_(update.permute(0, 3, 1, 2), alpha=length * group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Take Newton-Schulz steps that push every singular value towards one."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def _sgd(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    rate, decay = 0.1 * training.learning_rate, 5e-4 * training.weight_decay
    return [SGD(parameters, rate, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)]


def _adamw(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    return [AdamW(parameters, 3e-3 * training.learning_rate, weight_decay=0.05 * training.weight_decay, fused=True)]


def _muon(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    filters = Muon([each for each in parameters if each.ndim == 4], 0.06 * training.learning_rate, dtype)
    return [filters, *_adamw([each for each in parameters if each.ndim != 4], training, dtype)]


def _fine_tuning(parameters: list[Tensor], training: Training, dtype: torch.dtype) -> list[Optimizer]:
    """Use AdamW, and slow it down for all but the classifier's weight and bias."""
    slower = replace(training, learning_rate=_PRETRAINED_RATE * training.learning_rate)
    return [*_adamw(parameters[:-2], slower, dtype), *_adamw(parameters[-2:], training, dtype)]


OPTIMISERS: dict[str, Callable[[list[Tensor], Training, torch.dtype], list[Optimizer]]] = {
    "sgd": _sgd,
    "adamw": _adamw,
    "muon": _muon,
    "fine-tune": _fine_tuning,
}
