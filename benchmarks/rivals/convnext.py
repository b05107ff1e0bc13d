"""Fine-tune an ImageNet ConvNeXt from timm for the whole budget, at the largest size that the time allows.

It uses AdamW with lower rates for earlier stages, a warm-up and cosine decay, label smoothing, shifts and flips.
"""

from protocol import Problem, read_problem  # isort: skip

import math
import time

import numpy as np
import timm
import torch
from common import BF16
from timed_training import imagenet_inputs, output_size, predict, shifted, train
from torch import Tensor, nn

ATTO, TINY = "convnext_atto.d2_in1k", "convnext_tiny.fb_in22k"
# Each is a model, the side of its input, and its work for one image beside that of the first.
SIZES = ((ATTO, 64, 1), (ATTO, 96, 2.25), (ATTO, 128, 4), (ATTO, 160, 6.25), (TINY, 96, 15), (TINY, 128, 27))
SIZES += ((TINY, 160, 42), (TINY, 224, 82))
BATCH_SIZE, LEAST_STEPS = 16, 250
HEAD_RATE, LAST_STAGE_RATE, STAGE_DECAY = 2e-3, 4e-4, 0.7


def pretrained(name: str, problem: Problem) -> nn.Module:
    model = timm.create_model(name, pretrained=True, num_classes=output_size(problem))
    # The gradients of the depthwise filters, which have few weights, take half of a step on a processor.
    for stage in model.stages:
        for block in stage.blocks:
            block.conv_dw.requires_grad_(False)
    model.stem.requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


def step_seconds(model: nn.Module, side: int) -> float:
    """Time a pass forwards and backwards. The first one is slower than the rest."""
    for _ in range(2):
        started = time.time()
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            model(torch.zeros(BATCH_SIZE, 3, side, side)).sum().backward()
    return time.time() - started


def main() -> None:
    problem = read_problem(__doc__)
    torch.manual_seed(problem.seed)
    model, (height, width) = pretrained(ATTO, problem), problem.x.shape[1:3]
    affordable = (problem.deadline - time.time()) / LEAST_STEPS / step_seconds(model, SIZES[0][1])
    # Enlarging a small image more than fourfold adds work and nothing to see.
    fitting = [size for size in SIZES if size[2] <= affordable and size[1] <= 4 * max(height, width)]
    name, side, _ = (fitting or SIZES[:1])[-1]
    if name != ATTO:
        model = pretrained(name, problem)
    shape = [32 * max(1, round(side * each / math.sqrt(height * width) / 32)) for each in (height, width)]

    def inputs(images: np.ndarray) -> Tensor:
        return imagenet_inputs(images, shape)

    def augmented(rows: Tensor) -> Tensor:
        batch = shifted(inputs(problem.x[rows.numpy()]))
        flipped = torch.rand(len(rows), 1, 1, 1) < 0.5
        return torch.where(flipped, batch.flip(3), batch).contiguous(memory_format=torch.channels_last)

    groups = [{"params": model.head.parameters(), "lr": HEAD_RATE}]
    for depth, stage in enumerate(reversed(model.stages)):
        groups.append({"params": stage.parameters(), "lr": LAST_STAGE_RATE * STAGE_DECAY**depth})
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    steps = train(problem, model, optimiser, augmented, BATCH_SIZE)
    problem.fitted(f"{name} at {side} pixels for {steps} steps")
    problem.answer(predict(problem, model, inputs))


if __name__ == "__main__":
    main()
