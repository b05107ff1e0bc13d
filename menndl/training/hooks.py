"""The trainer's hooks for a search: checkpoints, early stopping, and the checks that flips and turns keep labels."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from menndl.store.checkpoint_file import Checkpoint
from menndl.store.trial import Rung
from menndl.task import Task
from menndl.task.classification import Metric
from menndl.training.augmentation import SYMMETRIES, mirrored
from menndl.training.examples import Examples
from menndl.training.trainer import DivergedError, Hook, Trainer

# This leaves a slow file system some seconds in which to write one, before a minute of work is at stake.
CHECKPOINT_SECONDS = 55.0
_RUNG_IMAGES, _FLIP_CHECK_IMAGES = 1000, 1500
_LATEST_FLIP_CHECK = 0.7
_SIGNIFICANT_DEVIATIONS = 3
_KEPT_INFORMATION = 0.85


def require_finite(logits: np.ndarray, split: str = "validation") -> np.ndarray:
    if not np.isfinite(logits).all():
        raise DivergedError(f"its {split} logits are not finite")
    return logits


class Checkpointing:
    """Save a checkpoint every minute. When a pause is asked for, save one and stop the training."""

    def __init__(self, save: Callable[[Checkpoint], None], pausing: Callable[[], bool] = lambda: False) -> None:
        self._save, self._pausing, self._saved_at = save, pausing, time.monotonic()
        self.paused = False

    def __call__(self, trainer: Trainer) -> None:
        if trainer.is_over:
            return
        self.paused = self._pausing()
        if self.paused or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._save(trainer.checkpoint())
            self._saved_at = time.monotonic()
        if self.paused:
            trainer.stop()

    def save_finished(self, trainer: Trainer, to_come: float) -> bool:
        """Save a finished training, unless little would be lost in the seconds `to_come`. Tell whether it was saved."""
        if worthwhile := time.monotonic() - self._saved_at + to_come > CHECKPOINT_SECONDS / 2:
            self._save(trainer.checkpoint())
        return worthwhile


def stop_at_rungs(rungs: Sequence[Rung], validation: Examples, fitness: Metric) -> Hook:
    """Make a hook that scores the network at each rung, and stops it if the score is below the rung's threshold."""
    sample = validation.evenly_spaced(_RUNG_IMAGES)

    def after_step(trainer: Trainer) -> None:
        scores = trainer.state.rung_scores
        if len(scores) < len(rungs) and (rung := rungs[len(scores)]).progress <= trainer.state.progress < 1:
            logits = require_finite(sample.logits(trainer.network, trainer.at_present_size))
            scores.append(fitness(logits, sample.targets))
            if rung.bar is not None and scores[-1] < rung.bar:
                trainer.stop()

    return after_step


def decide_on_flips(task: Task, validation: Examples) -> Hook:
    """Make a hook that turns flips on if a network that has seen none does as well on mirrored images, or else off."""
    sample = validation.evenly_spaced(_FLIP_CHECK_IMAGES)

    def after_epoch(trainer: Trainer) -> None:
        if trainer.state.flip is not None or trainer.state.progress >= _LATEST_FLIP_CHECK:
            return
        right = task.decide(sample.logits(trainer.network)) == sample.targets
        by_guessing = np.bincount(task.strata(sample.targets)).max()
        # A network that is no better than guessing cannot tell yet.
        if right.sum() >= by_guessing + _SIGNIFICANT_DEVIATIONS * math.sqrt(len(sample)) / 2:
            right_mirrored = task.decide(sample.logits(trainer.network, mirrored)) == sample.targets
            lost, gained = (right & ~right_mirrored).sum(), (right_mirrored & ~right).sum()
            trainer.state.flip = bool(lost - gained <= _SIGNIFICANT_DEVIATIONS * math.sqrt(lost + gained))

    return after_epoch


def decide_on_symmetries(task: Task, validation: Examples, with_flip: bool) -> Hook:
    """Make a hook that turns a symmetry on if a network that has not seen it keeps most of its skill under it.

    Skill is the log loss saved over guessing, which says more on a few dozen images than accuracy does.
    `with_flip` decides on the horizontal flip in the same way.
    """
    sample = validation.evenly_spaced(_FLIP_CHECK_IMAGES)
    by_guessing = -np.log(np.bincount(sample.targets)[sample.targets] / len(sample))

    def after_epoch(trainer: Trainer) -> None:
        state = trainer.state
        undecided, flip = [name for name, used in state.symmetries.items() if used is None], state.flip is None
        if not (undecided or (flip and with_flip)) or state.progress >= _LATEST_FLIP_CHECK:
            return
        plain = task.link(require_finite(sample.logits(trainer.network, trainer.at_present_size)))
        temperature = task.fit_temperature(plain, sample.targets)
        saved = by_guessing - task.losses(task.calibrate(plain, temperature), sample.targets)

        def keeps_skill(change: Callable[[Tensor], Tensor]) -> bool:
            logits = sample.logits(trainer.network, lambda images: change(trainer.at_present_size(images)))
            still = by_guessing - task.losses(task.calibrate(task.link(logits), temperature), sample.targets)
            return bool(still.mean() >= _KEPT_INFORMATION * saved.mean())

        if saved.mean() > _SIGNIFICANT_DEVIATIONS * saved.std() / math.sqrt(len(sample)):
            state.symmetries |= {name: keeps_skill(SYMMETRIES[name]) for name in undecided}
            state.flip = keeps_skill(mirrored) if flip and with_flip else state.flip

    return after_epoch
