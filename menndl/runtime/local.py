"""Workers as child processes, so that a crash or a hang costs one candidate."""

import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from menndl.durations import readable
from menndl.runtime.process import WorkerProcess
from menndl.runtime.replies import failed, worker_failed
from menndl.runtime.slots import Slot
from menndl.stopping import StopRequest
from menndl.tasks import Paused, Reply, Task
from menndl.trial import Failure

# Thousands of ranks that import torch from one file system can take many minutes.
_SECONDS_TO_START = 1800


class _Worker:
    """A slot and its process. `silence` is how long a task has gone without a sign of progress."""

    def __init__(self, slot: Slot, hang_seconds: float) -> None:
        self._slot, self._hang_seconds = slot, hang_seconds
        self.process, self._started = WorkerProcess(slot), False
        self.task: Task | None = None
        self._sent_at, self.silence = 0.0, 0.0

    def send(self, task: Task) -> None:
        self.task, self._sent_at, self.silence = task, time.time(), 0.0
        # If the process has died, `poll` finds that out.
        with suppress(ConnectionError):
            self.process.connection.send((task, self._sent_at))

    def poll(self, pausing: bool) -> Reply | None:
        reply = self._reply(pausing)
        if reply:
            self.task = None
            # After an error, such as one of CUDA's, a process may never work again.
            if worker_failed(reply):
                self.process.close()
                self.process, self._started = WorkerProcess(self._slot), False
        return reply

    def _reply(self, pausing: bool) -> Reply | None:
        try:
            while self.process.connection.poll():
                reply, self.silence, self._started = self.process.connection.recv(), 0.0, True
                if reply:
                    return reply
        except (EOFError, OSError):
            return self._failed(self.process.cause_of_death())
        if pausing and not self._started:
            return Paused()
        if self.silence > max(self._hang_seconds, 0 if self._started else _SECONDS_TO_START):
            cause = f"the worker hung: it made no progress for {readable(self.silence)} (see --hang-after)"
            return self._failed(Failure(cause, self.process.where_it_hangs()))
        return None

    def _failed(self, failure: Failure) -> Reply:
        assert self.task
        return failed(self.task, self._slot, time.time() - self._sent_at, failure)


class LocalWorkers:
    def __init__(self, slots: Sequence[Slot], hang_seconds: float, stop: StopRequest) -> None:
        self._workers = [_Worker(slot, hang_seconds) for slot in slots]
        self.slots, self.stop, self._pausing = len(slots), stop, False

    def send(self, slot: int, task: Task) -> None:
        self._workers[slot].send(task)

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        busy = {slot: worker for slot, worker in enumerate(self._workers) if worker.task}
        began = time.monotonic()
        wait([worker.process.connection for worker in busy.values()], timeout)
        # Time in which this process was suspended too is no sign of a hang.
        waited = min(time.monotonic() - began, 2 * timeout)
        for worker in busy.values():
            worker.silence += waited
        return [(slot, reply) for slot, worker in busy.items() if (reply := worker.poll(self._pausing))]

    def pause(self) -> None:
        if not self._pausing:
            self._pausing = True
            for worker in self._workers:
                worker.process.ask_to_pause()

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.close()
