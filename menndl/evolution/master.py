"""The master's loop: hand out candidates, record results, and retire workers that keep failing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, overload

from menndl.errors import MenndlError
from menndl.evolution.workers import Assignment, BackboneProbe, Paused, Probe, Reply, Workers
from menndl.store.journal import HEARTBEAT_SECONDS, Dispatched, Event, Heartbeat, Reported, Retired
from menndl.store.trial import BackboneScores, Candidate, Failure, Speed, Trial

# How soon a signal is noticed. Open MPI kills a quarter of a second after SIGTERM.
_POLL_SECONDS = 0.05
SECONDS_TO_CHECKPOINT = 60
_MOST_PROBES = 3
_FAILURES_TO_RETIRE = 5
_FEWEST_TO_GIVE_UP = 10


class CandidateSource(Protocol):
    def ask(self, time_left: float | None, slot: int) -> Candidate | None:
        """Propose a candidate, or None for now: a later `tell` may change that."""

    def tell(self, trial: Trial, slot: int) -> None: ...


class FailureWatch:
    def __init__(self, slots: int) -> None:
        self._working = slots
        self._by_slot: dict[int, list[str]] = defaultdict(list)
        # Kept apart from the slots' own, so that one broken GPU, which fails quickly, cannot end a healthy job.
        self._by_candidates: list[str] = []

    def retires(self, slot: int, trial: Trial) -> bool:
        """Note a trial, and tell whether its slot should be retired. Raise if the job should end."""
        if not isinstance(failure := trial.outcome, Failure):
            self._by_slot.pop(slot, None)
            self._by_candidates.clear()
            return False
        causes = self._by_candidates if failure.blame == "candidate" else self._by_slot[slot]
        causes.append(failure.cause)
        if failure.blame == "candidate" or self._working == 1:
            # Failures report sooner than successes, so allow for a few from every worker.
            if len(causes) >= max(_FEWEST_TO_GIVE_UP, 3 * self._working):
                raise _giving_up(causes)
            return False
        retired = failure.blame == "rank" or len(causes) >= _FAILURES_TO_RETIRE
        self._working -= retired
        return retired


class Master:
    def __init__(
        self, run: Path, workers: Workers, record: Callable[[Event], None], clock: Callable[[], float] = time.time
    ) -> None:
        self._run, self._workers, self._record, self._clock = run, workers, record, clock
        self._last_heartbeat = clock()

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
            self._workers.send(attempt * slots // _MOST_PROBES, probe)
            while not (replies := self._receive()):
                self._workers.stop.raise_if_asked()
            [(_, reply)] = replies
            if isinstance(reply, Speed | BackboneScores):
                break
        return reply

    def run(self, source: CandidateSource, deadline: float | None = None) -> None:
        """Hand out candidates until every worker is idle and the source has nothing for them."""
        stop, watch = self._workers.stop, FailureWatch(self._workers.slots)
        idle, busy = list(reversed(range(self._workers.slots))), set[int]()
        paused: list[Paused] = []
        while not (stop.cause or paused):
            while (
                idle and not stop.cause and (candidate := source.ask(time_left := self._time_left(deadline), idle[-1]))
            ):
                self._record(Dispatched(self._clock(), candidate))
                busy.add(slot := idle.pop())
                self._workers.send(slot, Assignment(self._run, candidate, time_left))
            if not (busy or stop.cause):
                return
            for slot, reply in self._receive() if busy else ():
                busy.remove(slot)
                if isinstance(reply, Paused):
                    paused.append(reply)
                elif self._learn(slot, reply, source, watch):
                    idle.append(slot)
        self._checkpoint(busy)
        stop.raise_if_asked()
        raise MenndlError(paused[0].error)

    def _learn(self, slot: int, trial: Reply, source: CandidateSource, watch: FailureWatch) -> bool:
        """Record a trial, and tell whether its slot may take more work."""
        assert isinstance(trial, Trial)
        self._record(Reported(self._clock(), trial))
        source.tell(trial, slot)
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

    def _time_left(self, deadline: float | None) -> float | None:
        return None if deadline is None else deadline - self._clock()


def _giving_up(causes: list[str]) -> MenndlError:
    cause, _ = Counter(causes).most_common(1)[0]
    return MenndlError(
        f"Stopped after {len(causes)} failed trainings in a row. The commonest cause: {cause}. "
        "`menndl status --json` has the tracebacks."
    )
