"""A worker process: `python -m menndl.runtime.child SOCKET CRASH_PIPE DEVICE THREADS`.

It starts with the stop signals blocked. They may reach every process of a job, and its parent decides what they mean.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from menndl.runtime.plugins import import_named
from menndl.runtime.slots import Slot
from menndl.support.collector import collector_paused

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_BEATS = 0.25


def _follow_parent(pausing: threading.Event) -> None:
    # The parent holds the other end of stdin. A byte asks for a pause, and the end means that it has died.
    while os.read(sys.stdin.fileno(), 1):
        pausing.set()
    os._exit(0)


class _Heartbeat:
    """Tells the parent that work goes on. It beats from the working thread, so a hang silences it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._next = connection, 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._next:
            self._connection.send(None)
            self._next = time.monotonic() + _SECONDS_BETWEEN_BEATS


def main() -> None:
    descriptor, crash_pipe, device, threads = sys.argv[1:]
    faulthandler.enable(int(crash_pipe), all_threads=False)
    # The parent sends this to a hung worker, to learn where it hangs.
    faulthandler.register(signal.SIGALRM, int(crash_pipe), all_threads=False, chain=True)
    if sys.platform == "linux":
        # This also ends a worker that is too stuck to run the thread below.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    pausing = threading.Event()
    threading.Thread(target=_follow_parent, args=[pausing], daemon=True).start()
    # Collecting among the objects that torch makes as it is imported takes a quarter of the start-up.
    with collector_paused():
        from menndl.runtime.executor import Executor

        import_named()
        connection = Connection(int(descriptor))
        executor = Executor(Slot(device, int(threads)), pausing.is_set, _Heartbeat(connection))
        gc.freeze()
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while True:
            connection.send(executor.execute(*connection.recv()))


if __name__ == "__main__":
    main()
