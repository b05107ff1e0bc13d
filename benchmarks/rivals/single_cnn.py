"""Train one residual network from scratch for the whole budget, on signals, images or volumes."""

from protocol import Problem, read_problem  # isort: skip

import math

import numpy as np
import torch
from common import Residual
from timed_training import output_size, predict, shifted, train
from torch import Tensor, nn

# By the number of axes: the side to which strided layers bring a large input down, the kernel and the first width.
SHAPES = {1: (256, 7, 32), 2: (32, 3, 24), 3: (14, 3, 16)}
LAYOUTS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


def network(problem: Problem) -> nn.Module:
    convolution, norm, pool, readout = (
        getattr(nn, f"{name}{problem.dims}d") for name in ("Conv", "BatchNorm", "MaxPool", "AdaptiveAvgPool")
    )
    side, kernel, width = SHAPES[problem.dims]

    def layer(inputs: int, outputs: int, *pooling: nn.Module, stride: int = 1) -> nn.Module:
        filters = convolution(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(filters, *pooling, norm(outputs), nn.ReLU())

    halvings = round(math.log2(max(problem.x.shape[1:-1]) / side))
    layers = [layer(problem.x.shape[-1], width, stride=2 if halvings > 0 else 1)]
    layers += [layer(width, width, stride=2) for _ in range(halvings - 1)]
    for wider in (2 * width, 4 * width):
        layers.append(layer(wider // 2, wider, pool(2, ceil_mode=True)))
        layers.append(Residual(layer(wider, wider), layer(wider, wider)))
    return nn.Sequential(*layers, readout(1), nn.Flatten(), nn.Linear(4 * width, output_size(problem)))


def main() -> None:
    problem = read_problem(__doc__)
    torch.manual_seed(problem.seed)
    layout, mean, deviation = LAYOUTS[problem.dims], float(problem.x.mean()), float(problem.x.std())
    model = network(problem).to(memory_format=layout)

    def inputs(examples: np.ndarray) -> Tensor:
        return (torch.from_numpy(examples).movedim(-1, 1) - mean) / deviation

    def augmented(rows: Tensor) -> Tensor:
        batch = shifted(inputs(problem.x[rows.numpy()]))
        if problem.dims > 1 and torch.rand(()) < 0.5:
            batch = batch.flip(-1)
        return batch.contiguous(memory_format=layout)

    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, fused=True)
    steps = train(problem, model, optimiser, augmented, 8 if problem.dims == 3 else 32)
    problem.fitted(f"{steps} steps")
    problem.answer(predict(problem, model, inputs))


if __name__ == "__main__":
    main()
