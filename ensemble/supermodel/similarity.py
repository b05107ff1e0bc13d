"""The rule by which two skills count as one."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A skill's largest weights rule out nearly every other, so the rest seldom need comparing.
_SCREENING_WEIGHTS = 8


@dataclass(frozen=True)
class Tolerance:
    """Every pair of weights must differ by at most `tau`: as a share of the larger, or as it stands if `absolute`."""

    tau: float = 0.0
    absolute: bool = False

    def close(self, first: Tensor, second: Tensor) -> Tensor:
        scale = 1 if self.absolute else torch.maximum(first.abs(), second.abs())
        return ((first - second).abs() <= self.tau * scale).all(-1)

    def twin(self, skill: Tensor, known: Tensor) -> int | None:
        """The nearest row of `known` that is close to `skill`."""
        largest = skill.abs().topk(min(_SCREENING_WEIGHTS, len(skill))).indices
        rows = self.close(skill[largest], known[:, largest]).nonzero().flatten()
        rows = rows[self.close(skill, known[rows])]
        return int(rows[(known[rows] - skill).abs().sum(1).argmin()]) if len(rows) else None


EXACT = Tolerance()
