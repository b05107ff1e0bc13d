"""Choose an ensemble's members. No selector reads the test set."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ensemble.combination import mean_prediction
from ensemble.errors import EnsembleError
from ensemble.pool import Ensemble, Entry, Pool, Split, by_fitness

Selector = Callable[[Pool, int], Ensemble]
# These bound the time and memory of greedy selection, and how many chances a lucky network gets.
_SHORTLIST_PER_MEMBER = 4
_CHANGES_PER_MEMBER = 2
_BLEND_STEPS, _LEAST_SHARE, _EXAMPLES_TO_VOUCH = 20, 0.08, 16


def top_k(pool: Pool, k: int) -> Ensemble:
    ranking = pool.ranking()
    if k > len(ranking):
        raise EnsembleError(
            f"k is {k}, but the pool holds only {len(ranking)} independently trained networks. "
            f"Use -k {len(ranking)} or less, extend the search, or pool more runs."
        )
    # The simple model takes a place only if it beats every network, since it is of no use to them otherwise.
    least = min(-math.inf if each.loss is None else each.loss for each in ranking)
    return Ensemble.uniform([*(each for each in pool.useful_baselines() if (each.loss or 0) < least), *ranking][:k])


def top_1x(pool: Pool, k: int) -> Ensemble:
    winner = pool.ranking()[0]
    copies = pool.copies_of(winner)
    if k > len(copies):
        raise EnsembleError(
            f"k is {k}, but the best network, {winner.id}, has {len(copies)} retrained copies. "
            f"Run `menndl retrain` on the same runs with --copies {k} first."
        )
    return Ensemble.uniform(copies[:k])


class _MixtureLoss:
    """Score lists of picks on held-out images. A network may be picked more than once."""

    def __init__(self, pool: Pool, predictions: Iterable[np.ndarray], split: Split) -> None:
        targets = pool.targets(split)
        assert targets is not None
        self._predictions = [each.astype(np.float32) for each in predictions]
        self._task, self._targets = pool.task, targets
        self._importance = pool.task.importance(targets) if pool.balanced else 1.0
        # The options of a round differ only in their last pick.
        self._sum = lru_cache(2)(lambda picks: sum(self._predictions[pick] for pick in picks))

    def temperature(self, picks: list[int]) -> float:
        return self._task.fit_temperature(self._mix(picks), self._targets)

    def losses(self, picks: list[int], temperature: float) -> np.ndarray:
        return self._importance * self._task.losses(self._task.calibrate(self._mix(picks), temperature), self._targets)

    def best(self, options: list[list[int]], temperature: float) -> list[int]:
        return min(options, key=lambda picks: self.losses(picks, temperature).mean())

    def _mix(self, picks: list[int]) -> np.ndarray:
        return (self._sum(tuple(picks[:-1])) + self._predictions[picks[-1]]) / len(picks)


def greedy(pool: Pool, k: int) -> Ensemble:
    """Select at most `k` members greedily, with replacement (Caruana et al., 2004), from an equal mix of the fittest.

    Two guards keep a small validation set from being overfitted: the score is calibrated log loss, which is steadier
    than accuracy, and a change must gain more than its own standard error.

    Networks with out-of-fold logits are chosen among themselves on those, which cover ten times as many images. The
    validation images then only weigh them, as a group, against the others.
    """
    if pool.validation_targets is None:
        raise EnsembleError(
            "Greedy selection needs networks that share a validation split, and under the paper protocol "
            "each has its own. Use --method top-k."
        )
    ranking = by_fitness({each.id: each for each in (*pool.ranking(), *pool.useful_baselines())}.values())
    crossed = [each for each in ranking if each.out_of_fold and pool.out_of_fold_targets is not None]
    if not crossed:
        return _greedy(pool, ranking, "validation", k)
    crossed.sort(key=lambda each: each.loss or 0)
    if not (others := [each for each in ranking if not each.out_of_fold]):
        return _greedy(pool, crossed, "out_of_fold", k)
    first = _greedy(pool, crossed, "out_of_fold", max(1, k // 2))
    return _blend(pool, first, _greedy(pool, others, "validation", max(1, k - len(first.members))), k)


def among(pool: Pool, candidates: Sequence[Entry]) -> Ensemble:
    """Choose members and weights from these networks alone. Without a shared validation split, all count equally."""
    if pool.validation_targets is None:
        return Ensemble.uniform(list(candidates))
    # Relatives and retrained copies each stand for themselves here.
    unrelated = tuple(replace(each, lineage=each.id, copy_of=None) for each in candidates)
    chosen, by_id = (
        greedy(replace(pool, entries=unrelated), 2 * len(candidates)),
        {each.id: each for each in candidates},
    )
    return Ensemble(tuple(by_id[each.id] for each in chosen.members), chosen.weights)


def within_limit(pool: Pool, candidates: Sequence[Entry], fits: Callable[[Ensemble], bool]) -> Ensemble | None:
    """Take each network that still `fits`, the best first, and then choose among those. Give None if none fits.

    The caller judges the cost, since networks that share layers cost less together than apart.
    """
    kept: list[Entry] = []
    for entry in sorted(by_fitness(candidates), key=lambda each: math.inf if each.loss is None else each.loss):
        if fits(Ensemble.uniform([*kept, entry])):
            kept.append(entry)
    return among(pool, kept) if kept else None


def _blend(pool: Pool, first: Ensemble, second: Ensemble, k: int) -> Ensemble:
    """Weigh two ensembles by the posterior mean of the first's share.

    The first is known to be good from all the examples. The fewer that can vouch for the second, the less it gets.
    """
    both = (mean_prediction(pool.task, each.logits("validation"), each.weights) for each in (first, second))
    mixture, steps = _MixtureLoss(pool, both, "validation"), np.arange(_BLEND_STEPS + 1)
    if k == 1:
        alone = [mixture.losses([side], mixture.temperature([side])) for side in (0, 1)]
        return second if _clearly_better(alone[1], alone[0]) else first
    options = [[0] * step + [1] * (_BLEND_STEPS - step) for step in steps]
    fits = np.array([pool.task.log_likelihood(mixture.losses(picks, mixture.temperature(picks))) for picks in options])
    prior = (steps / _BLEND_STEPS) ** ((_EXAMPLES_TO_VOUCH / len(mixture.losses([0], 1.0))) ** 2)
    share = float(np.average(steps / _BLEND_STEPS, weights=1e-300 + prior * np.exp(fits - fits.max())))
    if not _LEAST_SHARE < share < 1 - _LEAST_SHARE:
        return first if share > 0.5 else second
    weights = (*(share * each for each in first.weights), *((1 - share) * each for each in second.weights))
    return Ensemble(first.members + second.members, weights)


def _greedy(pool: Pool, ranking: list[Entry], split: Split, k: int) -> Ensemble:
    shortlist = ranking[: _SHORTLIST_PER_MEMBER * k]
    # Class by class in memory: a sum or a maximum over a few classes is then many times quicker.
    mixture = _MixtureLoss(pool, (pool.task.link(np.asfortranarray(each.logits(split))) for each in shortlist), split)
    picks = _longest_good_top(mixture, min(k, len(shortlist)))
    for _ in range(_CHANGES_PER_MEMBER * k):
        temperature, members = mixture.temperature(picks), sorted(set(picks))
        kept = picks
        if len(members) == k:
            # A newcomer must take the place of the member that is missed least.
            remainders = [[pick for pick in picks if pick != member] for member in members]
            kept = mixture.best(remainders, temperature) if k > 1 else []
        options = [[*(picks if pick in members else kept), pick] for pick in range(len(shortlist))]
        changed = mixture.best(options, temperature)
        if not _clearly_better(mixture.losses(changed, temperature), mixture.losses(picks, temperature)):
            break
        picks = changed
    chosen, counts = np.unique(picks, return_counts=True)
    return Ensemble(tuple(shortlist[index] for index in chosen), tuple((counts / counts.sum()).tolist()))


def _longest_good_top(mixture: _MixtureLoss, most: int) -> list[int]:
    tops = [list(range(size)) for size in range(1, most + 1)]
    losses = [mixture.losses(top, mixture.temperature(top)) for top in tops]
    least = min(losses, key=np.mean)
    return [top for top, loss in zip(tops, losses, strict=True) if not _clearly_better(least, loss)][-1]


def _clearly_better(losses: np.ndarray, than: np.ndarray) -> bool:
    gains = than - losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) + 1e-7)


SELECTORS: dict[str, Selector] = {"top-k": top_k, "top1x": top_1x, "greedy": greedy}
