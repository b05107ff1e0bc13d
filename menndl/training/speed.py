"""Time training steps."""

import statistics
import timeit
from functools import partial

import torch

from menndl.training.examples import Examples
from menndl.training.losses import Loss
from menndl.training.step import TrainingStep

# A GPU works while Python prepares the next step, which a wait after every step would hide.
_STEPS_BETWEEN_WAITS = {"cpu": 1, "cuda": 8}


def training_seconds(step: TrainingStep, batch: Examples, loss: Loss, seconds: float) -> float:
    """Train on one batch for about this long, and return the seconds that each image took."""
    device = batch.source.device
    targets, indices = torch.from_numpy(batch.targets).to(device), batch.source.indices(batch.positions)
    loss_of = partial(loss, targets=targets, positions=batch.positions)

    def take(steps: int) -> None:
        losses = [step(batch.source.batch(indices), loss_of, 0.01) for _ in range(steps)]
        losses[-1].item()

    take(step.slow_steps)
    steps, timings = _STEPS_BETWEEN_WAITS[device.type], list[float]()
    while sum(timings) < seconds:
        timings.append(timeit.timeit(partial(take, steps), number=1))
    return statistics.median(timings) / steps / len(batch)
