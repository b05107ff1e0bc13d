"""Make one network of some members: all of them as they are, merged, or the best that a limit on the cost allows."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ensemble.combination import calibrated_losses, mean_prediction
from ensemble.errors import EnsembleError
from ensemble.pool import Ensemble, Entry, Pool
from ensemble.selection import among, within_limit
from ensemble.supermodel.layers import Layers, macs
from ensemble.supermodel.merging import EXACT, Tolerance
from ensemble.supermodel.tracing import trace
from menndl.graph.joining import Part, as_one_network, mean_of, with_views, without_views
from menndl.graph.operations import tensor_shape
from menndl.nn.network import built
from menndl.supermodel.conversion import to_network
from menndl.supermodel.measures import NamedNetwork
from menndl.task import Task
from menndl.task.scoring import LEAST_PROBABILITY
from menndl.training.examples import Examples

# From members' layers, a limit on the cost and whether any has learnt from the validation examples, to their merge.
Merge = Callable[[list[Layers], int | None, bool], tuple[Layers, Tolerance]]
# Compressed further than this, networks from scratch are not worth a try beside a trunk.
_LEAST_SHARE_BESIDE_TRUNKS = 0.05
# Trunks that leave this share of the limit cost the other members next to nothing.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Assembly:
    """One network, and the members that it was made of, with their weights.

    It combines their `"softmax"` or their `"logits"`. If it `is_exact`, nothing was lost by merging or compressing.
    `judged_logits` are those for the validation examples by which its weights were chosen, if they were.
    """

    part: Part
    members: tuple[NamedNetwork, ...]
    combine: str
    tolerance: Tolerance = EXACT
    is_exact: bool = True
    judged_logits: np.ndarray | None = None

    @property
    def macs(self) -> int:
        return self.part.graph.cost().macs

    @property
    def saw_validation(self) -> bool:
        return any(each.saw_validation for each in self.members)

    def stored_logits(self, task: Task) -> np.ndarray:
        """Combine the validation logits that the members stored before any of them learnt from those examples."""
        logits = np.stack([each.entry.logits("validation") for each in self.members if each.entry])
        weights = [each.weight for each in self.members]
        if self.combine == "logits" or not task.gives_probabilities:
            return np.average(logits, axis=0, weights=weights)
        return _as_logits(task, mean_prediction(task, logits, weights))


def _as_logits(task: Task, probabilities: np.ndarray) -> np.ndarray:
    probabilities = probabilities.clip(min=LEAST_PROBABILITY)
    if task.has_exclusive_classes:
        return np.log(probabilities)
    return np.log(probabilities / (1 - probabilities).clip(min=LEAST_PROBABILITY))


def joined(members: Sequence[NamedNetwork], combine: str, task: Task) -> Assembly:
    """Join members as they are, so that the network gives their ensemble's answers. They share their frozen layers."""
    networks = [(each.network.graph, each.network.weights()) for each in members]
    part = as_one_network(networks, [each.weight for each in members], combine, task.link_name)
    return Assembly(part, tuple(members), "logits" if combine == "logits" else "softmax")


