"""The tuned training step. It never waits for the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.genome.genes import Training
from menndl.store.files import Arrays
from menndl.training.muon import Muon
from menndl.training.network import to_arrays
from menndl.training.optimisers import OPTIMISERS
from menndl.training.precision import autocast, training_dtype


class Stepper:
    def __init__(self, network: nn.Module, training: Training, device: torch.device, trained: bool = False) -> None:
        self._network = network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._device, self._dtype = device, training_dtype(device)
        self._smoothing = training.label_smoothing
        self._optimisers = OPTIMISERS[training.optimiser](list(network.parameters()), training, self._dtype)
        for optimiser in self._optimisers:
            if trained and isinstance(optimiser, Muon):
                optimiser.keep_present_lengths()
        self._peaks = [(group, group["lr"]) for optimiser in self._optimisers for group in optimiser.param_groups]
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def __call__(self, images: Tensor, labels: Tensor, rate: float) -> Tensor:
        """Returns the loss. `rate` is the share of the peak learning rate to use."""
        for group, peak in self._peaks:
            group["lr"] = peak * rate
        with autocast(self._device, self._dtype):
            logits = self._network(images)
        loss = functional.cross_entropy(logits.float(), labels, label_smoothing=self._smoothing)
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
