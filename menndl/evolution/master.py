"""The one master loop, whatever the workers are."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from menndl.errors import MenndlError
from menndl.evolution.failures import FailureStreak
from menndl.store.journal import HEARTBEAT_SECONDS, Dispatched, Event, Heartbeat, Reported
from menndl.tasks import Assignment, Probe, Reply, Workers
from menndl.trial import Candidate, Failure, Speed, Trial


class Scheduler(Protocol):
    def ask(self, time_left: float | None) -> Candidate | None:
        """None means nothing for now: a later `tell` may change that."""

    def tell(self, trial: Trial) -> None: ...


class Master:
    def __init__(
        self, run: Path, workers: Workers, record: Callable[[Event], None], clock: Callable[[], float] = time.time
    ) -> None:
        self._run, self._workers, self._record, self._clock = run, workers, record, clock

    def measure(self, probe: Probe) -> Speed:
        self._workers.send(0, probe)
        [(_, reply)] = self._receive()
        if isinstance(reply, Failure):
            raise MenndlError(f"A worker could not take a first training step: {reply.cause}.")
        assert isinstance(reply, Speed)
        return reply

    def work_through(self, scheduler: Scheduler, deadline: float | None = None) -> None:
        """Returns when every worker is idle and the scheduler has nothing for them."""
        idle = list(reversed(range(self._workers.slots)))
        streak = FailureStreak(self._workers.slots)
        while True:
            while idle and (candidate := scheduler.ask(time_left := self._time_left(deadline))):
                self._record(Dispatched(self._clock(), candidate))
                self._workers.send(idle.pop(), Assignment(self._run, candidate, time_left))
            if len(idle) == self._workers.slots:
                return
            for slot, trial in self._receive():
                assert isinstance(trial, Trial)
                self._record(Reported(self._clock(), trial))
                scheduler.tell(trial)
                streak.observe(trial)
                idle.append(slot)

    def _receive(self) -> list[tuple[int, Reply]]:
        while not (replies := self._workers.receive(HEARTBEAT_SECONDS)):
            self._record(Heartbeat(self._clock()))
        return replies

    def _time_left(self, deadline: float | None) -> float | None:
        return None if deadline is None else deadline - self._clock()
