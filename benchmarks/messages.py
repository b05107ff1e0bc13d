"""Measure what messages cost the master, on real MPI ranks whose trainers are stand-ins. Run it under mpiexec."""

import argparse
import statistics
import time
from pathlib import Path

from menndl.evolution.workers import Assignment, Reply
from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem, SearchSpace
from menndl.graph.graph import Cost
from menndl.runtime.ranks import MASTER, RankWorkers, serve
from menndl.runtime.slots import HANG_SECONDS, Slot
from menndl.runtime.world import join_world
from menndl.store.trial import Candidate, Schedule, Success, Trial
from menndl.support.signals import StopRequest


class SleepingTrainer:
    """One slot, in which a training is a wait of its schedule's seconds."""

    slots, on_gpus, hang_seconds = 1, False, HANG_SECONDS

    def __init__(self) -> None:
        self.stop, self.is_busy = StopRequest(), False

    def send(self, slot: int, request: Assignment) -> None:
        candidate, success = request.candidate, Success(0.9, 0.9, 7030, Cost(1, 1, 1), "0" * 16, loss=0.3)
        self._trial = Trial(candidate.id, "node", "cuda:0", candidate.schedule.seconds, success)
        self._ends_at, self.is_busy = time.monotonic() + self._trial.seconds, True

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        if seconds := max(0.0, min(timeout, self._ends_at - time.monotonic())) if self.is_busy else timeout:
            time.sleep(seconds)
        if self.is_busy and time.monotonic() >= self._ends_at:
            self.is_busy = False
            return [(0, self._trial)]
        return []


def measure(workers: RankWorkers, rounds: int, seconds: float) -> None:
    genome = CnnFamily(Problem((3, 32, 32), 10, SearchSpace()), 45_000).reference()
    request = Assignment(Path("run"), Candidate("a-000000", "search", genome, 0, Schedule(1, seconds), "a-000000"), 60)
    sending, receiving, delays = [], [], []
    for _ in range(rounds):
        began = time.process_time()
        for slot in range(workers.slots):
            workers.send(slot, request)
        sending.append((time.process_time() - began) / workers.slots)
        # The replies pile up, so that polling in vain is not counted.
        time.sleep(seconds + 0.2)
        began, count = time.process_time(), 0
        while count < workers.slots:
            count += len(workers.receive(1))
        receiving.append((time.process_time() - began) / workers.slots)
    sent_at = {}
    while len(delays) < rounds * workers.slots or sent_at:
        for slot in set(range(workers.slots)) - sent_at.keys() if len(delays) < rounds * workers.slots else ():
            sent_at[slot] = time.monotonic()
            workers.send(slot, request)
        delays += [(time.monotonic() - sent_at.pop(slot) - seconds) / 2 for slot, _ in workers.receive(1)]
    print(f"{workers.slots} ranks, medians of {rounds} rounds. The master's processor time for one message:")
    print(f"{1e6 * statistics.median(sending):.0f} µs to send, {1e6 * statistics.median(receiving):.0f} µs to receive.")
    print(f"A message is noticed after {1000 * statistics.mean(delays):.1f} ms on average.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one training")
    arguments, world, trainer = parser.parse_args(), join_world(), SleepingTrainer()
    if not world:
        parser.error("run it under mpiexec")
    world.gather(None)
    if world.rank != MASTER:
        serve(world, trainer)
        return
    workers = RankWorkers(world, trainer, [[Slot("cpu", 1)]] * world.size)
    measure(workers, arguments.rounds, arguments.seconds)
    assert not workers.end(None)


if __name__ == "__main__":
    main()
