"""Turn the members' logits into a model's answers, in the user's own terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ensemble.combination import COMBINERS, spread_of
from ensemble.pool import Cutoffs
from menndl.errors import look_up
from menndl.task.metrics import Measured

if TYPE_CHECKING:
    from menndl.task.protocol import Task


@dataclass(frozen=True)
class Mixture:
    """How a model combines its members, and calibrates the result."""

    weights: tuple[float, ...] = (1.0,)
    combine: str = "softmax"
    temperature: float = 1.0
    cutoffs: Cutoffs = field(default_factory=dict)


@dataclass(frozen=True)
class Answers:
    """`predictions` are calibrated probabilities, or numbers in their own units.

    `decisions` are positions in the task's names, 0/1 rows, or the numbers again. Only numbers have `margins`, which
    are half the widths of their intervals, and the members' `spread`. For other tasks those have no columns.
    """

    task: "Task"
    predictions: np.ndarray
    decisions: np.ndarray
    margins: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, task: "Task", logits: np.ndarray, mixture: Mixture) -> "Answers":
        combined = look_up(COMBINERS, mixture.combine, "way to combine")(task, logits, mixture.weights)
        spread = combined[:, :0] if task.gives_probabilities else spread_of(logits, mixture.weights)
        return task.answers(task.calibrate(combined, mixture.temperature), spread, mixture.cutoffs)

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        return cls(parts[0].task, *map(np.concatenate, zip(*(each._arrays().values() for each in parts), strict=True)))

    def pooled(self, members: np.ndarray) -> "Answers":
        """Average the predictions of the examples that share a number. A label takes the majority of its decisions."""

        def mean(values: np.ndarray) -> np.ndarray:
            np.add.at(sums := np.zeros((members.max() + 1, values.shape[1])), members, values)
            return sums / np.bincount(members)[:, None]

        predictions = mean(self.predictions)
        decisions = self.task.decide(mean(self.decisions) if self.task.has_thresholds else predictions)
        # An example's interval says nothing of a mean's.
        return Answers(self.task, predictions, decisions, mean(self.margins) * np.nan, mean(self.spread))

    def measured(self, targets: np.ndarray, weights: np.ndarray | None = None) -> Measured:
        """Set these answers beside the truth, under `weights` that are shaped (examples, weightings)."""
        weights = np.ones((len(targets), 1)) if weights is None else weights
        return self.task.measure(self.predictions, self.decisions, targets, weights, self.margins)

    def only(self, rows: np.ndarray) -> "Answers":
        return replace(self, task=self.task, **{name: array[rows] for name, array in self._arrays().items()})

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if name != "task"}


def joined_names(names: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Give the name at each position that is chosen, or list those that each row marks with a one."""
    if chosen.ndim == 1:
        return names[chosen]
    return np.array([";".join(map(str, names[row == 1])) for row in chosen], str)
