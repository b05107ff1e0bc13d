"""One worker process, as its parent sees it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe

from menndl.plugins import for_workers
from menndl.runtime.slots import Slot
from menndl.stopping import STOP_SIGNALS
from menndl.trial import Failure

# By default glibc hands every large tensor back to the kernel, and each step pays the page faults again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_STDERR = 2
# A process that is stuck in a driver or a file system does not end even when killed.
_SECONDS_TO_DIE = 2


class WorkerProcess:
    """Started afresh and not forked, so it needs no `__main__` guard and inherits neither MPI nor CUDA."""

    def __init__(self, slot: Slot) -> None:
        self.connection, theirs = Pipe()
        crash_report, their_crash_report = os.pipe()
        os.set_blocking(crash_report, False)
        self._crash_report = os.fdopen(crash_report, "rb", buffering=0)
        descriptors = theirs.fileno(), their_crash_report
        own = {
            "OMP_NUM_THREADS": str(slot.threads),
            "PYTHONPATH": os.pathsep.join(each or os.curdir for each in sys.path),
        }
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "menndl.runtime.child",
                    *map(str, (*descriptors, slot.device, slot.threads)),
                ],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                pass_fds=descriptors,
                env=KEEP_FREED_MEMORY | dict(os.environ) | own | for_workers(),
            )
        finally:
            theirs.close()
            os.close(their_crash_report)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def ask_to_pause(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"p")

    def cause_of_death(self) -> Failure:
        status = self._status()
        if status is None:
            cause = "the worker stopped answering"
        elif status >= 0:
            cause = f"the worker exited with status {status}"
        else:
            hint = ", which often means out of memory" if -status == signal.SIGKILL else ""
            cause = f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
        return Failure(cause, self._last_words())

    def where_it_hangs(self) -> str:
        """Ends the process."""
        self._process.send_signal(signal.SIGALRM)
        self._process.send_signal(signal.SIGCONT)
        self._status()
        return self._last_words()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        assert self._process.stdin
        with self._process.stdin, self.connection, self._crash_report:
            self.kill()
            self._status()

    def _status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        return self._process.returncode

    def _last_words(self) -> str:
        return (self._crash_report.read() or b"").decode(errors="replace")
