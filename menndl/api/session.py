"""One start of the master on a run: what it records, and that it is the only one."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from menndl.errors import MenndlError
from menndl.evolution.master import Master
from menndl.progress import Reporter
from menndl.store.history import History, load_history
from menndl.store.journal import HEARTBEAT_SECONDS, Began, Budget, Ended, Event, Journal, Reported
from menndl.store.run import Run
from menndl.tasks import Workers
from menndl.trial import Role


def idle_history(run: Run) -> History:
    """The history of a run that no other master is writing to."""
    history = load_history(run)
    if not history.sessions or not (last := history.sessions[-1]).is_live():
        return history
    if (last.began.host, last.began.pid) == (socket.gethostname(), os.getpid()):
        return history
    if last.began.host != socket.gethostname():
        # A process on another host shows that it lives only by its next heartbeat.
        time.sleep(min(max(0, last.last_seen + 1.5 * HEARTBEAT_SECONDS - time.time()), 1.5 * HEARTBEAT_SECONDS))
        if load_history(run).sessions[-1].last_seen == last.last_seen:
            return history
    raise MenndlError(
        f"{run.folder} is in use by process {last.began.pid} on {last.began.host}. Wait for it, or use another --out."
    )


@contextmanager
def session(
    run: Run, role: Role, budget: Budget, began: float, workers: Workers, reporter: Reporter
) -> Iterator[Master]:
    with closing(Journal(run.journal)) as journal:

        def record(event: Event) -> None:
            journal.append(event)
            reporter.observe(event)
            if isinstance(event, Reported):
                run.checkpoint(event.trial.id).unlink(missing_ok=True)

        journal.append(Began(began, role, budget, workers.slots, socket.gethostname(), os.getpid()))
        complete = False
        try:
            yield Master(run.folder.resolve(), workers, record)
            complete = True
        finally:
            journal.append(Ended(time.time(), complete))
