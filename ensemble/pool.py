"""The stored predictions that ensembles are drawn from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol

import numpy as np

Split = Literal["validation", "test", "out_of_fold"]
# What turns predictions into answers, with a value for each output: thresholds, or the widths of intervals.
Cutoffs = dict[str, list[float]]


class Scoring(Protocol):
    """What ensembles need of the caller's task: its link from logits to predictions, and how to score those.

    `score` is the headline, such as accuracy. `spread` is the members' standard deviation for each image and output.
    """

    score_name: ClassVar[str]
    gives_probabilities: ClassVar[bool]
    has_exclusive_classes: ClassVar[bool]

    @property
    def kind(self) -> str: ...
    def link(self, outputs: np.ndarray) -> np.ndarray: ...
    def decide(self, predictions: np.ndarray) -> np.ndarray: ...
    def comparable(self, decisions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Give the members' decisions in a form that `ensemble.diversity` takes."""

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray: ...
    def log_likelihood(self, losses: np.ndarray) -> float: ...
    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float: ...
    def importance(self, targets: np.ndarray) -> np.ndarray: ...
    def calibrate(self, predictions: np.ndarray, temperature: float) -> np.ndarray: ...
    def fit_temperature(self, predictions: np.ndarray, targets: np.ndarray) -> float: ...
    def calibration_error(self, predictions: np.ndarray, targets: np.ndarray) -> float | None: ...
    def fit_cutoffs(
        self, predictions: np.ndarray, targets: np.ndarray, spread: np.ndarray, units: np.ndarray | None = None
    ) -> Cutoffs: ...
    def metrics(
        self, predictions: np.ndarray, targets: np.ndarray, cutoffs: Cutoffs, spread: np.ndarray
    ) -> tuple[dict[str, float], dict[str, dict[str, float]]]: ...


def if_accuracy(score_name: str, score: float | None) -> float | None:
    """Fill a key that is named for accuracy, which other scores leave empty."""
    return score if score_name == "accuracy" else None


@dataclass(frozen=True)
class Entry:
    """One network. Its logits are read only when asked for, so a pool can be far larger than memory.

    Networks of one `lineage` have passed weights on to one another, so they are not independent. An `out_of_fold` one
    has logits for every labelled image, each from a fit without that image. `loss` is on those, or else on validation.
    The `baseline` is a simple model, which is ranked only if there is no network. If it `is_constant`, it has learnt
    nothing, and never joins networks. One that `continues` is a longer training of an earlier network of its lineage.
    """

    id: str
    fitness: float
    source: str
    lineage: str
    logits: Callable[[Split], np.ndarray] = field(compare=False, repr=False)
    copy_of: str | None = None
    has_weights: bool = True
    loss: float | None = None
    out_of_fold: bool = False
    baseline: bool = False
    macs: int = 0
    is_constant: bool = False
    continues: bool = False


@dataclass(frozen=True)
class Pool:
    """The networks to choose from. `validation_targets` is None unless all were validated on the same images.

    If it is `balanced`, every class counts the same in choosing members. `max_macs` limits the cost of its own model.
    """

    task: Scoring
    entries: tuple[Entry, ...]
    validation_targets: np.ndarray | None
    test_targets: np.ndarray | None
    out_of_fold_targets: np.ndarray | None = None
    balanced: bool = False
    max_macs: int | None = None

    def ranking(self) -> list[Entry]:
        """List the best network of each lineage, fittest first, without retrained copies."""
        lineages: dict[str, list[Entry]] = {}
        for entry in by_fitness(entry for entry in self.entries if entry.copy_of is None and not entry.baseline):
            lineages.setdefault(entry.lineage, []).append(entry)
        return by_fitness(map(_best_of_lineage, lineages.values())) or self.baselines()

    def baselines(self) -> list[Entry]:
        """List the simple model, if there is one. Runs on the same data have the same."""
        return by_fitness(entry for entry in self.entries if entry.baseline)[:1]

    def useful_baselines(self) -> list[Entry]:
        """List the simple model if it may join networks. A few examples cannot show that they beat a constant."""
        return [entry for entry in self.baselines() if not entry.is_constant]

    def targets(self, split: Split) -> np.ndarray | None:
        return getattr(self, f"{split}_targets")

    def only(self, wanted: Callable[[Entry], bool]) -> "Pool":
        return replace(self, entries=tuple(filter(wanted, self.entries)))

    def with_relatives(self, count: int) -> "Pool":
        """Let this many of the fittest networks that `ranking` leaves out rank as lineages of their own."""
        ranked = {entry.id for entry in (*self.ranking(), *(each for each in self.entries if each.baseline))}
        relatives = by_fitness(entry for entry in self.entries if entry.copy_of is None and entry.id not in ranked)
        admitted = {entry.id: replace(entry, lineage=f"{entry.lineage}/{entry.id}") for entry in relatives[:count]}
        return replace(self, entries=tuple(admitted.get(entry.id, entry) for entry in self.entries))

    def copies_of(self, original: Entry) -> list[Entry]:
        return sorted((entry for entry in self.entries if entry.copy_of == original.id), key=lambda entry: entry.id)


@dataclass(frozen=True)
class Ensemble:
    members: tuple[Entry, ...]
    weights: tuple[float, ...]

    @classmethod
    def uniform(cls, members: list[Entry]) -> "Ensemble":
        return cls(tuple(members), (1 / len(members),) * len(members))

    @property
    def macs(self) -> int:
        return sum(member.macs for member in self.members)

    def logits(self, split: Split) -> np.ndarray:
        """Read the members' logits, shaped (members, images, outputs)."""
        return np.stack([member.logits(split) for member in self.members])


def _best_of_lineage(fittest_first: list[Entry]) -> Entry:
    # The stages of one training make nearly the same mistakes, so only the loss tells them apart reliably.
    if any(each.continues for each in fittest_first):
        return min(fittest_first, key=lambda each: each.loss or 0.0)
    return fittest_first[0]


def by_fitness(entries: Iterable[Entry]) -> list[Entry]:
    """Rank networks. On few validation examples many tie in fitness, and then the lower loss wins."""
    return sorted(entries, key=lambda entry: (-entry.fitness, entry.loss or 0.0, entry.id))
