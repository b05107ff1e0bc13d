"""Time menndl's training step beside a plain float32 PyTorch loop, on the same network, in turns.

The plain loop uses AdamW. menndl's step is timed with that and with Muon, which searches use, and which does more work.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
import torch
from machine import describe_machine
from torch import nn

from menndl.genome.expression import to_graph
from menndl.genome.genes import Gene, Genome, Training
from menndl.nn.network import Network
from menndl.runtime.local import KEEP_FREED_MEMORY
from menndl.task.inputs import Preprocessing
from menndl.training.acceleration import checked_acceleration
from menndl.training.examples import ImageSource
from menndl.training.step import Acceleration, TrainingStep

SHAPE, CLASSES, IMAGES, BATCH = (3, 32, 32), 10, 4096, 64
Step = Callable[[torch.Tensor], None]


def four_convolutions(width: int) -> Genome:
    layers: list[tuple[str, dict]] = []
    for position, channels in enumerate((width, width, 2 * width, 2 * width)):
        layers.append(("conv", {"channels": channels, "kernel": 3, "stride": 1}))
        layers += [("norm", {"norm": "batch"}), ("activation", {"activation": "relu"})]
        layers += [("pool", {"pooling": "max"})] * (position % 2)
    genes = tuple(Gene(position, *layer) for position, layer in enumerate(layers))
    return Genome(genes, "flatten", (), Training("adamw", 1, 1, BATCH, 0, 0, flip=False))


def plain_step(genome: Genome, pixels: np.ndarray, labels: torch.Tensor) -> Step:
    """PyTorch's defaults. Its data is normalised and on the device beforehand, and it never reads the loss."""
    network = Network(to_graph(genome, SHAPE, CLASSES)).to(labels.device)
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    images = ((torch.tensor(pixels).float() - 128) / 64).permute(0, 3, 1, 2).contiguous().to(labels.device)

    def step(indices: torch.Tensor) -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[indices]), labels[indices]).backward()
        optimiser.step()

    return step


def tuned_step(genome: Genome, pixels: np.ndarray, labels: torch.Tensor) -> Step:
    source = ImageSource(pixels, Preprocessing(SHAPE, (128,) * 3, (64,) * 3), labels.device)
    network = Network(to_graph(genome, SHAPE, CLASSES))
    update = TrainingStep(network, genome.training, labels.device, acceleration=as_a_worker(labels.device))

    def step(indices: torch.Tensor) -> None:
        update(source.batch(indices), partial(nn.functional.cross_entropy, target=labels[indices]), 1.0)

    return step


def muon_step(genome: Genome, pixels: np.ndarray, labels: torch.Tensor) -> Step:
    return tuned_step(replace(genome, training=replace(genome.training, optimiser="muon")), pixels, labels)


@cache
def as_a_worker(device: torch.device) -> Acceleration:
    acceleration = checked_acceleration(device) if device.type == "cuda" else Acceleration.PLAIN
    torch.backends.cudnn.benchmark = True
    return acceleration


@cache
def prepared(make: Callable[..., Step], width: int, device: torch.device) -> Step:
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES, *SHAPE[1:], SHAPE[0]), np.uint8)
    step = make(four_convolutions(width), pixels, torch.randint(CLASSES, (IMAGES,), device=device))
    for _ in range(3):
        step(torch.arange(BATCH, device=device))
    return step


def profile(width: int, device: torch.device) -> str:
    step = prepared(muon_step, width, device)
    with torch.profiler.profile() as profiler:
        for _ in range(20):
            step(torch.randint(IMAGES, (BATCH,), device=device))
    key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=key, row_limit=15)
    return f"20 steps with Muon, at the level {as_a_worker(device).name}:\n{table}"


def images_a_second(make: Callable[..., Step], width: int, device: torch.device, seconds: float) -> float:
    step = prepared(make, width, device)
    began, steps = time.perf_counter(), 0
    while steps == 0 or time.perf_counter() - began < seconds:
        step(torch.randint(IMAGES, (BATCH,), device=device))
        steps += 1
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return steps * BATCH / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="a worker has one by default")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each side of each round")
    parser.add_argument("--profile", action="store_true", help="also list the operations that take the most time")
    arguments = parser.parse_args()
    device = arguments.device
    start_process = partial(get_context("spawn").Pool, 1, torch.set_num_threads, (arguments.threads,))
    plain_process = start_process()
    # A worker's allocator settings are part of the tuned path, and are read when a process starts.
    os.environ.update(KEEP_FREED_MEMORY)
    sides = ((plain_process, plain_step), (worker := start_process(), tuned_step), (worker, muon_step))

    print(f"{describe_machine(device)}; {arguments.threads} thread(s)\n")
    print("| Width | Plain, images/s | menndl, images/s | Speed-up | Range over rounds | With Muon |")
    print("|---|---|---|---|---|---|")
    for width in (16, 32, 64):
        # The first round only warms up.
        _, *rounds = (
            [process.apply(images_a_second, (make, width, device, arguments.seconds)) for process, make in sides]
            for _ in range(arguments.rounds + 1)
        )
        plain, tuned, muon = (statistics.median(side) for side in zip(*rounds, strict=True))
        ratios = [fast / slow for slow, fast, _ in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        speed_ups = f"{statistics.median(ratios):.2f}× | {spread} | {muon / plain:.2f}×"
        print(f"| {width} | {plain:,.0f} | {tuned:,.0f} | {speed_ups} |", flush=True)
    if arguments.profile:
        print(worker.apply(profile, (64, device)))


if __name__ == "__main__":
    main()
