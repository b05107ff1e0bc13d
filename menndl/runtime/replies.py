"""The reply to a task that went wrong."""

import socket

from menndl.runtime.slots import Slot
from menndl.tasks import Probe, Reply, Task
from menndl.trial import Failure, Trial


def failed(task: Task, slot: Slot, seconds: float, failure: Failure) -> Reply:
    if isinstance(task, Probe):
        return failure
    return Trial(task.candidate.id, socket.gethostname(), slot.device, seconds, failure)
