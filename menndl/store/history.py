"""A run's state, replayed from its journal and squared with the network files on disk."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from menndl.store.journal import HEARTBEAT_SECONDS, Began, Dispatched, Ended, Event, Reported, read_journal
from menndl.store.network_file import read_record
from menndl.store.run import Run, network_number
from menndl.trial import Candidate, Failure, Role, Success, Trial


@dataclass
class Session:
    """One start of the master, to its end or its last sign of life."""

    began: Began
    last_seen: float
    ended: Ended | None = None
    reported_seconds: float = 0.0
    running_since: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return self.last_seen - self.began.at

    @property
    def busy_seconds(self) -> float:
        return self.reported_seconds + sum(self.last_seen - since for since in self.running_since.values())

    def is_live(self) -> bool:
        if self.ended:
            return False
        if self.began.host != socket.gethostname():
            return time.time() - self.last_seen < 3 * HEARTBEAT_SECONDS
        with suppress(psutil.Error):
            master = psutil.Process(self.began.pid)
            # A process that is younger than the session only has the master's old id.
            return master.create_time() < self.began.at + 2 and master.status() != psutil.STATUS_ZOMBIE
        return False


@dataclass
class History:
    sessions: list[Session] = field(default_factory=list)
    candidates: dict[str, Candidate] = field(default_factory=dict)
    trials: dict[str, Trial] = field(default_factory=dict)

    def apply(self, event: Event) -> None:
        if isinstance(event, Began):
            self.sessions.append(Session(event, event.at))
        if not self.sessions:
            return
        session = self.sessions[-1]
        session.last_seen = event.at
        match event:
            case Dispatched(at, candidate):
                self.candidates[candidate.id] = candidate
                self.trials.pop(candidate.id, None)
                session.running_since[candidate.id] = at
            case Reported(_, trial) if trial.id in self.candidates:
                self.trials[trial.id] = trial
                session.running_since.pop(trial.id, None)
                session.reported_seconds += trial.seconds
            case Ended():
                session.ended = event

    def trained(self, role: Role | None = None) -> Iterator[tuple[Candidate, Success]]:
        for trial in self.trials.values():
            if isinstance(trial.outcome, Success) and role in (None, self.candidates[trial.id].role):
                yield self.candidates[trial.id], trial.outcome

    def failures(self) -> list[tuple[Trial, Failure]]:
        return [(trial, trial.outcome) for trial in self.trials.values() if isinstance(trial.outcome, Failure)]

    def best(self) -> tuple[Candidate, Success] | None:
        return min(self.trained("search"), key=lambda pair: (-pair[1].fitness, pair[0].id), default=None)

    def unfinished(self, role: Role) -> list[Candidate]:
        return [each for each in self.candidates.values() if each.id not in self.trials and each.role == role]

    def next_number(self) -> int:
        return max(map(network_number, self.candidates), default=-1) + 1

    def searches(self) -> list[Session]:
        return [session for session in self.sessions if session.began.role == "search"]


def load_history(run: Run) -> History:
    history = History()
    for event in read_journal(run.journal):
        history.apply(event)
    on_disk = run.stored_networks()
    journalled = {candidate.id for candidate, _ in history.trained()}
    for network_id in journalled - on_disk:
        del history.trials[network_id]
    for network_id in sorted(on_disk - journalled):
        history.candidates[network_id], history.trials[network_id] = read_record(run.network(network_id))
    return history
