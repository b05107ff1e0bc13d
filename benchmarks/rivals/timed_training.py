"""A plain training loop that ends at a deadline, for the rivals that train a network themselves."""

import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from common import BF16
from protocol import Problem
from torch import Tensor, nn
from torch.nn import functional

LAYOUTS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
_WARM_UP = 0.1
_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_IMAGENET_DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def output_size(problem: Problem) -> int:
    return int(problem.y.max()) + 1 if problem.task == "classification" else 1


def imagenet_inputs(images: np.ndarray, shape: list[int]) -> Tensor:
    """Resize 8-bit images, and scale them as networks that were pretrained on ImageNet expect."""
    values = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    values = functional.interpolate(values, shape, mode="bilinear", antialias=True)
    return ((values - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).contiguous(memory_format=torch.channels_last)


def shifted(batch: Tensor, share: float = 0.06) -> Tensor:
    """Move a batch along each axis by up to this share of its size."""
    sides = batch.shape[2:]
    reaches = [round(share * side) for side in sides]
    batch = functional.pad(batch, [reach for reach in reversed(reaches) for _ in range(2)], "replicate")
    for axis, (side, reach) in enumerate(zip(sides, reaches, strict=True), start=2):
        batch = batch.narrow(axis, int(torch.randint(2 * reach + 1, ())), side)
    return batch


def _batches(count: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count)[: count - count % size].split(size)


def train_on_losses(
    model: nn.Module, optimiser: torch.optim.Optimizer, next_loss: Callable[[], Tensor], deadline: float
) -> int:
    """Train until the deadline, with a warm-up and a cosine decay of each group's rate. Return the steps taken."""
    peak_rates = [group["lr"] for group in optimiser.param_groups]
    started, steps = time.time(), 0
    model.train()
    while (now := time.time()) < deadline:
        progress = (now - started) / (deadline - started)
        factor = min(0.01 + progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        for group, rate in zip(optimiser.param_groups, peak_rates, strict=True):
            group["lr"] = factor * rate
        optimiser.zero_grad()
        next_loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        steps += 1
    return steps


def train(
    problem: Problem,
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    augmented: Callable[[Tensor], Tensor],
    batch_size: int,
) -> int:
    """Train on classes or numbers until the problem's deadline, and return the steps taken.

    `augmented` gives the inputs for some rows of the training set.
    """
    if problem.task == "classification":
        targets, loss = torch.tensor(problem.y), nn.CrossEntropyLoss(label_smoothing=0.1)
    else:
        standardised = (problem.y - problem.y.mean()) / problem.y.std()
        targets, loss = torch.tensor(standardised).float()[:, None], nn.MSELoss()
    batches = _batches(len(targets), min(batch_size, len(targets)))

    def next_loss() -> Tensor:
        rows = next(batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            outputs = model(augmented(rows))
        return loss(outputs.float(), targets[rows])

    return train_on_losses(model, optimiser, next_loss, problem.deadline)


@torch.no_grad()
def predict(problem: Problem, model: nn.Module, inputs: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """Give the test examples' classes, or their numbers in the targets' units. `inputs` prepares some examples."""
    model.eval()
    starts = range(0, len(problem.test_x), 32)
    outputs = torch.cat([model(inputs(problem.test_x[start : start + 32])) for start in starts]).numpy()
    if problem.task == "classification":
        return outputs.argmax(axis=1)
    return outputs[:, 0] * problem.y.std() + problem.y.mean()
