"""Greedy selection with replacement (Caruana et al., 2004), on validation logits."""

from collections.abc import Sequence

import numpy as np

from ensemble.calibration import fit_temperature, tempered
from ensemble.combination import softmax
from ensemble.errors import EnsembleError
from ensemble.metrics import log_losses
from ensemble.pool import Ensemble, Pool

# These bound the time and memory, and how many chances a lucky network gets.
_SHORTLIST_PER_MEMBER = 4
_CHANGES_PER_MEMBER = 2


class _Mixer:
    """Scores a list of picks, in which a network may stand more than once."""

    def __init__(self, probabilities: Sequence[np.ndarray], labels: np.ndarray) -> None:
        self._probabilities, self._labels = probabilities, labels

    def temperature(self, picks: list[int]) -> float:
        return fit_temperature(self._mix(picks), self._labels)

    def losses(self, picks: list[int], temperature: float) -> np.ndarray:
        return log_losses(tempered(self._mix(picks), temperature), self._labels)

    def best(self, options: list[list[int]], temperature: float) -> list[int]:
        return min(options, key=lambda picks: self.losses(picks, temperature).mean())

    def _mix(self, picks: list[int]) -> np.ndarray:
        return np.mean([self._probabilities[pick] for pick in picks], axis=0)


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
    mixer = _Mixer(
        [softmax(each.logits("validation")).astype(np.float32) for each in shortlist], pool.validation_labels
    )
    picks = _longest_good_top(mixer, min(k, len(shortlist)))
    for _ in range(_CHANGES_PER_MEMBER * k):
        temperature, members = mixer.temperature(picks), sorted(set(picks))
        kept = picks
        if len(members) == k:
            # A newcomer must take the place of the member that is missed least.
            remainders = [[pick for pick in picks if pick != member] for member in members]
            kept = mixer.best(remainders, temperature) if k > 1 else []
        options = [[*(picks if pick in members else kept), pick] for pick in range(len(shortlist))]
        changed = mixer.best(options, temperature)
        if not _clearly_better(mixer.losses(changed, temperature), mixer.losses(picks, temperature)):
            break
        picks = changed
    chosen, counts = np.unique(picks, return_counts=True)
    return Ensemble(tuple(shortlist[index] for index in chosen), tuple((counts / counts.sum()).tolist()))


def _longest_good_top(mixer: _Mixer, most: int) -> list[int]:
    tops = [list(range(size)) for size in range(1, most + 1)]
    losses = [mixer.losses(top, mixer.temperature(top)) for top in tops]
    least = min(losses, key=np.mean)
    return [top for top, loss in zip(tops, losses, strict=True) if not _clearly_better(least, loss)][-1]


def _clearly_better(losses: np.ndarray, than: np.ndarray) -> bool:
    gains = than - losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) + 1e-7)
