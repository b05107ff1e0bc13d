"""Skill acquisition: base models, each of which may concentrate on what the earlier ones get wrong."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ensemble.supermodel.merging import EXACT, Tolerance
from ensemble.supermodel.paper.examples import LabelledImages, Train
from ensemble.supermodel.paper.grasp import Masks, apply_masks, connections, grasp_masks

_ERROR_WEIGHT = 4
_FEWEST_ERRORS = 8
_FEWEST_STEPS = 20
# Shares of a training at which skills that an earlier model has are reset. Any later, they could not be relearnt.
_RESETS = (0.25, 0.5)


@dataclass(frozen=True)
class Recipe:
    """How to train a further model. `subset` maps the earlier models' errors to the rows to train on."""

    continues: bool
    subset: Callable[[np.ndarray], np.ndarray] | None = None
    resets_known_skills: bool = False


RECIPES = {
    "errors": Recipe(False, np.flatnonzero, resets_known_skills=True),
    "continued": Recipe(True, np.flatnonzero),
    "reweighted": Recipe(True, lambda wrong: np.repeat(np.arange(len(wrong)), np.where(wrong, _ERROR_WEIGHT, 1))),
    "seeds": Recipe(False),
    "cyclic": Recipe(True),
}


@dataclass(frozen=True)
class MemberTrainer:
    """Train base models by a recipe, each for `epochs` passes over its images. `fresh` makes a new network."""

    fresh: Callable[[], nn.Module]
    examples: LabelledImages
    train: Train
    batch_size: int
    rng: np.random.Generator
    epochs: float
    sparsity: float = 0.0
    tolerance: Tolerance = EXACT

    def acquire(self, recipe: Recipe, count: int) -> Iterator[nn.Module]:
        """Train `count` models, or fewer if the recipe learns from errors and next to none are left."""
        models, masks, subset = list[nn.Module](), Masks(), self.examples
        wrong = np.ones(len(self.examples), dtype=bool)
        for _ in range(count):
            if models and recipe.subset:
                wrong &= self.examples.logits(models[-1]).argmax(1) != self.examples.targets
                if wrong.sum() < _FEWEST_ERRORS:
                    return
                subset = self.examples.only(recipe.subset(wrong))
            if continues := bool(models) and recipe.continues:
                model = copy.deepcopy(models[-1])
            else:
                model = self.fresh()
                masks = self._masks(model, subset)
            self._train(model, subset, masks, continues, models if recipe.resets_known_skills else ())
            models.append(model)
            yield model

    def prune(self, model: nn.Module) -> None:
        """Prune a trained model, and fine-tune it."""
        self._train(model, self.examples, self._masks(model, self.examples), True, ())

    def _masks(self, model: nn.Module, subset: LabelledImages) -> Masks:
        return grasp_masks(model, subset, self.sparsity, self.rng) if self.sparsity else {}

    def _train(
        self, model: nn.Module, subset: LabelledImages, masks: Masks, trained: bool, earlier: Sequence[nn.Module]
    ) -> None:
        # A subset with repeats gets no more steps than the whole.
        steps = max(_FEWEST_STEPS, math.ceil(self.epochs * min(len(subset), len(self.examples)) / self.batch_size))

        def after_step(done: int) -> None:
            if earlier and done in {round(share * steps) for share in _RESETS}:
                reset_known_skills(model, earlier, self.fresh(), self.tolerance)
            apply_masks(model, masks)

        apply_masks(model, masks)
        self.train(model, subset, steps, trained=trained, after_step=after_step)


@torch.no_grad()
def reset_known_skills(model: nn.Module, earlier: Sequence[nn.Module], fresh: nn.Module, tolerance: Tolerance) -> None:
    """Reinitialise the filters that an earlier model of the same design has in the same layer."""
    for name, weight in connections(model).items():
        known = torch.cat([each.get_parameter(name).flatten(1) for each in earlier])
        rows = [row for row, skill in enumerate(weight.flatten(1)) if tolerance.twin(skill, known) is not None]
        weight[rows] = fresh.get_parameter(name)[rows]
