"""Count the time that a candidate has cost, across the jobs and workers that have resumed it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from menndl.store.checkpoint_file import Checkpoint, write_checkpoint
from menndl.store.trial import Candidate


@dataclass(frozen=True)
class Stopwatch:
    """The time since a team of this many `workers` `began`, after `earlier` seconds of workers in the checkpoints."""

    began: float
    workers: int = 1
    earlier: float = 0.0

    @property
    def earlier_seconds(self) -> float:
        """What the earlier work would have taken this team."""
        return self.earlier / self.workers

    def seconds(self) -> float:
        return self.earlier_seconds + time.time() - self.began

    def save(self, path: Path, candidate: Candidate, checkpoint: Checkpoint) -> None:
        """Write a checkpoint with the time so far."""
        state = replace(checkpoint.state, worker_seconds=self.workers * self.seconds())
        write_checkpoint(path, candidate, replace(checkpoint, state=state))
