"""Spend the middle of a training on the examples that the network still finds hard."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from menndl.store.files import Arrays

ExampleLosses = Callable[[Tensor, Tensor], Tensor]
# The start sees every example, to rank them. So does the end, which undoes the bias towards hard ones.
_BEGINS, _ENDS = 0.15, 0.85
_EASY_KEPT = 0.25


class Focus:
    """Track each example's latest loss, and leave most of the easier half out of an epoch."""

    def __init__(self, example_losses: ExampleLosses, count: int, device: torch.device) -> None:
        self._example_losses = example_losses
        self._losses = torch.full((count,), torch.inf, device=device)
        self._easy = np.zeros(count, bool)

    def begin_epoch(self, positions: np.ndarray, progress: float) -> None:
        losses = self._losses.cpu().numpy()
        median = np.median(losses[positions])
        self._easy = (losses < median) & (_BEGINS < progress < _ENDS) & np.isfinite(median)

    def thinned(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return order[~self._easy[order] | (rng.random(len(order)) < _EASY_KEPT)]

    def recording(
        self, loss_of: Callable[[Tensor], Tensor], targets: Tensor, rows: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Wrap a batch's loss, so that computing it also records its examples' own losses."""

        def recorded(logits: Tensor) -> Tensor:
            self._losses[rows] = self._example_losses(logits.detach(), targets)
            return loss_of(logits)

        return recorded

    def state(self) -> Arrays:
        return {"losses": self._losses.cpu().numpy().copy(), "easy": self._easy}

    def load_state(self, arrays: Arrays) -> None:
        # A team of another size may have held another number of examples.
        if len(arrays["easy"]) == len(self._easy):
            self._losses, self._easy = torch.tensor(arrays["losses"], device=self._losses.device), arrays["easy"]
