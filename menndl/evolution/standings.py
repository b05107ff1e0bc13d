"""Forecast what more time for an arm would take off the ensemble's validation loss.

Each arm stands for the mean of its best networks, and has a loss for each compared example. The ensemble is the best
mixture of the arms. An arm's losses are taken to fall as a power of its time, with an exponent that its results so far
have measured, or else those of the other arms. So an arm gains much if it has weight in the mixture or could come to,
and has had little time.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from menndl.evolution.policy import Slices
from menndl.task import Task

_MIXING_STEPS = 25
_LEAST_LOSS, _LARGEST_NATS = 1e-4, 30


class _Network(NamedTuple):
    rank: float
    id: str
    losses: np.ndarray


@dataclass
class _Standing:
    """An arm's `losses` after `seconds`. Their logarithm has `fallen` while that of its time has `grown`."""

    leaders: list[_Network] = field(default_factory=list)
    losses: np.ndarray | None = None
    seconds: float = 0.0
    granted: float = 0.0
    fallen: float = 0.0
    grown: float = 0.0
    expected_exponent: float | None = None


class Standings:
    """`losses_of` reads a stored network's losses on the compared examples, and `importance` weighs those."""

    def __init__(self, task: Task, losses_of: Callable[[str], np.ndarray | None], importance: np.ndarray) -> None:
        self._task, self._losses_of, self._importance = task, losses_of, importance / importance.sum()
        self._arms: dict[str, _Standing] = defaultdict(_Standing)

    def has_result(self, arm: str) -> bool:
        return self._arms[arm].losses is not None

    def grant(self, arm: str, seconds: float) -> None:
        """Count on work that has begun. Negative seconds take that back, once it has ended."""
        self._arms[arm].granted = max(0.0, self._arms[arm].granted + seconds)

    def observe_pilot(self, arm: str, seconds: float, losses: np.ndarray) -> None:
        if not self.has_result(arm):
            self._advance(self._arms[arm], seconds, losses)

    def expect(self, arm: str, seconds: float, loss_left: float) -> None:
        """Take an arm's own word for the share of its pilot's loss that a first slice of these seconds will leave."""
        if (standing := self._arms[arm]).seconds and not (standing.leaders or standing.granted):
            standing.expected_exponent = -math.log(loss_left) / math.log1p(max(seconds, 1e-3) / standing.seconds)

    def observe(self, arm: str, network_id: str, seconds: float, rank: float) -> None:
        """Note a network. Its file is read only if its `rank`, of which less is better, is among its arm's best."""
        standing = self._arms[arm]
        leads = len(standing.leaders) < Slices.LEADERS or rank < standing.leaders[-1].rank
        if leads and (losses := self._losses_of(network_id)) is not None:
            new = _Network(rank, network_id, losses)
            standing.leaders = sorted([*standing.leaders, new], key=lambda each: each[:2])[: Slices.LEADERS]
        if standing.leaders:
            tops = (standing.leaders[:count] for count in range(1, 1 + len(standing.leaders)))
            rows = (np.array([each.losses for each in top]) for top in tops)
            means = (_mixed(each, self._nats(each), np.full(len(each), 1 / len(each))) for each in rows)
            self._advance(standing, seconds, min(means, key=self._mean))

    def gain(self, arm: str, seconds: float) -> float:
        """Forecast the fall in the ensemble's loss from these further seconds. An arm with no result comes first."""
        standing, forecasts = self._arms[arm], self._forecasts()
        if arm not in forecasts:
            return 0.0 if standing.granted else math.inf
        so_far = standing.seconds + standing.granted
        improved = forecasts[arm] * (1 + seconds / so_far) ** -self._exponent(arm)
        before, after = (np.array([*each.values()]) for each in (forecasts, forecasts | {arm: improved}))
        nats = self._nats(before)
        # Both are given the choice of both sets of weights, so that a better arm is never a loss.
        mixtures = [self._weights(each, nats) for each in (before, after)]
        old, new = (min(self._mean(_mixed(each, nats, weights)) for weights in mixtures) for each in (before, after))
        return old - new

    def _advance(self, standing: _Standing, seconds: float, losses: np.ndarray) -> None:
        seconds = max(seconds, 1e-3)
        if standing.losses is not None:
            standing.fallen += math.log(self._mean(standing.losses) / self._mean(losses))
            standing.grown += math.log1p(seconds / standing.seconds)
        standing.losses, standing.seconds = losses, standing.seconds + seconds

    def _exponent(self, arm: str) -> float:
        standing, prior = self._arms[arm], Slices.PRIOR_WEIGHT
        expected = standing.expected_exponent or Slices.EXPONENTS[arm] * self._learnability(arm)
        return max(Slices.LEAST_EXPONENT, (prior * expected + standing.fallen) / (prior + standing.grown))

    def _learnability(self, arm: str) -> float:
        """Say how fast the other arms' losses have fallen, as a share of the usual. Noisy labels slow them all."""
        others = {name: each for name, each in self._arms.items() if name != arm}
        fallen = sum(each.fallen / Slices.EXPONENTS[name] for name, each in others.items())
        return (Slices.PRIOR_WEIGHT + fallen) / (Slices.PRIOR_WEIGHT + sum(each.grown for each in others.values()))

    def _forecasts(self) -> dict[str, np.ndarray]:
        """Give each arm's losses as they should be once its present work has ended."""
        return {
            arm: each.losses * (1 + each.granted / each.seconds) ** -self._exponent(arm)
            for arm, each in self._arms.items()
            if each.losses is not None
        }

    def _nats(self, losses: np.ndarray) -> float:
        """Give the factor from losses to nats: one for a log loss, and half the precision for a squared error."""
        best = min(losses, key=self._mean) + _LEAST_LOSS
        return (self._task.log_likelihood(best) - self._task.log_likelihood(1.001 * best)) / (0.001 * best.sum())

    def _weights(self, losses: np.ndarray, nats: float) -> np.ndarray:
        """Find the best mixture of rows of losses, by expectation-maximisation."""
        (rows, count), likelihoods = losses.shape, _likelihoods(losses, nats)
        weights, means = np.full(rows, 1 / rows), np.array([self._mean(each) for each in losses])
        # Up to one example's worth for each arm keeps a few examples from ruling out one that is not far behind.
        doubt = (means.min() / means) ** 2
        for _ in range(_MIXING_STEPS):
            shares = weights * (likelihoods @ (self._importance / (weights @ likelihoods)))
            weights = (count * shares + doubt) / (count + doubt.sum())
        return weights

    def _mean(self, losses: np.ndarray) -> float:
        return float(self._importance @ losses) + _LEAST_LOSS


def _likelihoods(losses: np.ndarray, nats: float) -> np.ndarray:
    return np.exp(-(nats * losses).clip(max=_LARGEST_NATS))


def _mixed(losses: np.ndarray, nats: float, weights: np.ndarray) -> np.ndarray:
    return -np.log(weights @ _likelihoods(losses, nats)) / nats
