"""What the paper's methods need from their caller: labelled images, and a function that trains on them."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor, nn


class LabelledImages(Protocol):
    @property
    def targets(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def only(self, rows: np.ndarray | slice) -> Self: ...
    def draw(self, count: int, rng: np.random.Generator) -> Self: ...
    def read(self, rows: np.ndarray | slice = ...) -> Tensor: ...
    def logits(self, network: nn.Module) -> np.ndarray: ...


class Train(Protocol):
    def __call__(
        self, network: nn.Module, examples: Any, steps: int, *, trained: bool, after_step: Callable[[int], None]
    ) -> None:
        """Train a network. `trained` says that it has been trained before, and `after_step` takes the steps done."""


def of_each_class(examples: LabelledImages, count: int, rng: np.random.Generator) -> LabelledImages:
    shuffled = examples.draw(len(examples), rng)
    targets = shuffled.targets
    return shuffled.only(np.concatenate([np.flatnonzero(targets == label)[:count] for label in np.unique(targets)]))
