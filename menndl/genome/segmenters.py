"""The family of encoders and decoders: a U-Net that is planned from the data, its relatives, and their variation."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

from menndl.errors import MenndlError
from menndl.genome.architectures import ARCHITECTURES, STAGES
from menndl.genome.backbones import Backbone
from menndl.genome.changes import changes
from menndl.genome.designs import STEPS_AT_USUAL_RATE
from menndl.genome.encoder_decoder import LEVEL, as_setting, strides_of
from menndl.genome.expression import describe
from menndl.genome.family import Child
from menndl.genome.genes import MAP, Gene, Genome, Training, Trunk
from menndl.genome.repair import within_limits
from menndl.genome.space import Problem, neighbour
from menndl.graph.graph import Graph
from menndl.graph.operations import Shape

# What a level and a training may choose. The other settings of a training have their choices in the space.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "encoder": (1, 2, 3, 4, 6),
    "decoder": (1, 2, 3),
    "block": ("plain", "residual"),
    "skip": ("add", "join", "none"),
    "patch_side": (0.75, 1.0, 1.5, 2.0, 3.0),
    "foreground": (0.0, 0.15, 0.33, 0.5, 0.67),
    "dice": (0.0, 0.5, 1.0, 2.0, 4.0),
}
_AUGMENTATIONS = ("flip", "flip_vertical", "quarter_turns", "rotate", "zoom", "brightness")
_EVOLVING = ("learning_rate", "weight_decay", "rotate", "zoom", "brightness", "erase", "average", "anneal")
_FEWEST_LEVELS, _MOST_LEVELS, _SHORTEST_HALVED = 2, 7, 8
# By the number of spatial axes: the patches in a batch, and the widths of the reference network's levels.
_BATCHES, _WIDTHS = {2: 12, 3: 2}, (32, 64, 96, 128, 192, 256, 320)
_USUAL_LEVELS = 3
# A network of this many times the reference's cost gets twice the batch, a further level and larger patches.
_LARGE = 4
# Rotation, zoom and erasing cost Dice in a training of fewer steps.
_STEPS_TO_OVERFIT = 3000


@dataclass(frozen=True)
class SegmenterFamily:
    """A `GenomeFamily`. The problem's shape is the usual patch, of which an epoch has this many `patches`.

    `spacing` is the size of a pixel along each axis. Some founders have decoders on the `backbone`.
    """

    problem: Problem
    patches: int
    spacing: tuple[float, ...]
    backbone: Backbone | None = None
    batch: int | None = None
    reference_shrink: int = 1

    def sample(self, rng: Random) -> Genome:
        return self.mutate(self.reference(), 20, rng).genome

    def mutate(self, genome: Genome, mutations: int, rng: Random) -> Child:
        if genome.readout != MAP or len(strides_of(genome.features[0])) != self.problem.dims:
            raise MenndlError("A genome of another task, or for other data, cannot be made to segment this.")
        if genome.trunk and not (self.backbone and self.backbone.source == genome.trunk.source):
            genome = replace(genome, trunk=None)
        for _ in range(mutations):
            genome = rng.choice((self._other_level, self._other_level, self._other_training, self._other_depth))(
                genome, rng
            )
        return Child(self._repaired(genome), {})

    def cross(self, first: Genome, second: Genome, rng: Random) -> Child:
        """Take the first's fine levels and the second's coarse ones, with the training of either."""
        cut = rng.randrange(1, len(first.features))
        levels = first.features if first.trunk else first.features[:cut] + second.features[cut:]
        return Child(replace(first, features=levels, training=rng.choice((first, second)).training), {})

    def scale(self, genome: Genome, macs: float, regularise: bool) -> Genome:
        training = _distorted(genome.training) if regularise else genome.training
        return self._at_cost(replace(genome, training=training), macs)

    def features(self, genome: Genome) -> list[float]:
        levels, training, cost = genome.features, genome.training, self.problem.cost(genome)
        places = np.linspace(0, 1, len(levels))
        sizes = np.log2([[int(each.settings[name]) for each in levels] for name in ("channels", "encoder", "decoder")])
        return [
            *np.log2([cost.macs, cost.parameters**0.5, training.batch_size, *self.express(genome).steps()]),
            *(value for row in sizes for value in np.interp((0, 0.5, 1), places, row)),
            math.log2(math.prod(strides_of(levels[0]))),
            *(
                2 * sum(each.settings[name] == value for each in levels) / len(levels)
                for name, value in (("block", "residual"), ("skip", "join"), ("skip", "none"))
            ),
            *(3.0 * bool(genome.trunk), genome.trunk.frozen if genome.trunk else 0),
            *(1.5 * math.log2(training.learning_rate), 2 * math.log2(training.patch_side), 0.5 * training.average),
            *(4 * training.foreground, training.dice, 5 * training.zoom, 3 * training.brightness, 3 * training.erase),
            *(math.log1p(training.rotate) / 3, 0.5 * math.log2(0.25 + training.weight_decay)),
            *(0.7 * (training.anneal == each) for each in ("cosine", "late")),
        ]

    def express(self, genome: Genome) -> Graph:
        return self.problem.graph(genome)

    def describe(self, genome: Genome) -> str:
        return describe(genome)

    def changes(self, parent: Genome, child: Genome) -> tuple[str, ...]:
        return changes(parent, child)

    def can_go_on(self, trained: Genome, genome: Genome) -> bool:
        """Tell whether the two have the same layers. A wider level would mix up the channels that its skip joins."""
        return (trained.features, trained.trunk) == (genome.features, genome.trunk)

    def batch_size(self, genome: Genome) -> int:
        return genome.training.batch_size

    def reference(self, width: float = 1) -> Genome:
        return self._widened(self._planned(_USUAL_LEVELS, self._usual_training()), width)

    def designs(self, macs: float, epochs: float, timed: bool) -> Iterator[Genome]:
        """Yield a residual U-Net, a deeper plain one and a decoder on the backbone, at three costs.

        The last comes second for colour images of several classes, which are most often photographs.
        """
        for cost in (macs, macs / 2, 2 * macs):
            growth = max(0, int(math.log(cost / self.problem.cost(self.reference()).macs, _LARGE)))
            training = self._usual_training()
            batch = training.batch_size * 2 ** (growth * self.problem.space.is_default("batch_size"))
            rate = min(1, math.sqrt(STEPS_AT_USUAL_RATE * batch / (epochs * self.patches)))
            side = _CHOICES["patch_side"][min(1 + growth, len(_CHOICES["patch_side"]) - 1)]
            training = replace(training, batch_size=batch, learning_rate=rate, patch_side=side)
            residual, deeper = (self._planned(_USUAL_LEVELS + growth + more, training) for more in (0, 1))
            plain = replace(deeper, features=tuple(each.having(block="plain", skip="join") for each in deeper.features))
            if epochs * self.patches / batch >= _STEPS_TO_OVERFIT:
                residual = replace(residual, training=replace(training, erase=0.25, foreground=0.5, dice=4.0))
                plain = replace(plain, training=_distorted(training))
            others = [plain, *filter(None, [self._on_backbone(deeper)])]
            is_photograph = self.problem.image_shape[0] == 3 and self.problem.outputs > 2
            for design in (residual, *others[:: -1 if is_photograph else 1]):
                # Another design may keep within the user's limits.
                with suppress(MenndlError):
                    yield self._at_cost(design, cost)

    def shrunk_for(self, shortage: float) -> "SegmenterFamily":
        return self

    def with_larger_batches(self) -> "SegmenterFamily | None":
        batch = 2 * self._usual_training().batch_size
        allowed = self.problem.space.is_default("batch_size") and batch <= max(self.problem.space.batch_size)
        return replace(self, batch=batch) if allowed else None

    def limited_to(self, macs: float) -> "SegmenterFamily":
        return replace(self, problem=replace(self.problem, affordable_macs=macs))

    def with_memory_for(self, activations: float) -> "SegmenterFamily":
        return replace(self, problem=replace(self.problem, batch_activations=activations))

    def _usual_training(self) -> Training:
        space = self.problem.space
        batch = self.batch or _BATCHES[self.problem.dims] if space.is_default("batch_size") else space.batch_size[0]
        usual = Training("muon", 1.0, 1.0, batch, 0.0, 0.0, True, flip_vertical=True, quarter_turns=True)
        return replace(usual, brightness=0.15, foreground=0.33, dice=2.0)

    def _planned(self, count: int, training: Training) -> Genome:
        """Plan the levels as nnU-Net does: each halves the axes that are long enough, and not much coarser."""
        sides, spacing, levels = np.array(self.problem.image_shape[1:]), np.array(self.spacing), list[Gene]()
        for number, width in enumerate(_WIDTHS[:count]):
            may_halve = (sides >= _SHORTEST_HALVED) & (sides % 2 == 0)
            if not may_halve.any() and number >= _FEWEST_LEVELS:
                break
            strides = 1 + (may_halve & (spacing < 2 * spacing.min(initial=math.inf, where=may_halve)))
            sides, spacing = sides // strides, spacing * strides
            shape: dict[str, Any] = {
                "channels": width,
                "strides": as_setting(tuple(strides.tolist())),
                "encoder": 2,
                "decoder": 1,
            }
            levels.append(Gene(number, LEVEL, {**shape, "block": "residual", "skip": "add"}))
        return Genome(tuple(levels), MAP, (), training)

    def _on_backbone(self, genome: Genome) -> Genome | None:
        if not (backbone := self.backbone):
            return None
        cut = min(len(genome.features) - 1, STAGES)
        trunk = Trunk(backbone.source, backbone.architecture, self.problem.side(1), cut, 1, fixed_depthwise=True)
        return replace(genome, trunk=trunk)

    def _other_level(self, genome: Genome, rng: Random) -> Genome:
        level, name = rng.choice(genome.features), rng.choice(("channels", "strides", *list(_CHOICES)[:4]))
        if name == "strides":
            strides, axis = strides_of(level), rng.randrange(-1, self.problem.dims)
            value: Any = as_setting(
                tuple(3 - each if axis in (-1, place) else each for place, each in enumerate(strides))
            )
        else:
            value = self._neighbour(name, level.settings[name], rng)
        return genome.with_gene(level.having(**{name: value}))

    def _other_training(self, genome: Genome, rng: Random) -> Genome:
        name, own = rng.choice((*_EVOLVING, *list(_CHOICES)[4:])), genome.training
        return replace(genome, training=replace(own, **{name: self._neighbour(name, getattr(own, name), rng)}))

    def _other_depth(self, genome: Genome, rng: Random) -> Genome:
        levels, trunk = genome.features, genome.trunk
        if trunk and rng.random() < 0.5:
            return replace(genome, trunk=replace(trunk, frozen=rng.randrange(len(levels))))
        deeper = (*levels, replace(levels[-1], id=len(levels)))
        return replace(genome, features=levels[:-1] if levels[_FEWEST_LEVELS:] and rng.random() < 0.5 else deeper)

    def _neighbour(self, name: str, value: Any, rng: Random) -> Any:
        if name not in _CHOICES:
            return neighbour(name, value, self.problem.space, rng)
        choices = _CHOICES[name]
        reach = len(choices) if isinstance(value, str) else 1
        return rng.choice(
            [each for place, each in enumerate(choices) if 0 < abs(place - choices.index(value)) <= reach]
        )

    def _widened(self, genome: Genome, factor: float) -> Genome:
        space = self.problem.space
        levels = (
            each.having(channels=space.nearest("channels", factor * int(each.settings["channels"])))
            for each in genome.features
        )
        return self._tidied(replace(genome, features=tuple(levels)))

    def _at_cost(self, genome: Genome, macs: float) -> Genome:
        widths = (self._widened(genome, 2 ** (step / 4)) for step in range(-2 if genome.trunk else -8, 17))
        return self._repaired(min(widths, key=lambda each: abs(math.log(self.problem.cost(each).macs / macs))))

    def _tidied(self, genome: Genome) -> Genome:
        """Keep the strides to what the patch or the trunk allows, and the training to the space."""
        space, sides, levels = self.problem.space, np.array(self.problem.image_shape[1:]), list[Gene]()
        for number, level in enumerate(genome.features[: 1 + STAGES if genome.trunk else _MOST_LEVELS]):
            may_halve = (sides >= _SHORTEST_HALVED / 2) & (sides % 2 == 0)
            if genome.trunk and not may_halve.all():
                break
            strides = np.where(may_halve, 2 if genome.trunk else strides_of(level), 1)
            sides, settings = sides // strides, {"strides": as_setting(tuple(strides.tolist()))}
            levels.append(replace(level, id=number).having(**settings))
        cut = len(levels) - 1
        trunk = genome.trunk and replace(genome.trunk, cut=cut, frozen=min(genome.trunk.frozen, cut))
        allowed = {name: space.nearest(name, getattr(genome.training, name)) for name in (*_EVOLVING, *_AUGMENTATIONS)}
        allowed["optimiser"] = space.nearest("optimiser", genome.training.optimiser)
        allowed["quarter_turns"] &= len(set(self.problem.image_shape[-2:])) == len(set(self.spacing[-2:])) == 1
        return replace(genome, features=tuple(levels), trunk=trunk, training=replace(genome.training, **allowed))

    def _repaired(self, genome: Genome) -> Genome:
        """Narrow a genome to the limits on cost, and give it a batch that fits in memory."""
        problem, whole = self.problem, genome
        for step in range(25):
            genome = self._widened(whole, 2 ** (-step / 4))
            cost = problem.cost(genome)
            # Narrowing a decoder does not make its trunk any cheaper.
            if within_limits(cost, problem) and (genome.trunk or cost.macs <= problem.affordable_macs):
                break
        if not within_limits(cost, problem):
            raise MenndlError(
                f"The space holds no network within max_parameters and max_macs: narrowing ends at {cost.parameters:,} "
                f"parameters and {cost.macs:,} multiply-adds for one patch. Raise the limit, or allow fewer channels."
            )
        batch = min(genome.training.batch_size, max(2, int(problem.batch_activations / cost.activations)))
        return replace(genome, training=replace(genome.training, batch_size=batch))


def _distorted(training: Training) -> Training:
    return replace(training, rotate=max(training.rotate, 30), zoom=max(training.zoom, 0.2))


def can_encode(backbone: Backbone, patch_shape: Shape) -> bool:
    """Tell whether a backbone is convolutional, and patches are images that its first stages can halve."""
    is_roomy = len(patch_shape) == 3 and min(patch_shape[1:]) >= 32
    return is_roomy and not ARCHITECTURES[backbone.architecture].has_tokens
