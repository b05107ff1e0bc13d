"""The real master loop, search, journal and log, on simulated workers and a simulated clock.

The clock runs on by the processor time that the master takes, and jumps ahead when it waits. Messages are pickled.
"""

import argparse
import heapq
import math
import os
import pickle
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from random import Random

import psutil
from machine import processor
from threadpoolctl import threadpool_limits

from menndl.api.jobs import RunWriter
from menndl.evolution.plan import Planner, TimeLimit
from menndl.evolution.search import Search
from menndl.evolution.workers import Assignment, Reply
from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem
from menndl.graph.graph import Cost
from menndl.report.progress import Reporter
from menndl.settings import Settings
from menndl.store.claim import claiming
from menndl.store.history import History
from menndl.store.journal import Budget
from menndl.store.run import Run
from menndl.store.trial import Speed, Success, Trial
from menndl.support.signals import StopRequest

MEAN_SECONDS = 600
# Assumed, not simulated: a send or a receive in mpi4py, and the longest sleep of a polling rank.
MESSAGE_SECONDS, LATENCY_SECONDS = 60e-6, 0.02


class SimulatedWorkers:
    def __init__(self, slots: int, deadline: float, spread: float) -> None:
        self.slots, self.stop = slots, StopRequest()
        self._deadline, self._spread, self._rng = deadline, spread, Random(0)
        self._running: list[tuple[float, int, bytes]] = []
        self._offset = -time.process_time()
        self.busy_seconds, self.idle_seconds, self.results = 0.0, 0.0, 0
        self.marks = [(0, 0.0, 0)]

    def now(self) -> float:
        return time.process_time() + self._offset

    def send(self, slot: int, task: Assignment) -> None:
        pickle.dumps(task)
        began, uncharged = self.now() + LATENCY_SECONDS, time.process_time()
        genome = task.candidate.genome
        # As in a real run, a training that would overrun anneals early.
        seconds = MEAN_SECONDS * self._rng.lognormvariate(-(self._spread**2) / 2, self._spread)
        seconds = max(0.0, min(seconds, self._deadline - began))
        self.busy_seconds += seconds
        fitness = 0.8 - 0.02 * abs(genome.depth - 7) + self._rng.gauss(0, 0.02)
        success = Success(fitness, fitness, 7030, Cost(1, 1, 1), "0" * 16, loss=1 - fitness)
        trial = Trial(task.candidate.id, "node", "cuda:0", seconds, success)
        heapq.heappush(self._running, (began + seconds + LATENCY_SECONDS, slot, pickle.dumps(trial)))
        self._offset += MESSAGE_SECONDS - (time.process_time() - uncharged)

    def receive(self, timeout: float) -> list[tuple[int, Reply]]:
        waited = max(0.0, self._running[0][0] - self.now())
        self._offset, self.idle_seconds = self._offset + waited, self.idle_seconds + waited
        replies = []
        while self._running and self._running[0][0] <= self.now():
            _, slot, message = heapq.heappop(self._running)
            replies.append((slot, pickle.loads(message)))
            self._offset += MESSAGE_SECONDS
        self.results += len(replies)
        if self.results >= self.marks[-1][0] + 50_000:
            self.marks.append((self.results, self.now() - self.idle_seconds, psutil.Process().memory_info().rss))
        return replies


def simulate(slots: int, seconds: float, spread: float, protocol: str) -> SimulatedWorkers:
    settings = Settings(seed=0, protocol=protocol, epochs=10)
    genomes = CnnFamily(Problem((3, 32, 32), 10, settings.searched_space()), 45_000)
    plan = Planner(settings, genomes, 45_000, slots).plan(0, None, TimeLimit(seconds, Speed(MEAN_SECONDS / 450_000, 0)))
    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as log, redirect_stderr(log):
        run, workers = Run(Path(folder)), SimulatedWorkers(slots, seconds, spread)
        with claiming(run) as claim, threadpool_limits(1):
            writer = RunWriter(run, claim, workers, Reporter(quiet=False), clock=workers.now)
            with writer.master("search", Budget(seconds), 0) as master:
                master.run(Search(settings, genomes, plan, History(), None, slots), seconds)
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 48, 384, 3072, 27_648])
    parser.add_argument("--hours", type=float, default=6, help="27,648 workers train a million networks in six")
    parser.add_argument("--spread", type=float, default=0.6, help="the deviation of a training time's logarithm")
    parser.add_argument("--protocol", choices=("fast", "paper"), default="fast")
    arguments = parser.parse_args()
    print(f"{processor()}\n\n| Workers | Networks | Workers busy | Master busy | Master's ms a network |")
    print("|---|---|---|---|---|")
    for slots in arguments.workers:
        workers = simulate(slots, 3600 * arguments.hours, arguments.spread, arguments.protocol)
        wall = workers.now()
        working = wall - workers.idle_seconds
        shares = f"{math.floor(1e4 * workers.busy_seconds / (slots * wall)) / 100}% | {working / wall:.2%}"
        print(f"| {slots:,} | {workers.results:,} | {shares} | {1000 * working / workers.results:.2f} |", flush=True)
    print("\n| Results so far | Master's ms a result since the last row | Memory, MB |\n|---|---|---|")
    for (before, earlier, _), (results, working, memory) in zip(workers.marks, workers.marks[1:], strict=False):
        print(f"| {results:,} | {1000 * (working - earlier) / (results - before):.2f} | {memory / 1e6:.0f} |")


if __name__ == "__main__":
    main()
