"""Measure how fast this worker trains."""

import statistics
import time

import torch

from menndl.genome.genes import Genome
from menndl.training.step import Stepper
from menndl.training.workbench import Workbench
from menndl.trial import Speed

_WARM_UP_STEPS = 2
_SECONDS_EACH = 0.2


def measure_speed(bench: Workbench, small: Genome, large: Genome) -> Speed:
    """A straight line through the cost of an image in two networks."""
    (small_macs, small_seconds), (large_macs, large_seconds) = (_time(bench, genome) for genome in (small, large))
    proportional = large_seconds / large_macs
    slope = (large_seconds - small_seconds) / (large_macs - small_macs) if large_macs > small_macs else proportional
    # Noise, or a GPU that waits on kernel launches, can flatten the line to nothing.
    slope = min(max(slope, proportional / 10), proportional)
    return Speed(large_seconds - slope * large_macs, slope)


def _time(bench: Workbench, genome: Genome) -> tuple[int, float]:
    data = bench.data(seed=0)
    network = bench.fresh_network(genome, 0, data)
    stepper = Stepper(network, genome.training, data.source.device)
    positions = data.train[: genome.training.batch_size]
    indices, labels = data.source.indices(positions), torch.from_numpy(data.labels[positions]).to(data.source.device)
    timings: list[float] = []
    while sum(timings[_WARM_UP_STEPS:]) < _SECONDS_EACH:
        began = time.perf_counter()
        stepper(data.source.batch(indices), labels, 0.01).item()
        timings.append(time.perf_counter() - began)
    return network.description.cost().macs, statistics.median(timings[_WARM_UP_STEPS:]) / len(positions)
