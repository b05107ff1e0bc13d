"""The two sides of the MPI back end. Each rank, the master's too, passes tasks on to its own local workers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from menndl.runtime.local import LocalWorkers
from menndl.runtime.world import World
from menndl.tasks import Reply, Task

MASTER = 0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


@dataclass(frozen=True)
class _Stop:
    outcome: object


def _pauses() -> Iterator[float]:
    pause = _SHORTEST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


class RankWorkers:
    """The master's side: all ranks' slots as one list."""

    def __init__(self, world: World, local: LocalWorkers, slots_by_rank: Sequence[int]) -> None:
        self._world, self._local = world, local
        self._first_slots = [0, *accumulate(slots_by_rank)]
        self._places = [(rank, slot) for rank, count in enumerate(slots_by_rank) for slot in range(count)]
        self.slots = len(self._places)

    def send(self, slot: int, task: Task) -> None:
        rank, local_slot = self._places[slot]
        if rank == MASTER:
            self._local.send(local_slot, task)
        else:
            self._world.send(rank, (local_slot, task))

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        give_up, pauses = time.monotonic() + timeout, _pauses()
        while True:
            replies = [(self._first_slots[rank] + slot, reply) for rank, (slot, reply) in self._world.poll()]
            replies += self._local.receive(0 if replies else next(pauses))
            if replies or time.monotonic() >= give_up:
                return replies

    def stop(self, outcome: object) -> None:
        """Hand every rank the job's outcome, and drain what they send until each has stopped."""
        for rank in range(1, self._world.size):
            self._world.send(rank, _Stop(outcome))
        running, pauses = self._world.size - 1, _pauses()
        while running:
            time.sleep(next(pauses))
            running -= sum(isinstance(message, _Stop) for _, message in self._world.poll())
        self._world.flush()


def serve(world: World, local: LocalWorkers) -> object:
    """Another rank's side. Returns the job's outcome."""
    pauses = _pauses()
    while True:
        for _, message in world.poll():
            if isinstance(message, _Stop):
                world.send(MASTER, _Stop(None))
                world.flush()
                return message.outcome
            local.send(*message)
        for reply in local.receive(next(pauses)):
            world.send(MASTER, reply)
            pauses = _pauses()
