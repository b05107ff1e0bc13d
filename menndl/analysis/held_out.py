"""Repeat the choice of an ensemble without each part of a run's held-out examples, and predict that part."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ensemble.pool import Cutoffs, Pool, Split, by_fitness
from ensemble.resampling import Choice, Round, choose_without_each_fold, cutoffs_from
from menndl.data.dataset import Manifest
from menndl.data.folds import deal_out
from menndl.task import Task
from menndl.task.answers import Answers
from menndl.task.scoring import CUSTOM_METRICS

_FOLDS, _MOST_ROUNDS = 3, 4
# A round costs about as much as the logits of the networks that greedy selection looks at.
_LOGITS_IN_ALL_ROUNDS, _SHORTLIST = 2 * 10**6, 32
# Of a larger pool, only the fittest take part. Their luck is then not wholly removed.
_MOST_NETWORKS, _MOST_LOGITS = 500, 2**27


@dataclass(frozen=True)
class HeldOut:
    """Predictions for the training examples at these `positions`, by ensembles that were chosen without them."""

    task: Task
    positions: np.ndarray
    targets: np.ndarray
    groups: np.ndarray | None
    rounds: list[Round]
    notes: tuple[str, ...] = ()

    def cutoffs(self, temperature: float) -> Cutoffs:
        return cutoffs_from(self.task, self.rounds, self.targets, self.groups, temperature)

    def answers(self, temperature: float) -> list[Answers]:
        """Give each round's answers at the model's temperature. One for each fold would sharpen the unlucky folds."""
        if self.task.has_thresholds:
            return [self._with_thresholds(each, temperature) for each in self.rounds]
        cutoffs = self.cutoffs(temperature)
        return [self._answers(each, temperature, cutoffs) for each in self.rounds]

    def _answers(self, own: Round, temperature: float, cutoffs: Cutoffs) -> Answers:
        return self.task.answers(self.task.calibrate(own.predictions, temperature), own.spread, cutoffs)

    def _with_thresholds(self, own: Round, temperature: float) -> Answers:
        """Decide each fold's labels by thresholds that are fitted on the other folds."""
        parts, order = [], []
        for fold in np.unique(own.folds):
            rows, rest = own.folds == fold, own.folds != fold
            cutoffs = cutoffs_from(self.task, [own.only(rest)], self.targets[rest], None, temperature)
            parts.append(self._answers(own.only(rows), temperature, cutoffs))
            order.append(np.flatnonzero(rows))
        return Answers.joined(parts).only(np.argsort(np.concatenate(order)))


def hold_out(pool: Pool, data: Manifest, metric: str, choose: Choice, combine: str, on_all: bool = False) -> HeldOut:
    """Predict the validation examples, or `on_all` the labelled ones with the networks that have held each out."""
    task, notes = data.task, tuple[str, ...]()
    split: Split = "out_of_fold" if on_all else "validation"
    pool = pool.only(lambda entry: entry.out_of_fold or not on_all)
    crossed = pool.out_of_fold_targets is not None and any(each.out_of_fold for each in pool.entries)
    rows = np.arange(len(data.train_targets)) if crossed else data.validation_indices
    most = int(np.clip(_MOST_LOGITS / (len(data.validation_indices) * task.output_size), _SHORTLIST, _MOST_NETWORKS))
    if len(pool.entries) > most:
        notes = (f"The correction for the choice covers only the fittest {most:,} of {len(pool.entries):,} networks.",)
        fittest = {each.id for each in by_fitness(pool.entries)[:most]}
        pool = pool.only(
            lambda entry: entry.id in fittest or entry.out_of_fold or bool(entry.baseline or entry.copy_of)
        )
    work = len(rows) * task.output_size * min(len(pool.entries), _SHORTLIST)
    count = int(np.clip(_LOGITS_IN_ALL_ROUNDS / work, 1, _MOST_ROUNDS if pool.entries[1:] else 1))
    rounds = [_folds(data, rows, crossed, seed) for seed in range(count)]
    found = choose_without_each_fold(pool, choose, combine, _fitness(task, metric), split, rounds)

    positions = rows if on_all else data.validation_indices
    copies = () if data.copies is None else data.validation_indices[data.copies.validation]
    fresh = ~np.isin(positions, copies)
    if not fresh.any():
        fresh = ~fresh
        notes = (*notes, "Every held-out example is a copy of a training example, so the scores are too good.")
    elif not fresh.all():
        # Only a run that an earlier release began has some.
        copies_note = (
            f"{(~fresh).sum():,} validation examples are copies of training examples. They are left out of these "
            "scores, but they took part in choosing the members."
        )
        notes = (*notes, copies_note)
    groups = None if data.groups is None else data.groups[positions[fresh]]
    return HeldOut(
        task,
        positions[fresh],
        data.train_targets[positions[fresh]],
        groups,
        [each.only(fresh) for each in found],
        notes,
    )


def _folds(data: Manifest, rows: np.ndarray, crossed: bool, seed: int) -> dict[Split, np.ndarray]:
    """Divide these training examples into folds of whole units, with equal shares of each class and of validation."""
    strata = 2 * data.task.strata(data.train_targets[rows]) + np.isin(rows, data.validation_indices)
    units = np.arange(len(rows)) if data.groups is None else np.unique(data.groups[rows], return_inverse=True)[1]
    folds = deal_out(strata, units, np.random.default_rng(seed).permutation(len(rows)), np.full(_FOLDS, 1 / _FOLDS))
    return {"out_of_fold": folds, "validation": folds[data.validation_indices]} if crossed else {"validation": folds}


def _fitness(task: Task, metric: str) -> Callable[[np.ndarray, np.ndarray], float]:
    """Give the run's fitness, or the task's usual one if that is a plugin's which is not loaded."""
    return task.metric(metric if metric in (*task.fitness_metrics, *CUSTOM_METRICS) else task.fitness_metrics[0])
