"""The trainer's hooks for a search: checkpoints and early stopping."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from menndl.store.checkpoint_file import Checkpoint
from menndl.store.trial import Rung
from menndl.task.scoring import Metric
from menndl.training.examples import Examples
from menndl.training.trainer import DivergedError, Hook, Trainer

# This leaves a slow file system some seconds in which to write one, before a minute of work is at stake.
CHECKPOINT_SECONDS = 55.0
# A pause waits for scoring that takes no longer than this.
_SECONDS_TO_FINISH = 3.0
_RUNG_IMAGES = 1000


def require_finite(logits: np.ndarray, split: str = "validation") -> np.ndarray:
    if not np.isfinite(logits).all():
        raise DivergedError(f"its {split} logits are not finite")
    return logits


class PausedError(Exception):
    """Work was broken off for a pause, with all that it needs to go on already on disk."""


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
        at_stake = time.monotonic() - self._saved_at + to_come
        if worthwhile := to_come > _SECONDS_TO_FINISH or at_stake > CHECKPOINT_SECONDS / 2:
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
