"""Momentum whose update is orthogonalised (Jordan et al., 2024), for convolutions. torch's own takes only matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.8
_ITERATIONS = 3
_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """Holds each layer's filters at unit length on average, in place of weight decay."""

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
        """For a trained network, whose function a change of scale would upset."""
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
    """Newton-Schulz steps that push every singular value towards one."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
