"""Greedy selection with replacement (Caruana et al., 2004), on validation logits."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ensemble.calibration import fit_temperature
from ensemble.combination import softmax
from ensemble.errors import EnsembleError
from ensemble.pool import Ensemble, Pool

# These bound the time and memory, and how many chances a lucky network gets.
_SHORTLIST_PER_MEMBER = 4
_CHANGES_PER_MEMBER = 2
_LEAST_PROBABILITY, _LARGEST_LOSS = 1e-36, 34.5


class _MixtureLoss:
    """Scores a list of picks, in which a network may stand more than once."""

    def __init__(self, logits: Iterable[np.ndarray], labels: np.ndarray) -> None:
        # Class by class in memory: a sum or a maximum over a few classes is then many times quicker.
        self._probabilities = [
            softmax(np.asfortranarray(each)).clip(min=_LEAST_PROBABILITY).astype(np.float32) for each in logits
        ]
        self._labels, self._images = labels, np.arange(len(labels))
        # The options of a round differ only in their last pick.
        self._sum = lru_cache(2)(lambda picks: sum(self._probabilities[pick] for pick in picks))

    def temperature(self, picks: list[int]) -> float:
        return fit_temperature(self._mix(picks), self._labels)

    def losses(self, picks: list[int], temperature: float) -> np.ndarray:
        logits = np.log(self._mix(picks)) / temperature
        logits -= logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(logits).sum(axis=1), dtype=np.float64) - logits[self._images, self._labels]
        return losses.clip(max=_LARGEST_LOSS)

    def best(self, options: list[list[int]], temperature: float) -> list[int]:
        return min(options, key=lambda picks: self.losses(picks, temperature).mean())

    def _mix(self, picks: list[int]) -> np.ndarray:
        return (self._sum(tuple(picks[:-1])) + self._probabilities[picks[-1]]) / len(picks)


def greedy(pool: Pool, k: int) -> Ensemble:
    """At most `k` members. It starts from an equal mix of the top networks, and leaves that only on evidence.

    Two guards keep a small validation set from being overfitted: the score is calibrated log loss, which is steadier
    than accuracy, and a change must gain more than its own standard error.
    """
    if pool.validation_labels is None:
        raise EnsembleError(
            "Greedy selection needs networks that share a validation split, and under the paper protocol "
            "each has its own. Use --method top-k."
        )
    shortlist = pool.ranking()[: _SHORTLIST_PER_MEMBER * k]
    loss_of = _MixtureLoss((each.logits("validation") for each in shortlist), pool.validation_labels)
    picks = _longest_good_top(loss_of, min(k, len(shortlist)))
    for _ in range(_CHANGES_PER_MEMBER * k):
        temperature, members = loss_of.temperature(picks), sorted(set(picks))
        kept = picks
        if len(members) == k:
            # A newcomer must take the place of the member that is missed least.
            remainders = [[pick for pick in picks if pick != member] for member in members]
            kept = loss_of.best(remainders, temperature) if k > 1 else []
        options = [[*(picks if pick in members else kept), pick] for pick in range(len(shortlist))]
        changed = loss_of.best(options, temperature)
        if not _clearly_better(loss_of.losses(changed, temperature), loss_of.losses(picks, temperature)):
            break
        picks = changed
    chosen, counts = np.unique(picks, return_counts=True)
    return Ensemble(tuple(shortlist[index] for index in chosen), tuple((counts / counts.sum()).tolist()))


def _longest_good_top(loss_of: _MixtureLoss, most: int) -> list[int]:
    tops = [list(range(size)) for size in range(1, most + 1)]
    losses = [loss_of.losses(top, loss_of.temperature(top)) for top in tops]
    least = min(losses, key=np.mean)
    return [top for top, loss in zip(tops, losses, strict=True) if not _clearly_better(least, loss)][-1]


def _clearly_better(losses: np.ndarray, than: np.ndarray) -> bool:
    gains = than - losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) + 1e-7)
