"""The family of convolutional networks that are lists of layers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random

from menndl.genome.changes import changes
from menndl.genome.designs import (
    DESIGNS,
    at_cost,
    at_width,
    designs_for,
    reference_width,
    training_for,
    usual_training,
    with_imaging_augmentation,
)
from menndl.genome.expression import describe
from menndl.genome.family import Child
from menndl.genome.features import features_of
from menndl.genome.genes import STAGE, Gene, Genome
from menndl.genome.repair import fit_depth, repair
from menndl.genome.scaling import regularised, scaled
from menndl.genome.space import Problem
from menndl.genome.variation import crossover, mutations_in, random_genome
from menndl.graph.graph import Graph

# One founder in five goes without shifts, so that validation can reject them.
_MAY_SHIFT = (True, True, True, True, False)
# Above this multiple of the reference network's cost, a design grows deeper as well as wider.
_WIDEST_DESIGN = 4
# Smaller images save little more time, since the designs then halve them less.
_USEFUL_SIDES = {1: 56, 2: 56, 3: 28}
# An epoch leaves out the images that fill no whole batch.
_FEWEST_BATCHES = 10


@dataclass(frozen=True)
class CnnFamily:
    """A `GenomeFamily`. `images` is the size of the training split, and `batch` a batch size for the designs.

    `first_designs` names those that are tried first.
    """

    problem: Problem
    images: int
    batch: int | None = None
    first_designs: tuple[str, ...] = ()

    @property
    def reference_shrink(self) -> int:
        return self.problem.shrink

    def sample(self, rng: Random) -> Genome:
        return random_genome(self.problem, rng)

    def mutate(self, genome: Genome, mutations: int, rng: Random) -> Child:
        space, inherited = self.problem.space, _layers(genome)
        weights = mutations_in(space)
        for mutation in rng.choices(list(weights), list(weights.values()), k=mutations):
            genome = mutation(genome, space, rng)
            # A later gene may reuse the id of one that has gone.
            inherited &= _layers(genome)
            # The next mutation needs a convolution. The rest of the repair is costly, and can wait.
            genome = fit_depth(genome, space)
            inherited &= _layers(genome)
        return _child(repair(genome, self.problem), inherited)

    def cross(self, first: Genome, second: Genome, rng: Random) -> Child:
        return _child(fit_depth(crossover(first, second, rng), self.problem.space), _layers(first))

    def scale(self, genome: Genome, macs: float, regularise: bool) -> Genome:
        genome = scaled(genome, macs, self.problem)
        return regularised(genome, self.problem) if regularise else genome

    def features(self, genome: Genome) -> list[float]:
        return features_of(genome, self.express(genome))

    def express(self, genome: Genome) -> Graph:
        return self.problem.graph(genome)

    def describe(self, genome: Genome) -> str:
        return describe(genome)

    def changes(self, parent: Genome, child: Genome) -> tuple[str, ...]:
        return changes(parent, child)

    def can_go_on(self, trained: Genome, genome: Genome) -> bool:
        """Tell whether a genome has the trained one's layers, in the same order, none of them narrower."""
        kept = [gene for gene in genome.genes if (gene.id, gene.kind) in _layers(trained)]
        if [(gene.id, gene.kind) for gene in kept] != [(gene.id, gene.kind) for gene in trained.genes]:
            return False
        return genome.shrink == trained.shrink and all(map(_is_as_large, kept, trained.genes))

    def batch_size(self, genome: Genome) -> int:
        return genome.training.batch_size

    def reference(self, width: float = 1) -> Genome:
        channels = round(width * reference_width(self.problem))
        return at_width(DESIGNS[0], channels, usual_training(self.images, self.batch), self.problem)

    def designs(self, macs: float, epochs: float, timed: bool) -> Iterator[Genome]:
        """Yield each design at three costs. Its recipe suits the length of the training."""
        augmented = max(self.problem.space.shift) > 0
        plain = cycle(training_for(self.images, epochs, timed, augmented, shifts, self.batch) for shifts in _MAY_SHIFT)
        recipes = (with_imaging_augmentation(each, self.images, epochs, number) for number, each in enumerate(plain))
        widest = (
            _WIDEST_DESIGN * self.problem.cost(self.reference()).macs if self.problem.space.allows(STAGE) else math.inf
        )
        for cost in (macs, macs / 2, 2 * macs):
            for design in designs_for(self.problem, self.first_designs):
                if design.block is None or self.problem.space.allows(STAGE):
                    genome = at_cost(design, min(cost, widest), next(recipes), self.problem)
                    yield scaled(genome, cost, self.problem) if cost > widest else genome

    def shrunk_for(self, shortage: float) -> "CnnFamily":
        problem = self.problem
        large_enough = [each for each in problem.shrinks() if problem.side(each) >= _USEFUL_SIDES[problem.dims]]
        useful = [each for each in large_enough if each**problem.dims <= 2 * shortage]
        return replace(self, problem=replace(problem, shrink=max(useful, default=problem.shrink)))

    def with_larger_batches(self) -> "CnnFamily | None":
        present = self.batch_size(self.reference())
        larger = [each for each in self.problem.space.batch_size if present < each <= self.images // _FEWEST_BATCHES]
        return replace(self, batch=min(larger)) if larger else None

    def limited_to(self, macs: float) -> "CnnFamily":
        return replace(self, problem=replace(self.problem, affordable_macs=macs))

    def with_memory_for(self, activations: float) -> "CnnFamily":
        return replace(self, problem=replace(self.problem, batch_activations=activations))


def _is_as_large(gene: Gene, other: Gene) -> bool:
    return all(
        int(gene.settings[name]) >= int(value) if name in ("channels", "blocks") else gene.settings.get(name) == value
        for name, value in other.settings.items()
    )


def _layers(genome: Genome) -> set[tuple[int, str]]:
    return {(gene.id, gene.kind) for gene in genome.genes}


def _child(genome: Genome, inherited: set[tuple[int, str]]) -> Child:
    return Child(genome, {gene.id: gene.id for gene in genome.genes if (gene.id, gene.kind) in inherited})
