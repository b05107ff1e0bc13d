"""One start of the master on a run, and what it records."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from menndl.errors import DiskFullError
from menndl.evolution.master import Master
from menndl.progress import Reporter
from menndl.stopping import Stopped
from menndl.store.claim import Claim
from menndl.store.disk_budget import DiskBudget
from menndl.store.history import History, load_history
from menndl.store.journal import Began, Budget, Ended, Event, Journal, Reported, Thinned
from menndl.store.run import Run
from menndl.tasks import Workers
from menndl.trial import Role


def take_over(run: Run) -> History:
    """For the holder of the run's claim: its history, once what a killed job left lying about is cleared."""
    history = load_history(run)
    run.remove_leftovers(finished=history.trials.keys())
    return history


@dataclass(frozen=True)
class Session:
    run: Run
    claim: Claim
    workers: Workers
    reporter: Reporter
    disk: DiskBudget | None = None
    clock: Callable[[], float] = time.time

    @contextmanager
    def master(self, role: Role, budget: Budget, began: float) -> Iterator[Master]:
        with closing(Journal(self.run.journal)) as journal:

            def record(event: Event) -> None:
                self.claim.require_held()
                journal.append(event)
                self.reporter.observe(event)
                if isinstance(event, Reported):
                    self.run.checkpoint(event.trial.id).unlink(missing_ok=True)
                for thinned in self.disk.observe(event) if self.disk else ():
                    journal.append(thinned)

            journal.append(Began(began, role, budget, self.workers.slots, socket.gethostname(), os.getpid()))
            complete = False
            try:
                yield Master(self.run.folder.resolve(), self.workers, record, self.clock)
                complete = True
            except Stopped as stopped:
                self.reporter.say(f"Stopped by {stopped.cause.name}. The same command resumes from the checkpoints.")
                raise
            finally:
                self.claim.require_held()
                with suppress(DiskFullError):
                    journal.append(Ended(self.clock(), complete))

    def make_room(self) -> None:
        thinned: Iterator[Thinned] = self.disk.make_room(self.clock()) if self.disk else iter(())
        for event in thinned:
            with closing(Journal(self.run.journal)) as journal:
                journal.append(event)
