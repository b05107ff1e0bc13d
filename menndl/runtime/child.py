"""A worker process: `python -m menndl.runtime.child SOCKET DEVICE THREADS`."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from menndl.runtime.slots import Slot


def _exit_with_parent() -> None:
    # The parent holds the other end of stdin and never writes, so this returns when it dies, on any system.
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    # Ctrl-C reaches the whole process group, and the parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from menndl.runtime.executor import Executor

    descriptor, device, threads = sys.argv[1:]
    connection, executor = Connection(int(descriptor)), Executor(Slot(device, int(threads)))
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(executor.execute(*connection.recv()))


if __name__ == "__main__":
    main()
