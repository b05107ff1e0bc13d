"""Workers as child processes, so that a crash costs one candidate."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from menndl.runtime.replies import failed
from menndl.runtime.slots import Slot
from menndl.tasks import Reply, Task
from menndl.trial import Failure

# By default glibc hands every large tensor back to the kernel, and each step pays the page faults again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_STDERR = 2


class _Child:
    """Started afresh and not forked, so it needs no `__main__` guard and inherits neither MPI nor CUDA."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.task: tuple[Task, float] | None = None
        self.connection, theirs = Pipe()
        own = {"OMP_NUM_THREADS": str(slot.threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "menndl.runtime.child",
                    str(theirs.fileno()),
                    slot.device,
                    str(slot.threads),
                ],
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
                env=KEEP_FREED_MEMORY | dict(os.environ) | own,
            )

    def cause_of_death(self) -> str:
        status = self._process.wait()
        if status >= 0:
            return f"the worker exited with status {status}"
        hint = ", which often means out of memory" if -status == signal.SIGKILL else ""
        return f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    def close(self) -> None:
        with self._process, self.connection:
            self._process.kill()


class LocalWorkers:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._children = [_Child(slot) for slot in slots]
        self.slots = len(slots)

    def send(self, slot: int, task: Task) -> None:
        child = self._children[slot]
        child.task = (task, time.time())
        # If the child has died, `receive` finds that out.
        with suppress(ConnectionError):
            child.connection.send(child.task)

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        busy = {slot: child.connection for slot, child in enumerate(self._children) if child.task}
        ready = wait(list(busy.values()), timeout)
        return [(slot, self._reply(slot)) for slot, connection in busy.items() if connection in ready]

    def _reply(self, slot: int) -> Reply:
        child = self._children[slot]
        assert child.task is not None
        (task, sent_at), child.task = child.task, None
        try:
            return child.connection.recv()
        except (EOFError, OSError):
            failure = Failure(child.cause_of_death())
            child.close()
            self._children[slot] = _Child(child.slot)
            return failed(task, child.slot, time.time() - sent_at, failure)

    def close(self) -> None:
        for child in self._children:
            child.close()
