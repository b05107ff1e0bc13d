"""Replay the table: make the ensemble of any entries from their stored predictions, and add up what they cost."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.suite.datasets import Dataset, Task, error, true_targets
from benchmarks.suite.entries import START_UP_FILE, TARGETS_FILE, Entry, read_entries, table_folder

_PICKS = 12
# Of masks, evenly spaced pixels stand for the rest.
_MOST_JUDGED = 100_000
_LEAST_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Replay:
    """An ensemble with each member's weight, by name, and the seconds that it would have taken."""

    weights: dict[str, float]
    seconds: float
    validation_loss: float


@dataclass(frozen=True)
class Table:
    """One data set's entries, by name. It holds no test target, so no choice that it makes can depend on one.

    `start_up` is the seconds to load menndl and the data, which every replay pays once.
    """

    task: Task
    entries: dict[str, Entry]
    validation_targets: np.ndarray
    start_up: float

    @classmethod
    def read(cls, dataset: Dataset, machine: str, work: Path) -> "Table | None":
        """Read a data set's table, or give None if it has no entry yet."""
        folder = table_folder(dataset, machine, work)
        stored = read_entries(folder)
        if not stored:
            return None
        # menndl trains on a validation example that looks like a training one, and spectrograms differ in those.
        rows = reduce(np.intersect1d, (each.rows for each in stored), np.sort(stored[0].rows))
        entries = {}
        for entry in stored:
            places = pd.Index(entry.rows).get_indexer(rows)
            entries[entry.name] = replace(entry, rows=rows, validation=entry.validation[places])
        start_up = json.loads((folder / START_UP_FILE).read_text())
        return cls(dataset.task, entries, np.load(folder / TARGETS_FILE)[rows], start_up)

    @cached_property
    def _judged(self) -> dict[str, np.ndarray]:
        """Give what a loss needs of each entry: its errors in numbers, or the probabilities of the true classes."""
        targets = self.validation_targets
        if self.task == "regression":
            return {name: each.validation - targets for name, each in self.entries.items()}
        rows = np.arange(0, targets.size, 1 + targets.size // _MOST_JUDGED)
        classes = targets.ravel()[rows]
        return {
            name: each.validation.reshape(targets.size, -1)[rows, classes].astype("f4")
            for name, each in self.entries.items()
        }

    def validation_loss(self, picks: Sequence[str]) -> float:
        """Return the log loss or the mean squared error of the mean of some entries, which may repeat."""
        mean = np.mean([self._judged[name] for name in picks], axis=0)
        if self.task == "regression":
            return float(np.mean(mean**2))
        return float(-np.log(mean.clip(min=_LEAST_PROBABILITY)).mean())

    def seconds(self, trained: Sequence[str], tested: Sequence[str]) -> float:
        """Add up the start-up, the training of some entries and the testing of some. A shared step counts once."""
        total = self.start_up
        for names, part in ((trained, "training"), (tested, "testing")):
            entries = [self.entries[name] for name in set(names)]
            shared = {step: cost for each in entries for step, cost in each.shared.items()}
            total += sum(getattr(cost, part) for cost in (*shared.values(), *(each.own for each in entries)))
        return total

    def _selected(self, first: str, candidates: Sequence[str], budget: float) -> list[str]:
        """Add the entry that lowers the loss most, with replacement (Caruana et al., 2004), and keep the best mix."""
        picks, mixes = [first], [[first]]
        for _ in range(_PICKS - 1):
            options = [[*picks, name] for name in candidates]
            picks = min((each for each in options if self.seconds(each, each) <= budget), key=self.validation_loss)
            mixes.append(picks)
        return min(mixes, key=self.validation_loss)

    def _replay(self, picks: list[str], trained: Sequence[str]) -> Replay:
        weights = {name: count / len(picks) for name, count in Counter(picks).most_common()}
        return Replay(weights, self.seconds(trained, picks), self.validation_loss(picks))

    def in_order(self, order: Sequence[str], budget: float) -> Replay | None:
        """Train entries in this order while the budget allows, and choose an ensemble from them on validation.

        Every entry is paid for, whether or not it becomes a member. One that the table lacks, or that no longer fits,
        is passed over. It gives None if none fits.
        """
        trained: list[str] = []
        replay = None
        for name in (each for each in order if each in self.entries):
            if self.seconds([*trained, name], []) > budget:
                continue
            candidates = [*trained, name]
            best = min(candidates, key=lambda each: self.validation_loss([each]))
            longer = self._replay(self._selected(best, candidates, np.inf), candidates)
            if longer.seconds <= budget:
                trained, replay = candidates, longer
        return replay

    def best(self, budget: float) -> Replay | None:
        """Find the ensemble with the least validation loss whose members fit the budget, or None if none does.

        Only the members are paid for, so this is what a search would reach if it knew in advance what to train.
        """
        affordable = [name for name in self.entries if self.seconds([name], [name]) <= budget]
        if not affordable:
            return None
        # The best single entry may leave no time for others, so each is tried as the first.
        picks = min((self._selected(first, affordable, budget) for first in affordable), key=self.validation_loss)
        return self._replay(picks, picks)

    def predictions(self, weights: dict[str, float], split: str) -> np.ndarray:
        """Give an ensemble's classes, numbers or masks for `validation` or `test`."""
        mean = sum(weight * getattr(self.entries[name], split).astype("f4") for name, weight in weights.items())
        return mean if self.task == "regression" else mean.argmax(axis=-1)


def error_on_test(table: Table, weights: dict[str, float], dataset: Dataset, work: Path) -> float:
    """Score an ensemble that has been chosen."""
    return error(dataset.task, table.predictions(weights, "test"), true_targets(dataset, work))
