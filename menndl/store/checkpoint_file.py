"""A training in progress: enough to go on from the same step with the same random numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from menndl.errors import DamagedFileError, warn
from menndl.store.files import Arrays, from_json, read_arrays, reading_hdf5, to_json, write_arrays, writing_hdf5
from menndl.store.trial import Candidate


@dataclass(frozen=True)
class PartEpoch:
    """The steps taken in an epoch so far, the sum of their losses, and the state of the epoch's generator."""

    steps: int
    loss: float
    generator: dict[str, Any]


@dataclass
class TrainingState:
    """How far a training is. `progress` is a share of its schedule; `flip` and `symmetries` are None until decided.

    In a checkpoint, `worker_seconds` are all that its candidate has cost so far, in this job and in earlier ones.
    """

    step: int
    progress: float
    flip: bool | None
    learning_curve: list[tuple[int, float]]
    part_epoch: PartEpoch | None = None
    symmetries: dict[str, bool | None] = field(default_factory=dict)
    worker_seconds: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    state: TrainingState
    weights: Arrays
    optimiser: Arrays
    random: Arrays
    average: Arrays = field(default_factory=dict)
    focus: Arrays = field(default_factory=dict)


_GROUPS = ("weights", "optimiser", "random", "average", "focus")


def write_checkpoint(path: Path, candidate: Candidate, checkpoint: Checkpoint) -> None:
    with writing_hdf5(path) as file:
        file.attrs.update(candidate=to_json(candidate), position=to_json(checkpoint.state))
        for group in _GROUPS:
            write_arrays(file, group, getattr(checkpoint, group))


def checkpointed_seconds(paths: Sequence[Path], candidate: Candidate) -> float:
    """Read the workers' seconds that a candidate had cost when the last of its checkpoints was written."""
    seconds = 0.0
    for path in filter(Path.exists, paths):
        # Damage is reported when the checkpoint is restored.
        with suppress(DamagedFileError), reading_hdf5(path, "checkpoint") as file:
            if from_json(Candidate, file.attrs["candidate"]).genome == candidate.genome:
                seconds = max(seconds, from_json(TrainingState, file.attrs["position"]).worker_seconds)
    return seconds


def read_checkpoint(path: Path, candidate: Candidate) -> Checkpoint | None:
    """Read a checkpoint, if this very candidate left one."""
    if not path.exists():
        return None
    try:
        with reading_hdf5(path, "checkpoint") as file:
            if from_json(Candidate, file.attrs["candidate"]) != candidate:
                return None
            state = from_json(TrainingState, file.attrs["position"])
            return Checkpoint(state, *(read_arrays(file[group]) for group in _GROUPS if group in file))
    except DamagedFileError as error:
        warn(f"{error} Its training starts again.")
        return None
