"""Time training steps on two threads, alone and beside busy processes, for several lengths of OpenMP's spinning."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context

import torch
from machine import processor

from menndl.genome.cnn import CnnFamily
from menndl.genome.space import Problem, SearchSpace
from menndl.nn.network import Network
from menndl.runtime.local import KEEP_FREED_MEMORY
from menndl.training.step import TrainingStep

SHAPES, THREADS = ((1, 8, 8), (3, 32, 32)), 2


@cache
def prepared(shape: tuple[int, int, int]) -> Callable[[], object]:
    genomes = CnnFamily(Problem(shape, 10, SearchSpace()), 5000)
    genome = genomes.reference()
    step = TrainingStep(Network(genomes.express(genome)), genome.training, torch.device("cpu"))
    images = torch.randn(genome.training.batch_size, *shape).contiguous(memory_format=torch.channels_last)
    loss_of = partial(torch.nn.functional.cross_entropy, target=torch.randint(10, (len(images),)))
    step(images, loss_of, 0.1)
    return partial(step, images, loss_of, 0.1)


def steps_a_second(shape: tuple[int, int, int], seconds: float) -> float:
    step, began, steps = prepared(shape), time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    return steps / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", nargs="+", default=["0", "3000", "10000", "30000", "300000"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each cell of each round")
    arguments = parser.parse_args()
    processes = {}
    for spins in arguments.spins:
        # OpenMP reads its settings when a process starts.
        os.environ.update(KEEP_FREED_MEMORY, OMP_NUM_THREADS=str(THREADS), GOMP_SPINCOUNT=spins)
        processes[spins] = get_context("spawn").Pool(1)
    print(f"{processor()}\n\n| Busy processes | Spins | Steps a second, 8×8 | 32×32 |\n|---|---|---|---|")
    for rivals in (0, THREADS):
        rates = {(spins, shape): [] for spins in processes for shape in SHAPES}
        with ExitStack() as running:
            for _ in range(rivals):
                rival = running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                running.callback(rival.kill)
            for _ in range(arguments.rounds):
                for (spins, shape), measured in rates.items():
                    measured.append(processes[spins].apply(steps_a_second, (shape, arguments.seconds)))
        for spins in processes:
            small, large = (statistics.median(rates[spins, shape]) for shape in SHAPES)
            print(f"| {rivals} | {int(spins):,} | {small:.1f} | {large:.1f} |", flush=True)


if __name__ == "__main__":
    main()
