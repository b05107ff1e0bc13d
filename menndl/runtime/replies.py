"""The reply to a task that went wrong."""

from menndl.runtime.slots import Slot
from menndl.tasks import Probe, Reply, Task
from menndl.trial import Failure, Trial


def failed(task: Task, slot: Slot, seconds: float, failure: Failure) -> Reply:
    if isinstance(task, Probe):
        return failure
    return Trial(task.candidate.id, slot.host, slot.device, seconds, failure)


def worker_failed(reply: Reply) -> bool:
    outcome = reply.outcome if isinstance(reply, Trial) else reply
    return isinstance(outcome, Failure) and outcome.blame == "worker"
