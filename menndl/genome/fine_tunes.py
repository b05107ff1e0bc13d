"""The family of genomes that fine-tune a pretrained backbone: their sizes, their designs and their variation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import NamedTuple

from menndl.errors import MenndlError
from menndl.genome.architectures import STAGES
from menndl.genome.backbones import is_transformer, trunk_graph
from menndl.genome.changes import changes
from menndl.genome.designs import with_imaging_augmentation
from menndl.genome.expression import describe
from menndl.genome.family import Child
from menndl.genome.genes import Genome, Training, Trunk
from menndl.genome.repair import clamped_training
from menndl.genome.space import Problem, neighbour
from menndl.genome.transfer import is_within_limits, trunk_cost
from menndl.graph.graph import Graph

_LAYER_DECAYS = (1.0, 0.3, 0.1, 0.02)
_EVOLVING = (
    *("learning_rate", "learning_rate", "weight_decay", "label_smoothing", "average"),
    *("shift", "rotate", "rotate", "zoom", "brightness", "mix", "erase"),
)
# The batch doubles from the smallest, up to the largest, as long as a training keeps this many steps.
_SMALLEST_BATCH, _LARGEST_BATCH, _STEPS_KEPT = 16, 64, 500
# A training on fewer examples than this, in all, gains more from further steps than from tuning the second stage.
_EXAMPLES_TO_TUNE_EARLY_STAGES = 8000
# A number must be hit exactly, which a classifier that moves as fast as one for classes does not.
_OUTPUT_SCALE_OF_NUMBERS = 0.125
_LARGE_BACKBONE = 10_000_000
_SHIFT, _FEWEST_EPOCHS_WITH_SHIFTS = 0.07, 2
# Weights, gradients and the optimiser's state take as much memory as this many activations for each parameter.
_ACTIVATIONS_PER_PARAMETER = 4


class _Design(NamedTuple):
    """The stages that are kept, the degrees of rotation, and whether a transformer is used if one is affordable."""

    cut: int
    rotate: float = 0.0
    prefers_transformer: bool = False


_DESIGNS = {
    "3 stages": _Design(3),
    "4 stages": _Design(4, prefers_transformer=True),
    "rotated": _Design(3, rotate=180.0),
    "2 stages": _Design(2),
}


@dataclass(frozen=True)
class FineTuneFamily:
    """A `Breedable` family of fine-tunes.

    Attributes:
        problem: The data's shape and the space.
        sizes: Whole backbones at each input size that may be used, from the least to the most valuable.
        images: The size of the training split.
        first_designs: The names of the designs to try first.
        predicts_numbers: Whether the task is a regression.
    """

    problem: Problem
    sizes: tuple[Trunk, ...]
    images: int
    first_designs: tuple[str, ...] = ()
    predicts_numbers: bool = False

    @cached_property
    def smallest(self) -> Genome | None:
        """The first design at its least size, unless none is within the user's limits and a worker's memory."""
        return next(self.designs(0, 1, timed=False), None)

    def designs(self, macs: float, epochs: float, timed: bool) -> Iterator[Genome]:
        """Yield each design on the most valuable backbone and size that costs at most `macs`, or else the least."""
        first, *others = dict.fromkeys((*self.first_designs, *_DESIGNS))
        # The table has no whole backbones to place that design by, and on photographs it is the best.
        for number, name in enumerate(dict.fromkeys((first, "4 stages", *others))):
            design = _DESIGNS[name]
            options = [self._designed(design, whole, epochs, number) for whole in self._sizes_for(design, macs)]
            if genome := self._most_valuable(options, macs):
                yield genome

    def sample(self, rng: Random) -> Genome:
        return self.mutate(next(self.designs(self.problem.affordable_macs, 4, timed=False)), 6, rng).genome

    def mutate(self, genome: Genome, mutations: int, rng: Random) -> Child:
        for _ in range(mutations):
            genome = rng.choice((self._other_size, self._other_stages, *[self._other_training] * 3))(genome, rng)
        genome = self._tidied(genome)
        if not self._is_allowed(genome) or self.macs(genome) > self.problem.affordable_macs:
            raise MenndlError("This fine-tune is too costly.")
        return Child(genome, {})

    def cross(self, first: Genome, second: Genome, rng: Random) -> Child:
        """Take the first's backbone, and each setting of the training that evolves from either."""
        settings = {name: getattr(rng.choice((first, second)).training, name) for name in _EVOLVING}
        return Child(replace(first, training=replace(first.training, **settings)), {})

    def scale(self, genome: Genome, macs: float, regularise: bool) -> Genome:
        """Move a genome to the most valuable backbone and size of its own kind that costs at most `macs`."""
        own = _trunk_of(genome)
        alike = (whole for whole in self.sizes if is_transformer(whole) == is_transformer(own))
        return self._most_valuable([self._tidied(_on(genome, whole)) for whole in alike], macs) or genome

    def features(self, genome: Genome) -> list[float]:
        trunk, training = _trunk_of(genome), genome.training
        return [
            *(math.log2(self.macs(genome)), 2 * math.log2(trunk.side), 3.0 * is_transformer(trunk)),
            *(trunk.cut, 0.7 * trunk.frozen, 0.5 * trunk.grid, 0.3 * math.log2(training.layer_decay)),
            *(1.5 * math.log2(training.learning_rate), 0.5 * math.log2(0.25 + training.weight_decay)),
            *(8 * training.label_smoothing, 12 * training.shift, math.log1p(training.rotate) / 3, 5 * training.zoom),
            *(3 * training.brightness, 2 * training.mix, 3 * training.erase, 0.5 * training.average),
        ]

    def express(self, genome: Genome) -> Graph:
        return self.problem.graph(genome)

    def describe(self, genome: Genome) -> str:
        return describe(genome)

    def changes(self, parent: Genome, child: Genome) -> tuple[str, ...]:
        return changes(parent, child)

    def can_go_on(self, trained: Genome, genome: Genome) -> bool:
        """Tell whether the two differ in nothing that their weights depend on. The input size is no such thing."""
        before, after = _trunk_of(trained), _trunk_of(genome)
        widths = {trunk_graph(each, self.problem.image_shape).footprints()["readout"].shape for each in (before, after)}
        return (
            (before.source, before.cut) == (after.source, after.cut)
            and after.frozen <= before.frozen
            and len(widths) == 1
        )

    def batch_size(self, genome: Genome) -> int:
        return genome.training.batch_size

    def limited_to(self, macs: float) -> "FineTuneFamily":
        return replace(self, problem=replace(self.problem, affordable_macs=macs))

    def macs(self, genome: Genome) -> int:
        return trunk_cost(_trunk_of(genome), self.problem.image_shape).macs

    def _is_allowed(self, genome: Genome) -> bool:
        cost = trunk_cost(_trunk_of(genome), self.problem.image_shape)
        held = genome.training.batch_size * cost.activations + _ACTIVATIONS_PER_PARAMETER * cost.parameters
        return held <= self.problem.batch_activations and is_within_limits(genome, self.problem)

    def _most_valuable(self, options: list[Genome], macs: float) -> Genome | None:
        allowed = list(filter(self._is_allowed, options))
        affordable = [each for each in allowed if self.macs(each) <= macs]
        return affordable[-1] if affordable else next(iter(allowed), None)

    def _sizes_for(self, design: _Design, macs: float) -> list[Trunk]:
        transformers = [each for each in self.sizes if is_transformer(each)]
        others = [each for each in self.sizes if not is_transformer(each)]
        is_affordable = any(trunk_cost(each, self.problem.image_shape).macs <= macs for each in transformers)
        return transformers if not others or (design.prefers_transformer and is_affordable) else others

    def _designed(self, design: _Design, whole: Trunk, epochs: float, number: int) -> Genome:
        seen, batch = epochs * self.images, _SMALLEST_BATCH
        while batch < _LARGEST_BATCH and seen >= 2 * batch * _STEPS_KEPT:
            batch *= 2
        shift = _SHIFT if epochs >= _FEWEST_EPOCHS_WITH_SHIFTS else 0.0
        training = Training("fine-tune", self._rate(whole), 1.0, batch, label_smoothing=0.1, shift=shift, flip=True)
        training = with_imaging_augmentation(training, self.images, epochs, number)
        training = replace(training, rotate=max(training.rotate, design.rotate))
        is_brief = seen < _EXAMPLES_TO_TUNE_EARLY_STAGES and not self.predicts_numbers
        cut, frozen = design.cut, 2 if is_brief else 1
        if is_transformer(whole):
            # A transformer loses what it has learnt at a convolutional network's rates.
            cut, frozen = STAGES, 1 + number % 2
            training = replace(training, learning_rate=0.25, layer_decay=0.1)
        trunk = replace(whole, cut=cut, frozen=min(frozen, cut - 1), grid=1 if cut == STAGES else 3)
        trunk = replace(trunk, output_scale=_OUTPUT_SCALE_OF_NUMBERS if self.predicts_numbers else 1.0)
        return self._tidied(Genome((), "mean", (), training, trunk=trunk))

    def _rate(self, whole: Trunk) -> float:
        """Give the factor on the usual learning rate. Numbers need more change, and large backbones bear less."""
        is_large = trunk_cost(whole, self.problem.image_shape).parameters > _LARGE_BACKBONE
        return (0.7 if is_large else 1.4) * (2 if self.predicts_numbers else 1)

    def _other_size(self, genome: Genome, rng: Random) -> Genome:
        own = _trunk_of(genome)
        alike = [each for each in self.sizes if is_transformer(each) == is_transformer(own)]
        others = [each for each in alike if (each.source, each.side) != (own.source, own.side)]
        nearest = sorted(others, key=lambda each: abs(math.log(self.macs(_on(genome, each)) / self.macs(genome))))
        return _on(genome, rng.choice(nearest[:3])) if nearest else genome

    def _other_stages(self, genome: Genome, rng: Random) -> Genome:
        trunk, setting = _trunk_of(genome), rng.choice(("cut", "frozen", "grid", "layer_decay"))
        if setting == "layer_decay":
            return replace(genome, training=replace(genome.training, layer_decay=rng.choice(_LAYER_DECAYS)))
        cut = rng.randint(2, STAGES) if setting == "cut" else trunk.cut
        frozen = rng.randrange(cut) if setting == "frozen" else min(trunk.frozen, cut - 1)
        grid = 4 - trunk.grid if setting == "grid" else trunk.grid
        return replace(genome, trunk=replace(trunk, cut=cut, frozen=frozen, grid=grid))

    def _other_training(self, genome: Genome, rng: Random) -> Genome:
        name = rng.choice(_EVOLVING)
        value = neighbour(name, getattr(genome.training, name), self.problem.space, rng)
        return replace(genome, training=replace(genome.training, **{name: value}))

    def _tidied(self, genome: Genome) -> Genome:
        """Keep the training to the space and to what the input allows, and fix any depthwise filters."""
        problem, own, trunk = self.problem, genome.training, _trunk_of(genome)
        training = replace(clamped_training(own, problem.space), optimiser="fine-tune", resize=False)
        if problem.space.is_default("batch_size"):
            training = replace(training, batch_size=own.batch_size)
        if problem.dims == 1:
            training = replace(training, flip=False, flip_vertical=False, rotate=0.0, zoom=0.0)
        if problem.dims == 1 or problem.image_shape[1] != problem.image_shape[2]:
            training = replace(training, quarter_turns=False)
        has_depthwise = not trunk.architecture.startswith(("resnet", "dinov2"))
        return replace(genome, training=training, trunk=replace(trunk, fixed_depthwise=has_depthwise))


def _trunk_of(genome: Genome) -> Trunk:
    assert genome.trunk
    return genome.trunk


def _on(genome: Genome, whole: Trunk) -> Genome:
    """Give the same fine-tune of another backbone, or at another input size."""
    trunk = replace(_trunk_of(genome), source=whole.source, architecture=whole.architecture, side=whole.side)
    return replace(genome, trunk=trunk)
