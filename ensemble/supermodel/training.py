"""The training loop that the recipes and distillation share. Steps are counted and never timed, so a seed repeats."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.errors import EnsembleError

# Takes images, their labels or class probabilities, and the share of the peak learning rate. Returns the loss.
Step = Callable[[Tensor, Tensor, float], Tensor]
_WARM_UP = 0.1
_INFERENCE_BATCH = 128


@dataclass(frozen=True)
class Examples:
    """`read` gives the images at some positions as a batch on the device. `labels` covers every position."""

    read: Callable[[np.ndarray], Tensor]
    labels: np.ndarray
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def truth(self) -> np.ndarray:
        return self.labels[self.positions]

    def only(self, chosen: np.ndarray | slice) -> "Examples":
        return replace(self, positions=self.positions[chosen])

    def draw(self, count: int, rng: np.random.Generator) -> "Examples":
        return self.only(rng.permutation(len(self))[:count])

    def images(self) -> Tensor:
        return self.read(self.positions)


def plain_step(network: nn.Module, trained: bool) -> Step:
    peak = 1e-3 if trained else 3e-3
    optimiser = torch.optim.AdamW(network.parameters(), peak, weight_decay=0.05)

    def step(images: Tensor, targets: Tensor, rate: float) -> Tensor:
        optimiser.param_groups[0]["lr"] = peak * rate
        loss = functional.cross_entropy(network(images), targets)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def up_and_down(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


@dataclass(frozen=True)
class Coach:
    """How to train. `stepper` is told whether the network has been trained before."""

    rng: np.random.Generator
    batch_size: int = 128
    stepper: Callable[[nn.Module, bool], Step] = plain_step
    augment: Callable[[Tensor, np.random.Generator], Tensor] = lambda images, rng: images
    on_step: Callable[[int, int], None] = lambda done, steps: None

    def train(
        self,
        network: nn.Module,
        examples: Examples,
        steps: int,
        *,
        trained: bool,
        targets: Callable[[np.ndarray, Tensor], Tensor] | None = None,
        rate: Callable[[float], float] = up_and_down,
        after_step: Callable[[int], None] = lambda done: None,
    ) -> None:
        """`targets` takes a batch's positions and images, and stands in for the labels."""
        step, queue, total = self.stepper(network.train(), trained), examples.positions[:0], 0.0
        for done in range(1, steps + 1):
            while len(queue) < self.batch_size:
                queue = np.concatenate([queue, self.rng.permutation(examples.positions)])
            positions, queue = queue[: self.batch_size], queue[self.batch_size :]
            images = examples.read(positions)
            wanted = targets(positions, images) if targets else labels_for(examples, positions, images)
            total += step(self.augment(images, self.rng), wanted, rate((done - 0.5) / steps))  # type: ignore[assignment]
            after_step(done)
            self.on_step(done, steps)
        network.eval()
        if not np.isfinite(float(total)):
            raise EnsembleError("Training diverged: its loss is not finite. Try another seed, or less sparsity.")


def labels_for(examples: Examples, positions: np.ndarray, images: Tensor) -> Tensor:
    return torch.from_numpy(examples.labels[positions]).long().to(images.device)


@torch.no_grad()
def predict(network: nn.Module, examples: Examples) -> np.ndarray:
    """Logits, with the network in whichever mode it is in."""
    batches = np.split(examples.positions, range(_INFERENCE_BATCH, len(examples), _INFERENCE_BATCH))
    return torch.cat([network(examples.read(positions)).float() for positions in batches]).cpu().numpy()
