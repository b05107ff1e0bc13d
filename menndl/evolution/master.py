"""The master's loop: hand out candidates, record results, and retire workers that keep failing."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, overload

from menndl.errors import MenndlError
from menndl.evolution.faults import FailureWatch, Retries
from menndl.evolution.workers import Assignment, BackboneProbe, Paused, Probe, Reply, Workers
from menndl.store.journal import (
    HEARTBEAT_SECONDS,
    Dispatched,
    Event,
    Heartbeat,
    Interrupted,
    Reported,
    Retired,
    SlotsChanged,
)
from menndl.store.run import Run
from menndl.store.trial import BackboneScores, Candidate, Failure, Speed, Trial

# How soon a signal is noticed. Open MPI kills a quarter of a second after SIGTERM.
_POLL_SECONDS = 0.05
SECONDS_TO_CHECKPOINT = 60
_MOST_PROBES = 3


class CandidateSource(Protocol):
    def ask(self, time_left: float | None, slot: int) -> Candidate | None:
        """Propose a candidate, or None for now: a later `tell` may change that."""

    def tell(self, trial: Trial, slot: int) -> None: ...


class Master:
    def __init__(
        self, run: Path, workers: Workers, record: Callable[[Event], None], clock: Callable[[], float] = time.time
    ) -> None:
        self._run, self._workers, self._record, self._clock = run, workers, record, clock
        self._last_heartbeat, self.slots = clock(), workers.slots
        self._retries = Retries(Run(run))

    @property
    def most_trainers(self) -> int:
        return self._workers.most_trainers

    def use_trainers(self, count: int) -> None:
        """Give every device this many trainers."""
        self.slots = count * self._workers.slots
        self._workers.release(self.slots)
        self._record(SlotsChanged(self._clock(), self.slots))

    def measure(self, probe: Probe) -> Speed:
        if isinstance(reply := self.ask_one(probe), Failure):
            raise MenndlError(f"A worker could not take a first training step: {reply.cause}. Try `menndl doctor`.")
        return reply

    @overload
    def ask_one(self, probe: Probe) -> Speed | Failure: ...
    @overload
    def ask_one(self, probe: BackboneProbe) -> BackboneScores | Failure: ...
    def ask_one(self, probe: Probe | BackboneProbe) -> Reply:
        """Have a worker measure something. The slots tried lie far apart, so that one bad node does not end the job."""
        slots = self._workers.slots
        for attempt in range(_MOST_PROBES):
            [reply] = self._ask([attempt * slots // _MOST_PROBES], probe)
            if isinstance(reply, Speed | BackboneScores):
                break
        return reply

    def ask_together(self, probe: Probe, trainers: int) -> list[Reply]:
        """Have this many trainers on the first device measure something at the same time."""
        return self._ask([each * self._workers.slots for each in range(trainers)], probe)

    def _ask(self, slots: list[int], probe: Probe | BackboneProbe) -> list[Reply]:
        for slot in slots:
            self._workers.send(slot, probe)
        replies: list[Reply] = []
        while len(replies := replies + [reply for _, reply in self._receive()]) < len(slots):
            self._workers.stop.raise_if_asked()
        return replies

    def run(self, source: CandidateSource, deadline: float | None = None) -> None:
        """Hand out candidates until every worker is idle and the source has nothing for them."""
        stop, watch = self._workers.stop, FailureWatch(self.slots)
        idle, busy = deque(reversed(range(self.slots))), dict[int, Candidate]()
        paused: list[Paused] = []
        while not (stop.cause or paused):
            while idle and not stop.cause and (assignment := self._next(source, deadline, idle[-1])):
                self._record(Dispatched(self._clock(), assignment.candidate))
                busy[slot := idle.pop()] = assignment.candidate
                self._workers.send(slot, assignment)
            if not (busy or stop.cause):
                return
            for slot, reply in self._receive() if busy else ():
                candidate = busy.pop(slot)
                if isinstance(reply, Paused):
                    paused.append(reply)
                elif self._learn(slot, candidate, reply, source, watch):
                    # A slot that has just failed is the last choice for trying again.
                    (idle.appendleft if self._retries.waiting else idle.append)(slot)
        self._checkpoint(set(busy))
        stop.raise_if_asked()
        raise MenndlError(paused[0].error)

    def _next(self, source: CandidateSource, deadline: float | None, slot: int) -> Assignment | None:
        time_left = None if deadline is None else deadline - self._clock()
        if self._retries.waiting and (time_left is None or time_left > 0):
            return Assignment(self._run, self._retries.waiting.popleft(), time_left, again=True)
        candidate = source.ask(time_left, slot)
        return Assignment(self._run, candidate, time_left) if candidate else None

    def _learn(
        self, slot: int, candidate: Candidate, trial: Reply, source: CandidateSource, watch: FailureWatch
    ) -> bool:
        """Record a trial, and tell whether its slot may take more work."""
        assert isinstance(trial, Trial)
        if isinstance(trial.outcome, Failure) and self._retries.got_further(candidate):
            watch.forgive(slot)
        if self._retries.takes(candidate, trial):
            self._record(Interrupted(self._clock(), trial))
        else:
            self._record(Reported(self._clock(), trial))
            source.tell(self._retries.whole(trial), slot)
        if retired := watch.retires(slot, trial):
            assert isinstance(trial.outcome, Failure)
            self._record(Retired(self._clock(), slot, trial.host, trial.device, trial.outcome.cause))
        return not retired

    def _checkpoint(self, busy: set[int]) -> None:
        """Pause all trainings. Failures go unrecorded: the stop may be their cause, and a resume tries again."""
        self._workers.pause()
        give_up = self._clock() + SECONDS_TO_CHECKPOINT
        while busy and self._clock() < give_up:
            for slot, reply in self._receive():
                busy.remove(slot)
                if isinstance(reply, Trial) and not isinstance(reply.outcome, Failure):
                    self._record(Reported(self._clock(), reply))

    def _receive(self) -> list[tuple[int, Reply]]:
        if self._clock() >= self._last_heartbeat + HEARTBEAT_SECONDS:
            self._last_heartbeat = self._clock()
            self._record(Heartbeat(self._last_heartbeat))
        return self._workers.receive(_POLL_SECONDS)
