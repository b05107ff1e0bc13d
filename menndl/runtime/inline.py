"""One worker in the master's own process, where a debugger reaches it."""

import time

from menndl.runtime.executor import Executor
from menndl.runtime.slots import Slot
from menndl.stopping import StopRequest
from menndl.tasks import Reply, Task
from menndl.training.trainer import DivergedError


class InlineWorkers:
    """A divergence is recorded as usual. Any other exception is raised, for the debugger to catch."""

    slots = 1

    def __init__(self, slot: Slot, stop: StopRequest) -> None:
        self.stop = stop
        self._executor = Executor(slot, lambda: stop.cause is not None)
        self._waiting: list[tuple[Task, float]] = []

    def send(self, slot: int, task: Task) -> None:
        self._waiting.append((task, time.time()))

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        return [(0, self._executor.execute(*self._waiting.pop(), catch=DivergedError))]

    def pause(self) -> None:
        """The trainer watches `stop` itself."""
