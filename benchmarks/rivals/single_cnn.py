"""Train one residual network from scratch for the whole budget, on signals, images or volumes."""

from protocol import Problem, read_problem  # isort: skip

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from common import Residual
from timed_training import LAYOUTS, output_size, predict, shifted, train
from torch import Tensor, nn

# By the number of axes: the side to which strided layers bring a large input down, the kernel and the first width.
SHAPES = {1: (256, 7, 32), 2: (32, 3, 24), 3: (14, 3, 16)}


@dataclass(frozen=True)
class Settings:
    """What a search may vary. `widening` multiplies the usual widths, and `blocks` is for each of the two stages."""

    widening: float = 1.0
    blocks: int = 1
    learning_rate: float = 3e-3
    weight_decay: float = 0.1


def network(problem: Problem, settings: Settings) -> nn.Module:
    convolution, norm, pool, readout = (
        getattr(nn, f"{name}{problem.dims}d") for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    side, kernel, width = SHAPES[problem.dims]
    width = 8 * round(settings.widening * width / 8)

    def layer(inputs: int, outputs: int, *pooling: nn.Module, stride: int = 1) -> nn.Module:
        filters = convolution(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(filters, *pooling, norm(outputs), nn.ReLU())

    halvings = round(math.log2(max(problem.x.shape[1:-1]) / side))
    layers = [layer(problem.x.shape[-1], width, stride=2 if halvings > 0 else 1)]
    layers += [layer(width, width, stride=2) for _ in range(halvings - 1)]
    for wider in (2 * width, 4 * width):
        layers.append(layer(wider // 2, wider, pool(2, ceil_mode=True)))
        layers += [Residual(layer(wider, wider), layer(wider, wider)) for _ in range(settings.blocks)]
    return nn.Sequential(*layers, readout(1), nn.Flatten(), nn.Linear(4 * width, output_size(problem)))


def fit(problem: Problem, settings: Settings) -> tuple[int, Callable[[], np.ndarray]]:
    """Train until the deadline. Give the steps taken, and a function that predicts the test examples."""
    layout, mean, deviation = LAYOUTS[problem.dims], float(problem.x.mean()), float(problem.x.std())
    model = network(problem, settings).to(memory_format=layout)

    def inputs(examples: np.ndarray) -> Tensor:
        return (torch.from_numpy(examples).movedim(-1, 1) - mean) / deviation

    def augmented(rows: Tensor) -> Tensor:
        batch = shifted(inputs(problem.x[rows.numpy()]))
        if problem.dims > 1 and torch.rand(()) < 0.5:
            batch = batch.flip(-1)
        return batch.contiguous(memory_format=layout)

    optimiser = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    steps = train(problem, model, optimiser, augmented, 8 if problem.dims == 3 else 32)
    return steps, lambda: predict(problem, model, inputs)


def main() -> None:
    problem = read_problem(__doc__)
    torch.manual_seed(problem.seed)
    steps, predictions = fit(problem, Settings())
    problem.fitted(f"{steps} steps")
    problem.answer(predictions())


if __name__ == "__main__":
    main()
