"""Answer the master's requests for work, keep count of what is running, and tell each arm of its results."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from menndl.evolution.arms import Arm, Moment, Shared, Work
from menndl.store.history import History
from menndl.store.trial import Candidate, Success, Trial


class Sharing(Protocol):
    """A way to share out a search among its arms: in rungs, or in turns."""

    def next(self, moment: Moment) -> Work | None:
        """Give a free worker something to do, or nothing for now."""

    def ended(self, network_id: str) -> None:
        """Note that a candidate has reported."""


class _Grant(NamedTuple):
    """Work in hand, and the time that should be `left` when it ends. It must end while `kept_back` seconds are left."""

    left: float = 0.0
    workers: int = 1
    kept_back: float = 0.0


class Scheduler:
    """Ask for work, and tell of its results. It has no clock of its own, and goes on from a run's history.

    Args:
        arms: Every kind of network that the search may train.
        sharing: Decides which arm gets each free worker, and for how long.
        shared: What the arms have in common.
        history: The run so far.
        most: The most networks to start, if there is such a budget.
        baseline: The simple model. It takes a moment, so it goes first and is not counted as a network.
        speeds: Each slot's speed over that of the usual worker.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        sharing: Sharing,
        shared: Shared,
        history: History,
        most: int | None,
        baseline: Candidate | None = None,
        speeds: Mapping[int, float] | None = None,
    ) -> None:
        self.most = most
        self._arms, self._sharing, self._shared = arms, sharing, shared
        self._baseline, self._speeds = baseline, speeds or {}
        self._unfinished = deque(history.unfinished("search", students=False))
        self._resumed = len(self._unfinished)
        self._candidates: dict[str, Candidate] = {}
        self._running: dict[str, _Grant] = {}
        self._started = 0
        self._workers_in_use = 0
        self._left_after_running = 0.0
        for candidate in history.candidates.values():
            if candidate.role == "search":
                self._born(candidate)
                if trial := history.trials.get(candidate.id):
                    self._started += 1
                    self._learn(trial, None)

    def ask(self, time_left: float | None, slot: int = 0, free: Callable[[], int] = lambda: 1) -> Candidate | None:
        """Propose a candidate, or None for now: a later `tell` may change that."""
        if baseline := self._baseline:
            self._baseline = None
            return baseline
        is_late = time_left is not None and time_left <= 0
        if self._started >= (self.most or math.inf) or (self._started and is_late):
            return None
        moment = Moment(None if time_left is None else max(time_left, 1e-3), self._capacity(time_left), slot, free)
        if self._unfinished:
            # It may lack only its last steps.
            return self._resume(self._unfinished.popleft(), moment)
        if not (work := self._sharing.next(moment)):
            return None
        self._born(work.candidate)
        return self._hand_out(work, moment, work.candidate.workers)

    def tell(self, trial: Trial, slot: int = 0) -> None:
        if (grant := self._running.pop(trial.id, None)) is None:
            return
        self._left_after_running -= grant.workers * grant.left
        self._workers_in_use -= grant.workers
        self._sharing.ended(trial.id)
        self._learn(trial, self._speeds.get(slot, 1.0))

    def workers_for(self, candidate: Candidate) -> int:
        return self._running.get(candidate.id, _Grant()).workers

    def kept_back_from(self, candidate: Candidate) -> float:
        return self._running.get(candidate.id, _Grant()).kept_back

    def _resume(self, candidate: Candidate, moment: Moment) -> Candidate:
        """Share this job's workers and time among the trainings that the last one left, however many it had."""
        seconds = 0.0 if candidate.genome.is_frozen else candidate.schedule.seconds or 0.0
        if not (candidate.schedule.planned_steps and moment.time_left):
            return self._hand_out(Work(candidate, seconds), moment, 1)
        workers = self._shared.plan.workers
        team = moment.team(max(1, min(workers // self._resumed, self._shared.largest_team)))
        turn = moment.time_left / (1 + len(self._unfinished) // workers)
        return self._hand_out(Work(candidate, team * min(seconds, turn), turn), moment, team)

    def _capacity(self, time_left: float | None) -> float:
        if time_left is None:
            return (self.most or math.inf) - self._started
        return max(1, self._shared.plan.workers - self._workers_in_use) * time_left + self._left_after_running

    def _hand_out(self, work: Work, moment: Moment, workers: int) -> Candidate:
        time_left = moment.time_left or 0.0
        left = max(0.0, time_left - work.worker_seconds / workers)
        self._running[work.candidate.id] = _Grant(left, workers, max(0.0, time_left - work.most_seconds))
        self._left_after_running += workers * left
        self._workers_in_use += workers
        self._started += 1
        return work.candidate

    def _born(self, candidate: Candidate) -> None:
        self._candidates[candidate.id] = candidate
        if arm := self._owner(candidate):
            arm.born(candidate)

    def _learn(self, trial: Trial, speed: float | None) -> None:
        candidate = self._candidates.pop(trial.id)
        if arm := self._owner(candidate):
            arm.learn(candidate, trial, speed)
        if not isinstance(trial.outcome, Success):
            self._started -= 1

    def _owner(self, candidate: Candidate) -> Arm | None:
        """Find a candidate's arm. One of an earlier job may have none in this job."""
        return next((arm for arm in self._arms if arm.owns(candidate.genome)), None)
