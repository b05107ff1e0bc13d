"""The master's loop: hand out work, record results, and retire workers that keep failing."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from menndl.errors import MenndlError
from menndl.evolution.faults import FailureWatch, Retries
from menndl.evolution.policy import Slices
from menndl.evolution.retraining import Retraining
from menndl.evolution.scheduler import Scheduler
from menndl.evolution.workers import Assignment, Paused, Pilot, Probe, Reply, Request, Workers
from menndl.genome.interface import GenomeFamily
from menndl.store.journal import (
    HEARTBEAT_SECONDS,
    Dispatched,
    Event,
    Heartbeat,
    Interrupted,
    Piloted,
    Planned,
    Reported,
    Retired,
    SlotsChanged,
)
from menndl.store.plan import Plan
from menndl.store.run import Run
from menndl.store.trial import Candidate, Failure, PilotResult, Speed, Trial

# How soon a signal is noticed. Open MPI kills a quarter of a second after SIGTERM.
_POLL_SECONDS = 0.05
SECONDS_TO_CHECKPOINT = 60
_MOST_PROBES = 3


class Master:
    def __init__(
        self, run: Path, workers: Workers, record: Callable[[Event], None], clock: Callable[[], float] = time.time
    ) -> None:
        self.folder, self._workers, self._record, self.now = run, workers, record, clock
        self._last_heartbeat, self.slots = clock(), workers.slots
        self._retries, self._pilots, self._pilot_failures = Retries(Run(run)), deque[Pilot](), 0
        # What each busy slot was sent, and when. `_sound` lists the slots that have shown that they can train.
        self._busy: dict[int, tuple[Request, float]] = {}
        self._sound: list[int] = []

    @property
    def most_trainers(self) -> int:
        return self._workers.most_trainers

    @property
    def on_gpus(self) -> bool:
        return self._workers.on_gpus

    def use_trainers(self, count: int) -> None:
        """Give every device this many trainers."""
        self.slots = count * self._workers.slots
        self._workers.release(self.slots)
        self._record(SlotsChanged(self.now(), self.slots))

    def record_plan(self, plan: Plan) -> None:
        self._record(Planned(self.now(), plan))

    def measure(self, genomes: GenomeFamily) -> dict[int, Speed]:
        """Time all workers at once, since they share caches and memory. Those that are slow to start join later."""
        probe, failure = Probe.of(self.folder, genomes), None
        for _ in range(_MOST_PROBES):
            idle = [slot for slot in range(self.slots) if slot not in self._busy]
            replies = self._ask(idle, probe, Slices.SECONDS_TO_AWAIT_WORKERS)
            if speeds := {slot: reply for slot, reply in replies.items() if isinstance(reply, Speed)}:
                self._sound = sorted(speeds)
                return speeds
            failure = next((reply for reply in replies.values() if isinstance(reply, Failure)), failure)
        assert failure
        raise MenndlError(f"A worker could not take a first training step: {failure.cause}. Try `menndl doctor`.")

    def ask_one(self, probe: Probe) -> Reply:
        """Have one sound worker measure something."""
        return self._ask(self._sound[:1], probe)[self._sound[0]]

    def ask_together(self, probe: Probe, trainers: int) -> list[Reply]:
        """Have this many trainers on the first device measure something at the same time."""
        slots = [each * self._workers.slots for each in range(trainers)]
        return list(self._ask([slot for slot in slots if slot not in self._busy], probe).values())

    def _ask(self, slots: list[int], probe: Probe, patience: float = math.inf) -> dict[int, Reply]:
        """Gather the replies. Once one worker has succeeded, the others have `patience` seconds."""
        for slot in slots:
            self._send(slot, probe)
        replies, awaited, give_up = dict[int, Reply](), set(slots), math.inf
        while awaited and self.now() < give_up:
            self._workers.stop.raise_if_asked()
            for slot, reply in self._receive():
                del self._busy[slot]
                replies |= {slot: reply} if slot in awaited else {}
                awaited.discard(slot)
                give_up = min(give_up, self.now() + patience) if isinstance(reply, Speed) else give_up
        return replies

    def run(self, source: Scheduler | Retraining, deadline: float | None = None) -> None:
        """Hand out work until every worker is idle and the source has nothing for them."""
        stop, watch, sound = self._workers.stop, FailureWatch(self.slots), set(self._sound)
        free = (slot for slot in reversed(range(self.slots)) if slot not in self._busy)
        idle, paused = deque(sorted(free, key=lambda slot: slot in sound)), list[Paused]()
        while not (stop.cause or paused):
            while idle and not stop.cause and (work := self._next(source, deadline, idle[-1])):
                if isinstance(work, Assignment):
                    self._record(Dispatched(self.now(), work.candidate))
                self._send(idle.pop(), work)
            # A worker that has still not started is not waited for.
            if not stop.cause and all(isinstance(request, Probe) for request, _ in self._busy.values()):
                return
            for slot, reply in self._receive() if self._busy else ():
                request, sent_at = self._busy.pop(slot)
                if isinstance(reply, Paused):
                    paused.append(reply)
                    continue
                if isinstance(request, Pilot) and isinstance(source, Scheduler):
                    self._learn_from_pilot(request, reply, source, self.now() - sent_at)
                if not isinstance(request, Assignment) or self._learn(slot, request.candidate, reply, source, watch):
                    # A slot that has just failed is the last choice for trying again.
                    (idle.appendleft if self._retries.waiting or self._pilots else idle.append)(slot)
        self._checkpoint()
        stop.raise_if_asked()
        raise MenndlError(paused[0].error)

    def _send(self, slot: int, request: Request) -> None:
        self._busy[slot] = request, self.now()
        self._workers.send(slot, request)

    def _next(self, source: Scheduler | Retraining, deadline: float | None, slot: int) -> Assignment | Pilot | None:
        time_left = None if deadline is None else deadline - self.now()
        if self._retries.waiting and (time_left is None or time_left > 0):
            return Assignment(self.folder, self._retries.waiting.popleft(), time_left, again=True)
        work = self._pilots.popleft() if self._pilots else source.ask(time_left, slot)
        if isinstance(work, Pilot):
            return replace(work, run=self.folder)
        # Choosing may have taken a while, if it read a backbone's weights.
        return Assignment(self.folder, work, deadline and deadline - self.now()) if work else None

    def _learn_from_pilot(self, pilot: Pilot, reply: Reply, scheduler: Scheduler, seconds: float) -> None:
        assert isinstance(reply, PilotResult | Failure)
        if isinstance(reply, Failure) and reply.blame != "candidate" and self._pilot_failures < _MOST_PROBES:
            self._pilot_failures += 1
            self._pilots.append(pilot)
        else:
            self._record(Piloted(self.now(), scheduler.tell_pilot(pilot, reply), seconds))

    def _learn(
        self, slot: int, candidate: Candidate, trial: Reply, source: Scheduler | Retraining, watch: FailureWatch
    ) -> bool:
        """Record a trial, and tell whether its slot may take more work."""
        assert isinstance(trial, Trial)
        if isinstance(trial.outcome, Failure) and self._retries.got_further(candidate):
            watch.forgive(slot)
        if self._retries.takes(candidate, trial):
            self._record(Interrupted(self.now(), trial))
        else:
            self._record(Reported(self.now(), trial))
            source.tell(self._retries.whole(trial), slot)
        if retired := watch.retires(slot, trial):
            assert isinstance(trial.outcome, Failure)
            self._record(Retired(self.now(), slot, trial.host, trial.device, trial.outcome.cause))
        return not retired

    def _checkpoint(self) -> None:
        """Pause all trainings. Failures go unrecorded: the stop may be their cause, and a resume tries again."""
        self._workers.pause()
        give_up = self.now() + SECONDS_TO_CHECKPOINT
        while self._busy and self.now() < give_up:
            for slot, reply in self._receive():
                del self._busy[slot]
                if isinstance(reply, Trial) and not isinstance(reply.outcome, Failure):
                    self._record(Reported(self.now(), reply))

    def _receive(self) -> list[tuple[int, Reply]]:
        if self.now() >= self._last_heartbeat + HEARTBEAT_SECONDS:
            self._last_heartbeat = self.now()
            self._record(Heartbeat(self._last_heartbeat))
        return self._workers.receive(_POLL_SECONDS)
