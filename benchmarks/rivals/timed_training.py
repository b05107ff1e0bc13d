"""A plain training loop that ends at a deadline, for the rivals that train one network on classes or numbers."""

import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from common import BF16
from protocol import Problem
from torch import Tensor, nn
from torch.nn import functional

_WARM_UP = 0.1


def output_size(problem: Problem) -> int:
    return int(problem.y.max()) + 1 if problem.task == "classification" else 1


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


def train(
    problem: Problem,
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    augmented: Callable[[Tensor], Tensor],
    batch_size: int,
) -> int:
    """Train until the deadline, with a warm-up and a cosine decay of each group's rate. Return the steps taken.

    `augmented` gives the inputs for some rows of the training set.
    """
    if problem.task == "classification":
        targets, loss = torch.tensor(problem.y), nn.CrossEntropyLoss(label_smoothing=0.1)
    else:
        standardised = (problem.y - problem.y.mean()) / problem.y.std()
        targets, loss = torch.tensor(standardised).float()[:, None], nn.MSELoss()
    peak_rates = [group["lr"] for group in optimiser.param_groups]
    batches = _batches(len(targets), min(batch_size, len(targets)))
    started, steps = time.time(), 0
    model.train()
    while (now := time.time()) < problem.deadline:
        progress = (now - started) / (problem.deadline - started)
        factor = min(0.01 + progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        for group, rate in zip(optimiser.param_groups, peak_rates, strict=True):
            group["lr"] = factor * rate
        rows = next(batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            outputs = model(augmented(rows))
        optimiser.zero_grad()
        loss(outputs.float(), targets[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        steps += 1
    return steps


@torch.no_grad()
def predict(problem: Problem, model: nn.Module, inputs: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """Give the test examples' classes, or their numbers in the targets' units. `inputs` prepares some examples."""
    model.eval()
    starts = range(0, len(problem.test_x), 32)
    outputs = torch.cat([model(inputs(problem.test_x[start : start + 32])) for start in starts]).numpy()
    if problem.task == "classification":
        return outputs.argmax(axis=1)
    return outputs[:, 0] * problem.y.std() + problem.y.mean()
