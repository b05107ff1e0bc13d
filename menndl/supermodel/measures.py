"""Measure a finished Supermodel and its members. Only here are the test labels used."""

import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ensemble.pool import Entry, Split, if_accuracy
from ensemble.supermodel.paper.selection import Selection
from menndl.nn.network import Network
from menndl.supermodel.request import Measures
from menndl.task import Task
from menndl.training.examples import Examples

_TIMED_IMAGES, _TIMED_MACS = 128, 10**10


@dataclass(frozen=True)
class NamedNetwork:
    """A member or a Supermodel. `stored_logits` spares a network of the search from being run again.

    Such a network has its `entry` in the pool. One that `saw_validation` has learnt from the validation examples.
    """

    id: str
    network: Network
    stored_logits: Callable[[Split], np.ndarray | None] | None = None
    selection: Selection | None = None
    weight: float = 1.0
    entry: Entry | None = None
    saw_validation: bool = False

    def logits(self, split: Split, examples: Examples) -> np.ndarray:
        stored = self.stored_logits(split) if self.stored_logits else None
        logits = examples.logits(self.network) if stored is None else stored
        return self.selection.revise(self.network, logits, examples.read) if self.selection else logits


def measure(
    task: Task, groups: Sequence[Sequence[NamedNetwork]], splits: Mapping[Split, Examples], timed: Examples
) -> Iterator[Measures]:
    """Measure each group as an ensemble. A network that is in several is run once."""
    networks = {each.id: each for group in groups for each in group}
    costliest = max(each.network.graph.cost().macs for each in networks.values())
    timed = timed.only(slice(min(_TIMED_IMAGES, 4 + _TIMED_MACS // costliest)))
    logits = {(name, split): each.logits(split, splits[split]) for name, each in networks.items() for split in splits}
    seconds = {
        name: min(timeit.repeat(partial(timed.logits, each.network), number=1, repeat=4)) / len(timed)
        for name, each in networks.items()
    }
    for group in groups:
        weights = [each.weight for each in group]
        scores = {
            split: task.score(
                np.average([task.link(logits[each.id, split]) for each in group], 0, weights), examples.targets
            )
            for split, examples in splits.items()
        }
        costs = [each.network.graph.cost() for each in group]
        yield Measures(
            if_accuracy(task.score_name, scores.get("validation")),
            if_accuracy(task.score_name, scores.get("test")),
            sum(cost.macs for cost in costs),
            sum(cost.parameters for cost in costs),
            sum(seconds[each.id] for each in group),
            scores.get("validation"),
            scores.get("test"),
        )
