"""The two sides of the MPI back end. Each rank, the master's too, passes requests on to its own local workers."""

import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from menndl.errors import MenndlError
from menndl.evolution.workers import Reply, Request
from menndl.runtime.local import LocalWorkers, failed
from menndl.runtime.slots import Slot
from menndl.runtime.world import World
from menndl.store.trial import Failure

MASTER = 0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0005, 0.02


@dataclass(frozen=True)
class _End:
    outcome: object


class _Pause:
    pass


def _sleeps() -> Iterator[float]:
    seconds = _SHORTEST_SLEEP
    while True:
        yield seconds
        seconds = min(2 * seconds, _LONGEST_SLEEP)


class RankWorkers:
    """The master's side: all ranks' slots as one list."""

    def __init__(self, world: World, local: LocalWorkers, slots_by_rank: Sequence[Sequence[Slot]]) -> None:
        self._world, self._local, self._slots_by_rank = world, local, slots_by_rank
        self._first_slots = [0, *accumulate(map(len, slots_by_rank))]
        self._places = [(rank, slot) for rank, own in enumerate(slots_by_rank) for slot in range(len(own))]
        self._sent: dict[int, tuple[Request, float]] = {}
        self.slots, self.stop = len(self._places), local.stop

    def send(self, slot: int, request: Request) -> None:
        rank, local_slot = self._places[slot]
        if rank == MASTER:
            self._local.send(local_slot, request)
        else:
            self._sent[slot] = request, time.time()
            self._world.send(rank, (local_slot, request))

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        give_up, sleeps = time.monotonic() + timeout, _sleeps()
        while True:
            replies = [*self._from_ranks(), *self._lost()]
            replies += self._local.receive(0 if replies else next(sleeps))
            if replies or time.monotonic() >= give_up:
                return replies

    def _from_ranks(self) -> Iterator[tuple[int, Reply]]:
        for rank, message in self._world.poll():
            if isinstance(message, signal.Signals):
                self.stop.ask(message)
            elif self._sent.pop(slot := self._first_slots[rank] + message[0], None):
                yield slot, message[1]

    def _lost(self) -> Iterator[tuple[int, Reply]]:
        for rank in self._world.dead_ranks:
            for slot, place in enumerate(self._slots_by_rank[rank], start=self._first_slots[rank]):
                if slot in self._sent:
                    request, sent_at = self._sent.pop(slot)
                    yield (
                        slot,
                        failed(request, place, time.time() - sent_at, Failure(f"rank {rank} died", blame="rank")),
                    )

    def pause(self) -> None:
        self._local.pause()
        for rank in range(1, self._world.size):
            self._world.send(rank, _Pause())

    def end(self, outcome: object) -> None:
        """Hand every rank the job's outcome, and drain what they send until each has ended."""
        running, sleeps = set(range(1, self._world.size)), _sleeps()
        for rank in running:
            self._world.send(rank, _End(outcome))
        while running:
            time.sleep(next(sleeps))
            running -= {rank for rank, message in self._world.poll() if isinstance(message, _End)}
            running -= self._world.dead_ranks
        self._world.flush()


def serve(world: World, local: LocalWorkers) -> object:
    """Pass the master's requests to this rank's workers until the job ends, and return its outcome."""
    sleeps, told = _sleeps(), False
    while MASTER not in world.dead_ranks:
        if local.stop.cause and not told:
            # The signal may have come to this rank alone, and the kill may follow too soon to wait for an answer.
            world.send(MASTER, local.stop.cause)
            local.pause()
            told = True
        for _, message in world.poll():
            if isinstance(message, _End):
                world.send(MASTER, _End(None))
                world.flush()
                return message.outcome
            if isinstance(message, _Pause):
                local.pause()
            else:
                local.send(*message)
        for reply in local.receive(next(sleeps)):
            world.send(MASTER, reply)
            sleeps = _sleeps()
    return MenndlError("The master's rank died. The same command resumes the run.")
