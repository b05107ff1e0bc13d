"""Skill acquisition: base models, each of which may concentrate on what the earlier ones get wrong."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ensemble.supermodel.merging import EXACT, Tolerance
from ensemble.supermodel.paper.grasp import Masks, apply_masks, connections, grasp_masks
from ensemble.supermodel.training import Coach, Examples, predict

_ERROR_WEIGHT = 4
_FEWEST_ERRORS = 8
_FEWEST_STEPS = 20
# Shares of a training at which skills that an earlier model has are reset. Any later, they could not be relearnt.
_RESETS = (0.25, 0.5)


@dataclass(frozen=True)
class Recipe:
    """`lesson` takes which images every earlier model gets wrong, and gives the rows to train on, with repeats."""

    continues: bool
    lesson: Callable[[np.ndarray], np.ndarray] | None = None
    resets_known_skills: bool = False


RECIPES = {
    "errors": Recipe(False, np.flatnonzero, resets_known_skills=True),
    "continued": Recipe(True, np.flatnonzero),
    "reweighted": Recipe(True, lambda wrong: np.repeat(np.arange(len(wrong)), np.where(wrong, _ERROR_WEIGHT, 1))),
    "seeds": Recipe(False),
    "cyclic": Recipe(True),
}


@dataclass(frozen=True)
class School:
    """`fresh` gives a newly initialised network each time. Each model makes `epochs` passes over its lesson."""

    fresh: Callable[[], nn.Module]
    examples: Examples
    coach: Coach
    epochs: float
    sparsity: float = 0.0
    tolerance: Tolerance = EXACT

    def acquire(self, recipe: Recipe, count: int) -> Iterator[nn.Module]:
        """Ends sooner if the recipe learns from errors and next to none are left."""
        models, masks, lesson = list[nn.Module](), Masks(), self.examples
        wrong = np.ones(len(self.examples), dtype=bool)
        for _ in range(count):
            if models and recipe.lesson:
                wrong &= predict(models[-1], self.examples).argmax(1) != self.examples.truth
                if wrong.sum() < _FEWEST_ERRORS:
                    return
                lesson = self.examples.only(recipe.lesson(wrong))
            if continues := bool(models) and recipe.continues:
                model = copy.deepcopy(models[-1])
            else:
                model = self.fresh()
                masks = self._masks(model, lesson)
            self._teach(model, lesson, masks, continues, models if recipe.resets_known_skills else ())
            models.append(model)
            yield model

    def prune(self, model: nn.Module) -> None:
        """Prune a trained model, and fine-tune it."""
        self._teach(model, self.examples, self._masks(model, self.examples), True, ())

    def _masks(self, model: nn.Module, lesson: Examples) -> Masks:
        return grasp_masks(model, lesson, self.sparsity, self.coach.rng) if self.sparsity else {}

    def _teach(
        self, model: nn.Module, lesson: Examples, masks: Masks, trained: bool, earlier: Sequence[nn.Module]
    ) -> None:
        steps = max(_FEWEST_STEPS, math.ceil(self.epochs * len(np.unique(lesson.positions)) / self.coach.batch_size))

        def after_step(done: int) -> None:
            if earlier and done in {round(share * steps) for share in _RESETS}:
                reset_known_skills(model, earlier, self.fresh(), self.tolerance)
            apply_masks(model, masks)

        apply_masks(model, masks)
        self.coach.train(model, lesson, steps, trained=trained, after_step=after_step)


@torch.no_grad()
def reset_known_skills(model: nn.Module, earlier: Sequence[nn.Module], fresh: nn.Module, tolerance: Tolerance) -> None:
    """All the models have one design, and a filter is compared with those of the same layer."""
    for name, weight in connections(model).items():
        known = torch.cat([each.get_parameter(name).flatten(1) for each in earlier])
        rows = [row for row, skill in enumerate(weight.flatten(1)) if tolerance.twin(skill, known) is not None]
        weight[rows] = fresh.get_parameter(name)[rows]
