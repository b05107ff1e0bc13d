"""Carry out the master's requests on one device, and turn whatever goes wrong into a reply."""

import time
import traceback
from collections.abc import Callable

import torch

from menndl.errors import DiskFullError
from menndl.evolution.workers import BackboneProbe, Paused, Probe, Reply, Request
from menndl.runtime.local import failed
from menndl.runtime.slots import Slot
from menndl.store.run import Run
from menndl.store.trial import Failure
from menndl.support.signals import StopRequest
from menndl.training.frozen import OutOfTimeError
from menndl.training.trainer import DivergedError
from menndl.training.trials import TrialRunner


class Executor:
    def __init__(
        self, slot: Slot, pausing: Callable[[], bool] = lambda: False, beat: Callable[[], None] = lambda: None
    ) -> None:
        """Prepare the device. `beat` is called for every batch of images."""
        self._pausing, self._beat = pausing, beat
        self._slot, self._device = slot, torch.device(slot.device)
        self._runner: TrialRunner | None = None
        torch.set_num_threads(slot.threads)
        # The first optimiser imports for seconds. Here that overlaps with the master's reading of the data.
        torch.optim.SGD([torch.zeros(1)])
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.backends.cudnn.benchmark = True

    def execute(self, request: Request, sent_at: float, catch: type[Exception] = Exception) -> Reply:
        """Answer a request. `sent_at` is on this host's clock: it may have waited while this process started."""
        began = time.time()
        try:
            if self._runner is None or self._runner.run.folder != request.run:
                self._runner = TrialRunner(Run(request.run), self._device, self._beat)
            if isinstance(request, Probe):
                return self._runner.measure_speed(request.small, request.large)
            if isinstance(request, BackboneProbe):
                return self._runner.frozen.try_on_sample(request.trunk, request.images)
            deadline = None if request.time_left is None else sent_at + request.time_left
            return self._runner.train_and_store(request.candidate, began, deadline, self._pausing) or Paused()
        except DiskFullError as error:
            return Paused(str(error))
        except DivergedError as error:
            failure = Failure(f"diverged: {error}", blame="candidate")
        except OutOfTimeError as error:
            failure = Failure(str(error), blame="candidate")
        except catch as error:
            failure = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
        return failed(request, self._slot, time.time() - began, failure)


class InlineWorkers:
    """One worker in the master's process. It raises any exception but divergence, for a debugger to catch."""

    slots = 1

    def __init__(self, slot: Slot, stop: StopRequest) -> None:
        self.stop = stop
        self._executor = Executor(slot, lambda: stop.cause is not None)
        self._waiting: list[tuple[Request, float]] = []

    def send(self, slot: int, request: Request) -> None:
        self._waiting.append((request, time.time()))

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        return [(0, self._executor.execute(*self._waiting.pop(), catch=DivergedError))]

    def pause(self) -> None:
        """Do nothing, since the trainer watches `stop` itself."""
