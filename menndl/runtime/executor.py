"""Carry out tasks on one slot, turning whatever goes wrong into a reply."""

import time
import traceback
from collections.abc import Callable

import torch

from menndl.errors import DiskFullError
from menndl.runtime.replies import failed
from menndl.runtime.slots import Slot
from menndl.store.run import Run
from menndl.tasks import Paused, Probe, Reply, Task
from menndl.training.probe import measure_speed
from menndl.training.trainer import DivergedError
from menndl.training.workbench import Workbench
from menndl.trial import Failure


class Executor:
    def __init__(
        self, slot: Slot, pausing: Callable[[], bool] = lambda: False, beat: Callable[[], None] = lambda: None
    ) -> None:
        """`beat` is called for every batch of images."""
        self._pausing, self._beat = pausing, beat
        self._slot, self._device = slot, torch.device(slot.device)
        self._bench: Workbench | None = None
        torch.set_num_threads(slot.threads)
        # The first optimiser imports for seconds. Here that overlaps with the master's reading of the data.
        torch.optim.SGD([torch.zeros(1)])
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.backends.cudnn.benchmark = True

    def execute(self, task: Task, sent_at: float, catch: type[Exception] = Exception) -> Reply:
        """`sent_at` is on this host's clock: the task may have waited while this process started."""
        began = time.time()
        try:
            if self._bench is None or self._bench.run.folder != task.run:
                self._bench = Workbench(Run(task.run), self._device, self._beat)
            if isinstance(task, Probe):
                return measure_speed(self._bench, task.small, task.large)
            deadline = None if task.time_left is None else sent_at + task.time_left
            return self._bench.train_and_store(task.candidate, began, deadline, self._pausing) or Paused()
        except DiskFullError as error:
            return Paused(str(error))
        except DivergedError as error:
            failure = Failure(f"diverged: {error}", blame="candidate")
        except catch as error:
            failure = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
        return failed(task, self._slot, time.time() - began, failure)
