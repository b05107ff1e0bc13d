"""The first population of the fast protocol."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from menndl.evolution.plan import Plan, usual_training
from menndl.genome.designs import DESIGNS, at_cost
from menndl.genome.genes import Genome
from menndl.genome.space import Problem

# Shifts slow a network's learning, and pay that back only in a long training. A shorter one needs steps instead.
_LONG_TRAINING_EPOCHS = 10
_SHIFT = 0.07
# Below this, a random network is too large a share of the budget to risk.
_NETWORKS_FOR_RANDOM_FOUNDERS = 12


def founders(plan: Plan, problem: Problem) -> Iterator[Genome | None]:
    """Designs at the planned cost, with and without shifts so that validation can choose. None is a random genome."""
    # Smaller images buy more steps only when the clock ends a training.
    usual = replace(
        usual_training(plan.images), resize=plan.seconds is not None and plan.epochs < _LONG_TRAINING_EPOCHS
    )
    shifts = cycle((_SHIFT, 0.0) if plan.epochs >= _LONG_TRAINING_EPOCHS else (0.0,))
    for scale in (1, 0.5, 2):
        for position, design in enumerate(DESIGNS, start=1):
            yield at_cost(design, scale * plan.macs, replace(usual, shift=next(shifts)), problem)
            if position % 3 == 0 and plan.networks >= _NETWORKS_FOR_RANDOM_FOUNDERS:
                yield None
        next(shifts)