@dataclass(frozen=True)
class Assembler:
    """Merge members, and choose among them on the `validation` examples."""

    task: Task
    pool: Pool
    validation: Examples
    merge: Merge
    say: Callable[[str], None]

    def merged(self, members: Sequence[NamedNetwork], max_macs: int | None = None) -> Assembly:
        """Merge the members from scratch skill by skill, within `max_macs`, and join the others to them whole.

        The mean is of logits, or of probabilities if every member is a classifier on a trunk.
        """
        on_trunks = [each for each in members if each.network.graph.has_trunk]
        if len(on_trunks) == len(members):
            return joined(members, "softmax" if self.task.has_exclusive_classes else "logits", self.task)
        shape, by_views = members[0].network.graph.input_shape, dict[tuple[int, ...], list[NamedNetwork]]()
        traced: dict[str, Layers] = {}
        for member in (each for each in members if each not in on_trunks):
            graph, axes = without_views(member.network.graph)
            traced[member.id] = trace(built(graph, member.network.weights()), tensor_shape(shape))
            by_views.setdefault(axes, []).append(member)
        needed = sum(2 ** len(axes) * macs(traced[each.id]) for axes, group in by_views.items() for each in group)
        must_compress = needed > (max_macs or math.inf)
        if must_compress:
            by_views = {(): [each for each in members if each.id in traced]}
        parts = [Part(each.network.graph, each.network.weights(), each.weight) for each in on_trunks]
        weighted, tolerances = list(on_trunks), []
        for axes, group in by_views.items():
            saw_validation = any(each.saw_validation for each in group)
            limit = max_macs if must_compress else None
            layers, tolerance = self.merge([traced[each.id] for each in group], limit, saw_validation)
            network, weight = to_network(layers, shape), sum(each.weight for each in group)
            parts.append(Part(with_views(network.graph, axes), network.weights(), weight))
            # A merge counts its members equally.
            weighted += [replace(each, weight=weight / len(group)) for each in group]
            tolerances.append(tolerance)
        order = [each.id for each in members]
        weighted.sort(key=lambda each: order.index(each.id))
        tolerance = max(tolerances, key=lambda each: each.tau)
        return Assembly(mean_of(parts), tuple(weighted), "logits", tolerance, not (must_compress or tolerance.tau))

    def within(self, members: Sequence[NamedNetwork], max_macs: int) -> Assembly:
        """Make the network that is best on validation among those within `max_macs`.

        The choices are some whole members, the members from scratch compressed, and those beside whole trunks.
        """
        from_scratch = [each for each in members if not each.network.graph.has_trunk]
        whole = self._best_whole(members, max_macs)
        options = [whole] if whole else []
        if from_scratch:
            on_trunks = [each for each in members if each.network.graph.has_trunk]
            if trunks := self._best_whole(on_trunks, max_macs):
                options += self._beside_or_instead_of(trunks, from_scratch, max_macs)
            else:
                options.append(self.merged(from_scratch, max_macs))
        return self._best_of(options)

    def _best_of(self, options: Sequence[Assembly]) -> Assembly:
        if self.pool.validation_targets is None:
            return options[-1]
        return min(options, key=lambda each: self._loss(self._validation_logits(each)))

    def _best_whole(self, members: Sequence[NamedNetwork], max_macs: int) -> Assembly | None:
        by_id = {each.id: each for each in members}

        def assembled(chosen: Ensemble) -> Assembly:
            pairs = zip(chosen.members, chosen.weights, strict=True)
            return joined([replace(by_id[each.id], weight=weight) for each, weight in pairs], "softmax", self.task)

        chosen = within_limit(self.pool, _entries(members), lambda each: assembled(each).macs <= max_macs)
        return assembled(chosen) if chosen else None

    def _beside_or_instead_of(
        self, trunks: Assembly, from_scratch: list[NamedNetwork], max_macs: int
    ) -> list[Assembly]:
        """Compress the members from scratch in the ways that may pay, judging by their worth before compression."""
        uncompressed = among(self.pool, _entries([*trunks.members, *from_scratch]))
        names = {each.id for each in from_scratch}
        share = sum(
            weight for each, weight in zip(uncompressed.members, uncompressed.weights, strict=True) if each.id in names
        )
        left, needed = max_macs - trunks.macs, sum(each.network.graph.cost().macs for each in from_scratch)
        options = [trunks]
        # They may be impossible to compress that far.
        with suppress(EnsembleError):
            if share > 0.5 and left < _NEARLY_ALL * max_macs:
                options.append(self.merged(from_scratch, max_macs))
            if share > 0 and left >= min(_LEAST_SHARE_BESIDE_TRUNKS * needed, _NEARLY_ALL * max_macs):
                options.append(self._blended(trunks, self.merged(from_scratch, left)))
        if not options[1:]:
            self.say("The members from scratch are left out: they add nothing, or the trunks take up --max-macs.")
        return options

    def _blended(self, trunks: Assembly, compressed: Assembly) -> Assembly:
        """Weigh the trunks' members and the compressed network on validation, and join those that get any weight."""
        logits = self._validation_logits(compressed)
        entry = Entry("compressed", 0.0, "", "compressed", lambda split: logits)
        chosen = among(self.pool, [*_entries(trunks.members), entry])
        weights = {each.id: weight for each, weight in zip(chosen.members, chosen.weights, strict=True)}
        if not (share := weights.pop(entry.id, 0.0)):
            return trunks
        kept = [replace(each, weight=weights[each.id]) for each in trunks.members if each.id in weights]
        whole = [(each.network.graph, each.network.weights()) for each in kept]
        networks = [*whole, (compressed.part.graph, compressed.part.weights)]
        part = as_one_network(networks, [*(each.weight for each in kept), share], "softmax", self.task.link_name)
        merged = [replace(each, weight=share / len(compressed.members)) for each in compressed.members]
        return Assembly(
            part, (*kept, *merged), "softmax", compressed.tolerance, False, self._mixed(kept, logits, share)
        )

    def _mixed(self, kept: Sequence[NamedNetwork], logits: np.ndarray, share: float) -> np.ndarray:
        stacked = np.stack([*(each.logits("validation") for each in _entries(kept)), logits])
        mean = mean_prediction(self.task, stacked, [*(each.weight for each in kept), share])
        return _as_logits(self.task, mean) if self.task.gives_probabilities else mean

    def _validation_logits(self, assembly: Assembly) -> np.ndarray:
        """Give logits by which to judge a network, without the benefit of having learnt from these examples."""
        if assembly.judged_logits is not None:
            return assembly.judged_logits
        if assembly.is_exact:
            return assembly.stored_logits(self.task)
        network = built(assembly.part.graph, assembly.part.weights).tuned_for(self.validation.source.device)
        own = self.validation.logits(network)
        # Its own logits then flatter it, and its members' leave out the compression, so the worse is the nearer.
        return max(own, assembly.stored_logits(self.task), key=self._loss) if assembly.saw_validation else own

    def _loss(self, logits: np.ndarray) -> float:
        targets = self.validation.targets
        importance = self.task.importance(targets) if self.pool.balanced else None
        return float(np.average(calibrated_losses(self.task, logits, targets), weights=importance))


def _entries(members: Sequence[NamedNetwork]) -> list[Entry]:
    return [each.entry for each in members if each.entry]
