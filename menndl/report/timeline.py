"""When a search's networks finished and its workers were busy, on a clock that runs only while a job does."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from menndl.store.history import History
from menndl.store.journal import Began, Interrupted, Reported, read_journal
from menndl.store.run import Run

_UTILISATION_BINS = 100


@dataclass(frozen=True)
class Point:
    seconds: float
    fitness: float
    score: float
    macs: int
    is_member: bool


class Timeline:
    def __init__(self, run: Run, history: History) -> None:
        self._run, self._history, self._finished_at = run, history, dict[str, float]()
        # Rows of a start, an end, and a number of workers.
        self.busy: list[tuple[float, float, int]] = []
        self.available: list[tuple[float, float, int]] = []
        jobs, origin, end = iter(history.jobs), None, 0.0
        for event in read_journal(run.journal, skim=True):
            if isinstance(event, Began):
                job = next(jobs, None)
                origin = event.at - end if job and event.role == "search" else None
                if job and origin is not None:
                    self.available.append((end, end := end + job.seconds, job.began.slots))
                    self.busy += [(since - origin, end, workers) for since, workers in job.running()]
            elif isinstance(event, Reported | Interrupted) and origin is not None:
                self._finished_at[event.trial.id] = at = event.at - origin
                self.busy.append((at - event.trial.latest_seconds, at, event.trial.workers))

    def points(self, member_files: Container[str]) -> list[Point]:
        """Place each network in time. One that the journal missed stands at the end."""
        end = self.available[-1][1] if self.available else 0.0
        return [
            Point(
                self._finished_at.get(candidate.id, end),
                success.fitness,
                success.score,
                success.cost.macs,
                str(self._run.network(candidate.id)) in member_files,
            )
            for candidate, success in chain(self._history.trained("baseline"), self._history.trained("search"))
        ]


def utilisation_over_time(timelines: Sequence[Timeline]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the edges of equal periods, and the share of workers that were busy in each."""
    available = np.array([row for each in timelines for row in each.available]).reshape(-1, 3)
    if not len(available) or available[:, 1].max() <= 0:
        return None
    busy = np.array([row for each in timelines for row in each.busy]).reshape(-1, 3)
    edges = np.linspace(0, available[:, 1].max(), _UTILISATION_BINS + 1)

    def worker_seconds(rows: np.ndarray) -> np.ndarray:
        return np.diff([(rows[:, 2] * (np.clip(edge, rows[:, 0], rows[:, 1]) - rows[:, 0])).sum() for edge in edges])

    return edges, (worker_seconds(busy) / worker_seconds(available).clip(min=1e-9)).clip(0, 1)
