"""The trainer's hook that saves checkpoints, and pauses a training."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from menndl.store.checkpoint_file import Checkpoint
from menndl.training.team import TeamBrokenError
from menndl.training.trainer import DivergedError, Trainer

# This leaves a slow file system some seconds in which to write one, before a minute of work is at stake.
CHECKPOINT_SECONDS = 55.0
# A pause waits for scoring that takes no longer than this.
_SECONDS_TO_FINISH = 3.0


def require_finite(logits: np.ndarray, split: str = "validation") -> np.ndarray:
    if not np.isfinite(logits).all():
        raise DivergedError(f"its {split} logits are not finite")
    return logits


class PausedError(Exception):
    """Work was broken off for a pause, with all that it needs to go on already on disk."""


class Checkpointing:
    """Save a checkpoint every minute. When a pause is asked for, save one and stop the training."""

    def __init__(self, save: Callable[[Checkpoint], None]) -> None:
        self._save, self._saved_at, self.paused = save, time.monotonic(), False

    def __call__(self, trainer: Trainer) -> None:
        if trainer.is_over:
            return
        self.paused = trainer.is_asked_to_pause
        if trainer.team.is_leader and (self.paused or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS):
            self._save(trainer.checkpoint())
            self._saved_at = time.monotonic()
        if self.paused:
            trainer.stop()

    def save_finished(self, trainer: Trainer, to_come: float) -> bool:
        """Save a finished training, unless little would be lost in the seconds `to_come`. Tell whether it was saved."""
        at_stake = time.monotonic() - self._saved_at + to_come
        [worthwhile] = trainer.team.agree(to_come > _SECONDS_TO_FINISH or at_stake > CHECKPOINT_SECONDS / 2)
        if worthwhile and trainer.team.is_leader:
            self._save(trainer.checkpoint())
        return bool(worthwhile)

    @contextmanager
    def saving_if_the_team_breaks(self, trainer: Trainer) -> Iterator[None]:
        """Have the first two members save what has been learnt, since the leader may be the one that has gone."""
        steps_before = trainer.state.step
        try:
            yield
        except TeamBrokenError:
            # This passes the news on to the members that are still waiting.
            trainer.team.close()
            if trainer.team.rank < 2 and trainer.state.step > steps_before and not trainer.is_over:
                self._save(trainer.checkpoint())
            raise
