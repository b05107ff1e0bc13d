"""Populations of images with masks whose true mean scores are known, for the coverage of the intervals."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from populations import GROUP_SIZE, POPULATION, covers
from scipy.special import expit, logit

from menndl.evaluation.overlap import MaskTesting
from menndl.task.segmentation import Segmentation

DIAGONAL = 100.0


@dataclass(frozen=True)
class MaskPopulation:
    """Each class is in its `shares` of the images, with a usual `dice` that varies by `spread` on the logit scale.

    The model `misses` a class wholly in some images, and draws `specks` of it in some that lack it. The images of a
    group share their classes, their misses and half of their noise, and an image's classes share half of theirs.
    With `rare_units`, exactly that many units of a sample have the last class.
    """

    shares: tuple[float, ...] = (1.0,)
    dice: tuple[float, ...] = (0.85,)
    spread: float = 0.6
    misses: float = 0.0
    specks: float = 0.0
    grouped: bool = False
    rare_units: int = 0

    def tested(self, count, rng, models=1):
        """Draw a sample in which some image has a class, with the masks of equally good models."""
        size, classes = GROUP_SIZE if self.grouped else 1, len(self.shares)
        units, present = count // size, np.zeros(1, bool)
        while not present.any():
            present = (rng.random((units, classes)) < self.shares).repeat(size, axis=0)
        if self.rare_units and count < POPULATION:
            present[:, -1] = np.arange(count) < self.rare_units * size

        def noise(*first):
            parts = rng.normal(size=(*first, count, classes)), rng.normal(size=(*first, count, 1))
            of_groups = rng.normal(size=(*first, units, classes)), rng.normal(size=(*first, units, 1))
            return (sum(parts) + sum(of_groups).repeat(size, axis=-2)) / 2

        dice = expit(logit(self.dice) + self.spread * (noise() + noise(models)) / np.sqrt(2))
        found = present & (rng.random((models, units, classes)) >= self.misses).repeat(size, axis=1)
        drawn = found | (~present & (rng.random(found.shape) < self.specks))
        overlaps = np.stack(np.broadcast_arrays(dice * found, present, drawn), axis=-1)
        distances = np.where(found, 10 * (1 - dice), np.where(present | drawn, DIAGONAL, np.nan))
        task = Segmentation(tuple(range(classes)), has_background=False)
        groups, unseen = np.arange(units).repeat(size) if self.grouped else None, np.zeros(count, bool)
        return MaskTesting(task, overlaps, distances, groups, lambda row: None, "", [], unseen, diagonal=DIAGONAL)

    @cache  # noqa: B019
    def truth(self):
        everyone = self.tested(POPULATION, np.random.default_rng(1)).by_image()
        return {name: np.nanmean(values, axis=0).mean() for name, values in everyone.items()}


def mask_trial(population, count, rng):
    """Say whether each interval of a sample holds the truth, and whether two equal models are called different."""
    found = population.tested(count, rng, models=2)._evaluation()
    inside = {name: covers(each, population.truth()[name]) for name, each in found.metrics.items()}
    return inside, {name: not covers(each, 0) for name, each in found.difference.items()}
