"""Train a compressed network on the ensemble's opinions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.supermodel.training import Coach, Examples, labels_for

_TEACHER_SHARE = 0.5


def distil(
    student: nn.Module, teacher: Callable[[Tensor], Tensor], examples: Examples, steps: int, coach: Coach
) -> None:
    """`teacher` gives logits. It is asked about each image once, and only about those that the student meets."""
    opinions: dict[int, Tensor] = {}

    @torch.no_grad()
    def targets(positions: np.ndarray, images: Tensor) -> Tensor:
        if new := [row for row, position in enumerate(positions) if position not in opinions]:
            opinions.update(zip(positions[new], teacher(images[new]).float().softmax(1), strict=True))
        soft = torch.stack([opinions[position] for position in positions])
        hard = functional.one_hot(labels_for(examples, positions, images), soft.shape[1])
        return hard.float().lerp(soft, _TEACHER_SHARE)

    coach.train(student, examples, steps, trained=True, targets=targets)
