"""One training step: its number format, its learning rate and its update. It never waits for the device."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.genome.genes import Training
from menndl.nn.network import to_arrays
from menndl.store.files import Arrays
from menndl.task import Task
from menndl.training.optimisers import OPTIMISERS, Muon

LOSSES: dict[str, Callable[[Tensor, Tensor, Training], Tensor]] = {
    "cross_entropy": lambda logits, targets, training: functional.cross_entropy(
        logits, targets, label_smoothing=training.label_smoothing
    ),
}
EXAMPLE_LOSSES = {"cross_entropy": partial(functional.cross_entropy, reduction="none")}
_WARM_UP, _AVERAGED_SHARE = 0.1, 0.05
# From the share of the annealing that is left to the share of the peak learning rate.
_ANNEALING: dict[str, Callable[[float], float]] = {
    "linear": lambda left: left,
    "cosine": lambda left: math.sin(math.pi / 2 * min(1, left)) ** 2,
    "late": lambda left: min(1, 3 * left),
}


class Loss(Protocol):
    def __call__(self, logits: Tensor, targets: Tensor, positions: np.ndarray) -> Tensor:
        """Compute a batch's mean loss. `positions` are those of its images in their source."""


def supervised_loss(task: Task, training: Training) -> Loss:
    return lambda logits, targets, positions: LOSSES[task.loss](logits, targets, training)


def weighted_loss(task: Task, training: Training, class_weights: Tensor) -> Loss:
    losses = partial(EXAMPLE_LOSSES[task.loss], label_smoothing=training.label_smoothing)
    return lambda logits, targets, positions: (losses(logits, targets) * class_weights[targets]).mean()


def training_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    listed = any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    # Emulated bfloat16 is slower than float32, and torch runs it natively only through oneDNN.
    native = listed and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def warm_up_and_anneal(progress: float, anneal: str = "linear") -> float:
    """Give the share of the peak learning rate: a straight line up, then one of three curves down to nothing."""
    return max(1e-3, min(progress / _WARM_UP, _ANNEALING[anneal]((1 - progress) / (1 - _WARM_UP))))


class WeightAverage:
    """Keep a moving average of a network's weights and statistics over the latest twentieth of its schedule."""

    def __init__(self, network: nn.Module) -> None:
        self._current = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
        self.averages = [tensor.clone() for tensor in self._current]

    def update(self, progress_made: float) -> None:
        torch._foreach_lerp_(self.averages, self._current, min(1.0, progress_made / _AVERAGED_SHARE))

    def apply(self) -> None:
        torch._foreach_copy_(self._current, self.averages)


class ScheduleClock:
    """Track progress by the steps, or by the clock if that runs ahead, so the rate anneals in time."""

    def __init__(
        self, steps: int, done: float, seconds: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._steps, self._done, self._seconds, self._clock = steps, done, seconds, clock
        self._began = clock()

    def progress(self, step: int) -> float:
        by_steps = step / self._steps
        if self._seconds is None:
            return by_steps
        spent = (self._clock() - self._began) / max(self._seconds, 1e-9)
        return min(1.0, max(by_steps, self._done + (1 - self._done) * spent))


class TrainingStep:
    """Update a network from one batch. `trained` says that its weights have been trained before."""

    def __init__(self, network: nn.Module, training: Training, device: torch.device, trained: bool = False) -> None:
        self._network = network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._device, self._dtype = device, training_dtype(device)
        parameters: list[Tensor] = [each for each in network.parameters() if each.requires_grad]
        self._optimisers = OPTIMISERS[training.optimiser](parameters, training, self._dtype)
        for optimiser in self._optimisers:
            if trained and isinstance(optimiser, Muon):
                optimiser.keep_present_lengths()
        self._peaks = [(group, group["lr"]) for optimiser in self._optimisers for group in optimiser.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def __call__(self, images: Tensor, loss_of: Callable[[Tensor], Tensor], rate: float) -> Tensor:
        """Take a step at this share of the peak learning rate, and return the loss of the batch's logits."""
        for group, peak in self._peaks:
            group["lr"] = peak * rate
        with autocast(self._device, self._dtype):
            logits = self._network(images)
        loss = loss_of(logits.float())
        self._scaler.scale(loss).backward()
        for optimiser in self._optimisers:
            self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        return loss.detach()

    def state(self) -> Arrays:
        return to_arrays(
            {
                f"{position}.{parameter}.{name}": value
                for position, optimiser in enumerate(self._optimisers)
                for parameter, values in optimiser.state_dict()["state"].items()
                for name, value in values.items()
            }
        )

    def load_state(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            position, parameter, name = key.split(".")
            optimiser = self._optimisers[int(position)]
            weight = optimiser.param_groups[0]["params"][int(parameter)]
            value = torch.tensor(array, device=self._device)
            # A fused optimiser walks memory, so its state must be laid out as the weight is.
            optimiser.state[weight][name] = torch.empty_like(weight).copy_(value) if value.ndim else value
