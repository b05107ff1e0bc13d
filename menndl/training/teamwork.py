"""How a team shares a training: each member's batch and rate, and how often the members average.

They average their gradients at every step, which is one step on their joined batch. Where that would take too much of
their time, they take local steps. After a round of those they average the changes in their weights, and apply
that with Nesterov momentum, as in DiLoCo (Douillard et al., 2023).
"""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor, nn

from menndl.genome.designs import STEPS_AT_USUAL_RATE
from menndl.genome.genes import Training
from menndl.training.team import Team

# The joined batch grows for nothing while a training keeps this many steps.
_FEWEST_STEPS = 600
# A member's batch is at least this share of the genome's, and this large. A GPU is no quicker on a smaller one.
_SMALLEST_SHARE, _SMALLEST_BATCH = {"cpu": 0.5, "cuda": 1.0}, 16
# The rate grows with the root of the joined batch, but not past what suits the steps that are left, or this.
_HIGHEST_RATE = 3.0
# Local steps begin once averaging takes the first share of the time, and a round then brings that down to the second.
_TOO_MUCH_AVERAGING, _WANTED_AVERAGING = 0.3, 0.1
_LONGEST_ROUND, _MOST_OF_A_TRAINING, _TIMED_STEPS = 32, 0.025, 4
# A mean of local steps is shorter than each of them, and this momentum makes up for that.
_OUTER_MOMENTUM = 0.6
# A change needs fewer digits than a weight, so it travels in bfloat16, at this share of the cost.
COST_OF_CHANGES = 0.5
_STEPS_IN_AN_EPOCH, _FEWEST_EPOCHS = 256, 20


def member_recipe(training: Training, members: int, steps: int, device_type: str) -> Training:
    """Give each member's batch size and rate, for a training as long as this many of the genome's own batches."""
    if members == 1:
        return training
    share = min(1, max(_SMALLEST_SHARE[device_type], max(1, steps / _FEWEST_STEPS) / members))
    batch = min(training.batch_size, max(_SMALLEST_BATCH, 8 * round(share * training.batch_size / 8)))
    growth, own = members * batch / training.batch_size, training.learning_rate
    highest = min(_HIGHEST_RATE, math.sqrt(STEPS_AT_USUAL_RATE * growth / max(1, steps)))
    return replace(training, batch_size=batch, learning_rate=min(own * math.sqrt(growth), max(own, highest)))


def passes_in_an_epoch(steps_in_a_pass: int, steps: int) -> int:
    """Count the passes over a member's share that make an epoch, since the end of one costs the team two averages."""
    return max(1, min(_STEPS_IN_AN_EPOCH, steps // _FEWEST_EPOCHS) // max(1, steps_in_a_pass))


def round_length(present: int, share: float, progress_of_a_step: float) -> int:
    """Count the steps between averages, if an average of gradients takes this share of a step's time."""
    # The optimisers differ once they have taken local steps, so there is no way back.
    if present == 1 and share < _TOO_MUCH_AVERAGING:
        return 1
    most = min(_LONGEST_ROUND, _MOST_OF_A_TRAINING / max(progress_of_a_step, 1e-9))
    return max(2, round(min(COST_OF_CHANGES * share / _WANTED_AVERAGING, most)))


class Rounds:
    """Keep the members' networks alike. A round is the steps between two averages, and the leader sets its length."""

    def __init__(self, team: Team, network: nn.Module) -> None:
        self._team, self._is_fixed, self.length = team, team.size == 1, 1
        self._network, self._learnt = network, list[Tensor](each for each in network.parameters() if each.requires_grad)
        self._taken, self._ended_at, self._step_seconds = 0, 0.0, list[float]()
        self._averaging_seconds = 0.0
        self._anchors, self._velocities = list[Tensor](), list[Tensor]()

    def fix(self, length: int) -> None:
        self.length, self._is_fixed = length if self._team.size > 1 else 1, True

    def begin(self) -> None:
        self._team.follow_leader([*self._network.parameters(), *self._statistics()])
        timings = []
        for _ in range(0 if self._is_fixed else 3):
            began = time.monotonic()
            self._team.average(self._learnt)
            timings.append(time.monotonic() - began)
        self._averaging_seconds, self._ended_at = min(timings, default=0.0), time.monotonic()
        self._anchor()

    def average_gradients(self, gradients: list[Tensor]) -> None:
        if self.length == 1:
            self._team.average(gradients)

    def is_complete(self, is_last_of_epoch: bool) -> bool:
        """Note a step, and tell whether it ends a round."""
        self._taken += 1
        return is_last_of_epoch or self._taken >= self.length

    def end(self, progress: float, progress_before: float, pausing: bool) -> tuple[float, bool]:
        """End a round. Give the leader's progress, and whether it has been asked to pause."""
        if self.length > 1:
            self._take_outer_step()
        wanted = self.length if self._is_fixed else self._wanted((progress - progress_before) / self._taken)
        progress, length, paused = self._team.agree(progress, wanted, pausing)
        self.length, self._taken = int(length), 0
        self._anchor()
        return progress, bool(paused)

    def _anchor(self) -> None:
        """Remember the weights at which a round of local steps begins."""
        if self.length > 1:
            self._anchors = [each.detach().clone() for each in self._learnt]
            self._velocities = self._velocities or [torch.zeros_like(each) for each in self._anchors]

    @torch.no_grad()
    def _take_outer_step(self) -> None:
        changes = [each.bfloat16() for each in torch._foreach_sub(self._learnt, self._anchors)]
        self._team.average(changes)
        torch._foreach_mul_(self._velocities, _OUTER_MOMENTUM)
        torch._foreach_add_(self._velocities, changes)
        torch._foreach_copy_(self._learnt, torch._foreach_add(self._anchors, changes))
        torch._foreach_add_(self._learnt, self._velocities, alpha=_OUTER_MOMENTUM)

    def level(self) -> None:
        """Make the networks equal, with their batch statistics, so that the members can share a scoring.

        The weights are averaged too, since different processors round the same updates differently.
        """
        self._team.average([*self._learnt, *self._statistics()])

    def _statistics(self) -> list[Tensor]:
        return [each for each in self._network.buffers() if each.is_floating_point()]

    def _wanted(self, progress_of_a_step: float) -> int:
        now, averaging = time.monotonic(), self._averaging_seconds
        waited = averaging * (COST_OF_CHANGES if self.length > 1 else 1)
        self._step_seconds = [*self._step_seconds[1 - _TIMED_STEPS :], (now - self._ended_at - waited) / self._taken]
        self._ended_at, share = now, averaging / max(*self._step_seconds, 1e-6)
        is_timed = len(self._step_seconds) == _TIMED_STEPS
        return round_length(self.length, share, progress_of_a_step) if is_timed else self.length
