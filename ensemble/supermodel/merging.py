"""The skill merge: each member's units join the network unless it has their twins already."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ensemble.errors import EnsembleError
from ensemble.supermodel.layers import INPUT, Layer, Layers, Unit, Units, trimmed

# A skill's largest weights rule out nearly every other, so the rest seldom need comparing.
_SCREENING_WEIGHTS = 8


@dataclass(frozen=True)
class Tolerance:
    """The rule for twins: all weights differ by at most `tau`, as a share of the larger unless `absolute`."""

    tau: float = 0.0
    absolute: bool = False

    def close(self, first: Tensor, second: Tensor) -> Tensor:
        scale = 1 if self.absolute else torch.maximum(first.abs(), second.abs())
        return ((first - second).abs() <= self.tau * scale).all(-1)

    def twin(self, skill: Tensor, known: Tensor) -> int | None:
        """Find the nearest row of `known` that is close to `skill`."""
        largest = skill.abs().topk(min(_SCREENING_WEIGHTS, len(skill))).indices
        rows = self.close(skill[largest], known[:, largest]).nonzero().flatten()
        rows = rows[self.close(skill, known[rows])]
        return int(rows[(known[rows] - skill).abs().sum(1).argmin()]) if len(rows) else None


EXACT = Tolerance()


_NO_NORM = torch.zeros(4)


def merge(members: Sequence[Layers], tolerance: Tolerance = EXACT) -> Layers:
    """Build one network whose logits are the mean of the members'. What they do not share stays in branches."""
    if len({member[-1].width for member in members}) != 1:
        raise EnsembleError("Give at least one network to merge, and all with the same number of classes.")
    skills = _SkillSet(tolerance)
    outputs = Counter(skills.collect(member, f"m{number}_") for number, member in enumerate(members))
    layers, total = _by_depth(skills.layers), None
    for number, (units, count) in enumerate(outputs.items()):
        layers.append(Layer(f"share_{number}", "scale", (units,), (1,), {"factor": count / len(members)}))
        if total:
            layers.append(Layer(f"sum_{number}", "add", (total, layers[-1].units), (1,)))
        total = layers[-1].units
    return trimmed(tuple(layers))


class _SkillSet:
    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self.layers: list[Layer] = []
        self._mixing: dict[Hashable, list[tuple[Layer, Tensor]]] = defaultdict(list)
        self._channelwise: dict[Hashable, list[tuple[Unit, Tensor]]] = defaultdict(list)

    def collect(self, member: Layers, prefix: str) -> Units:
        """Add a member's new skills, and return the units that now hold its logits."""
        moves, norms = dict[Unit, Unit](), _following_norms(member)
        for original in member:
            layer = replace(original.rewired(moves).folded(), name=prefix + original.name)
            if layer.mixes:
                homes = self._place_mixing(layer, torch.stack([norms.get(unit, _NO_NORM) for unit in original.units]))
            else:
                homes = self._place_channelwise(layer)
            moves |= zip(original.units, homes, strict=True)
        return tuple(moves[unit] for unit in member[-1].units)

    def _place_mixing(self, layer: Layer, norms: Tensor) -> list[Unit]:
        alike = self._mixing[_geometry(layer), layer.tensors["weight"].shape[2:]]
        related = [(other, rows) for other, rows in alike if not set(other.sources[0]).isdisjoint(layer.sources[0])]
        related.append((layer, norms))
        sources = list(dict.fromkeys(unit for other, _ in related for unit in other.sources[0]))
        skills = torch.cat([_skills(other, rows, sources) for other, rows in related])
        # New skills move up behind the known ones, so that they can be twins for the rest of their own layer.
        known = [unit for other, _ in related[:-1] for unit in other.units]
        homes, kept = [], list[int]()
        for row, skill in enumerate(skills[len(known) :].clone()):
            if (twin := self._tolerance.twin(skill, skills[: len(known)])) is None:
                twin = len(known)
                skills[twin] = skill
                known.append((layer.name, len(kept)))
                kept.append(row)
            homes.append(known[twin])
        if kept:
            self.layers.append(layer.rows(kept))
            alike.append((self.layers[-1], norms[kept]))
        return homes

    def _place_channelwise(self, layer: Layer) -> list[Unit]:
        rows = torch.cat([torch.zeros(layer.width, 0), *(_rows(value) for value in layer.tensors.values())], 1)
        # A layer norm's units depend on all its sources, so it matches whole or not at all.
        whole = layer.sources[0] if layer.operation == "layer_norm" else ()
        kind = (_geometry(layer), frozenset(Counter(whole).items()))
        candidates = [self._channelwise[kind, sources] for sources in zip(*layer.sources, strict=True)]
        homes, kept = [], list[int]()
        all_new = bool(whole) and any(self._twin(*pair) is None for pair in zip(rows, candidates, strict=True))
        for row, (values, known) in enumerate(zip(rows, candidates, strict=True)):
            if all_new or (twin := self._twin(values, known)) is None:
                twin = (layer.name, len(kept))
                known.append((twin, values))
                kept.append(row)
            homes.append(twin)
        if kept:
            self.layers.append(layer.rows(kept))
        return homes

    def _twin(self, values: Tensor, known: list[tuple[Unit, Tensor]]) -> Unit | None:
        return next((unit for unit, other in known if not len(values) or self._tolerance.close(values, other)), None)


def _geometry(layer: Layer) -> Hashable:
    return layer.operation, layer.size, tuple(sorted(layer.settings.items()))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1)


def _skills(layer: Layer, norms: Tensor, sources: list[Unit]) -> Tensor:
    """Make a row for each unit: its weights, with zeros for the sources that it lacks, its bias and its norm."""
    weight, places = layer.tensors["weight"], {unit: place for place, unit in enumerate(sources)}
    spread = weight.new_zeros(len(weight), len(sources), *weight.shape[2:])
    spread[:, [places[unit] for unit in layer.sources[0]]] = weight
    return torch.cat([_rows(spread), _rows(layer.tensors.get("bias", torch.zeros(len(weight)))), norms], 1)


def _following_norms(layers: Layers) -> dict[Unit, Tensor]:
    """Find the batch norm that each unit goes into, directly or through pooling."""
    norms: dict[Unit, Tensor] = {}
    for layer in reversed(layers):
        if layer.operation == "batch_norm" and layer.tensors["mean"].numel() == layer.width:
            rows = torch.cat([_rows(value) for value in layer.tensors.values()], 1)
            norms |= zip(layer.sources[0], rows, strict=True)
        elif layer.operation.endswith("_pool"):
            pairs = zip(layer.sources[0], layer.units, strict=True)
            norms |= {source: norms[unit] for source, unit in pairs if unit in norms}
    return norms


def _by_depth(layers: list[Layer]) -> list[Layer]:
    """Sort layers by depth, so that compression can point any member at another's earlier units."""
    depths = {INPUT: 0}
    for layer in layers:
        depths[layer.name] = layer.mixes + max(depths[name] for units in layer.sources for name, _ in units)
    return sorted(layers, key=lambda layer: depths[layer.name])
