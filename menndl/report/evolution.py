"""What a search's evolution did: who descends from whom, and which mutations gained."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from menndl.store.history import History
from menndl.store.trial import Candidate, Success

_MOST_IN_A_TREE, _MOST_MUTATIONS = 300, 16
# A child is compared with its parent if their trainings were planned to be within this factor of the same length.
_SAME_LENGTH = 1.5


@dataclass(frozen=True)
class Relative:
    """A network in a family tree. `depth` counts its ancestors, and `parent` is the first, if that is drawn too."""

    id: str
    parent: str | None
    depth: int
    score: float
    is_promoted: bool
    is_member: bool


@dataclass(frozen=True)
class MutationGain:
    """How the children with one mutation fared: how many beat their parent, and the median change in their loss."""

    name: str
    children: int
    better: int
    change: float


def family_tree(history: History, members: Collection[str]) -> list[Relative]:
    """List the members and then the fittest networks, as many as can be drawn, each after its ancestors."""
    trained = {candidate.id: (candidate, success) for candidate, success in history.trained_in_outline("search")}
    by_importance = sorted(trained, key=lambda name: (name not in members, -trained[name][1].fitness))
    drawn: dict[str, Relative] = {}
    for name in by_importance:
        if len(drawn) >= _MOST_IN_A_TREE:
            break
        line: list[str] = []
        while name in trained and name not in drawn:
            line.append(name)
            name = next(iter(trained[name][0].parents), "")
        parent = drawn.get(name)
        for each in reversed(line):
            candidate, success = trained[each]
            parent_id, depth = (parent.id, parent.depth + 1) if parent else (None, 0)
            parent = drawn[each] = Relative(each, parent_id, depth, success.score, candidate.finalist, each in members)
    return list(drawn.values())


def mutation_gains(histories: Sequence[History]) -> list[MutationGain]:
    """Sum up the commonest mutations, those that lowered the validation loss most first."""
    changes: dict[str, list[float]] = defaultdict(list)
    for history in histories:
        for child, change in _changes_in_loss(history):
            for name in child.mutations:
                changes[name].append(change)
    commonest = sorted(changes, key=lambda name: (-len(changes[name]), name))[:_MOST_MUTATIONS]
    gains = []
    for name in commonest:
        own = changes[name]
        gains.append(MutationGain(name, len(own), sum(each < 0 for each in own), statistics.median(own)))
    return sorted(gains, key=lambda each: each.change)


def _changes_in_loss(history: History) -> Iterator[tuple[Candidate, float]]:
    """Yield each child that trained as its parent did, with the change in the loss as a share of the parent's."""
    trained: dict[str, tuple[Candidate, Success]] = {each[0].id: each for each in history.trained("search")}
    for child, success in trained.values():
        if not child.mutations or child.start or child.parents[0] not in trained:
            continue
        parent, before = trained[child.parents[0]]
        ratio = (child.planned_seconds or 1) / (parent.planned_seconds or 1)
        is_alike = 1 / _SAME_LENGTH <= ratio <= _SAME_LENGTH and child.folds == parent.folds
        if is_alike and success.loss is not None and before.loss:
            yield child, success.loss / before.loss - 1
