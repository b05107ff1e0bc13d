"""A run's networks as a table."""

from collections.abc import Iterator, Sequence

import pandas as pd

from menndl.genome.expression import describe
from menndl.store.history import load_history
from menndl.store.run import Run

_COLUMNS = (
    "run id role generation parents fitness validation_accuracy parameters macs depth cumulative_steps "
    "stopped_early seconds host description has_weights file"
)


def networks_frame(runs: Sequence[Run]) -> pd.DataFrame:
    return pd.DataFrame([row for run in runs for row in _rows(run)], columns=_COLUMNS.split())


def _rows(run: Run) -> Iterator[tuple[object, ...]]:
    run.read_settings()
    history = load_history(run)
    for candidate, success in history.trained():
        trial = history.trials[candidate.id]
        yield (
            *(str(run.folder), candidate.id, candidate.role, candidate.generation, candidate.parents),
            *(success.fitness, success.validation_accuracy, success.cost.parameters, success.cost.macs),
            *(candidate.genome.depth, success.cumulative_steps, success.stopped_early, trial.seconds, trial.host),
            *(describe(candidate.genome), candidate.id not in history.weightless, str(run.network(candidate.id))),
        )
