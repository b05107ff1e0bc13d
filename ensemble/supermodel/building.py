"""From members to one network, with each choice made on validation images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ensemble.combination import softmax
from ensemble.metrics import accuracy, log_loss
from ensemble.supermodel.compression import compress, sample_size
from ensemble.supermodel.distillation import distil
from ensemble.supermodel.layers import Layers, macs
from ensemble.supermodel.merging import Tolerance, merge
from ensemble.supermodel.network import SkillNetwork, build
from ensemble.supermodel.training import Coach, Examples, predict

_RELATIVE_TAUS = (0.1, 0.3, 0.5)
_ABSOLUTE_TAUS = (0.003, 0.01, 0.03)
_JUDGING_IMAGES = 2000


@dataclass(frozen=True)
class Workshop:
    """Members are given best first. `logits_of` runs a teacher, and may do so in a quicker number format."""

    training: Examples
    validation: Examples
    coach: Coach
    say: Callable[[str], None] = lambda line: None
    logits_of: Callable[[nn.Module, Tensor], Tensor] = lambda network, images: network(images)

    def network(self, layers: Layers) -> SkillNetwork:
        return build(layers, self.training.only(slice(1)).images())

    def tolerance_for(self, members: Sequence[Layers], absolute: bool = False) -> Tolerance:
        """The one that gives the cheapest network that is as accurate as the exact merge."""
        best = Tolerance(0.0, absolute)
        exact = merge(members, best)
        cost, needed = macs(exact), None
        for tau in _ABSOLUTE_TAUS if absolute else _RELATIVE_TAUS:
            merged = merge(members, Tolerance(tau, absolute))
            if macs(merged) < cost:
                needed = self._judge(exact)[0] if needed is None else needed
                if self._judge(merged)[0] >= needed:
                    best, cost = Tolerance(tau, absolute), macs(merged)
        return best

    def within(self, members: Sequence[Layers], tolerance: Tolerance, max_macs: int, steps: int) -> Layers:
        """Compress the merge to the budget, and distil all the members into it for this many steps."""
        whole = merge(members, tolerance)
        if macs(whole) <= max_macs:
            return whole
        sample = self.training.draw(sample_size(whole), self.coach.rng).images()
        # Whole members can be worth more than parts of all of them.
        fitting = int((np.cumsum([macs(member) for member in members]) <= max_macs).sum())
        candidates = []
        for count in sorted({max(1, fitting), min(fitting + 1, len(members)), len(members)}):
            layers = compress(merge(members[:count], tolerance), max_macs, sample)
            candidates.append((self._judged(layers, f"Compressed from {count} member(s)"), layers))
        score, layers = max(candidates, key=lambda each: each[0])
        if not steps:
            return layers
        student, teacher = self.network(layers), self.network(whole)
        distil(student, lambda images: self.logits_of(teacher, images), self.training, steps, self.coach)
        distilled = student.layers()
        return distilled if self._judged(distilled, f"Distilled for {steps:,} steps") >= score else layers

    def _judged(self, layers: Layers, what: str) -> tuple[float, float]:
        score = self._judge(layers)
        self.say(f"{what}: {macs(layers):,} multiply-adds, {score[0]:.2%} on a validation sample.")
        return score

    @torch.no_grad()
    def _judge(self, layers: Layers) -> tuple[float, float]:
        examples = self.validation.only(slice(None, None, -(-len(self.validation) // _JUDGING_IMAGES)))
        logits = predict(self.network(layers), examples)
        return accuracy(logits, examples.truth), -log_loss(softmax(logits), examples.truth)
