"""A child that keeps all that its parent has learned, for budgets too short to start again."""

from dataclasses import replace
from random import Random

from menndl.genome.genes import Genome
from menndl.genome.repair import repair, within_limits
from menndl.genome.space import Problem
from menndl.genome.variation import Child

_RATE_FACTOR = 0.5


def heir(parent: Genome, problem: Problem, rng: Random) -> Child:
    """One of the last two convolutions grows wider, where that is cheapest, and training goes on more gently."""
    training = replace(parent.training, learning_rate=_RATE_FACTOR * parent.training.learning_rate, resize=False)
    genome = replace(parent, training=training)
    gene = rng.choice([gene for gene in genome.features if gene.kind == "conv"][-2:])
    channels = int(gene.settings["channels"])
    wider = next((choice for choice in problem.space.channels if choice > channels), channels)
    widened = genome.with_gene(gene.having(channels=wider))
    # Under a residual link, another width would bring in an untrained projection.
    same_layers = len(problem.graph(widened).nodes) == len(problem.graph(genome).nodes)
    child = repair(widened if same_layers and within_limits(problem.cost(widened), problem) else genome, problem)
    return Child(child, {gene.id: gene.id for gene in child.genes})
