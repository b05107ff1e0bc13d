"""Turn a budget into a number of networks, their size and the length of their training."""

import math
from dataclasses import dataclass

from menndl.genome.designs import DESIGNS, at_width, reference_width
from menndl.genome.genes import Genome, Training
from menndl.genome.space import Problem
from menndl.settings import PAPER_BATCH_SIZE, Settings
from menndl.trial import Schedule, Speed

_PAPER_POPULATION = 45
_SMALLEST_POPULATION = 4
_EPOCHS = 10
# Small data needs more passes to get enough steps.
_FEWEST_STEPS = 400
_LARGEST_OVER_REFERENCE = 16
# A network that is much cheaper than planned ends here, and hands back the rest of its time.
_MOST_EPOCHS_OVER_PLANNED = 3


@dataclass(frozen=True)
class Clocked:
    """What a plan with a time limit also knows."""

    seconds: float
    speed: Speed


@dataclass(frozen=True)
class Plan:
    """`networks` is an estimate. `seconds` is one training's share of the time, if trainings run by the clock."""

    networks: int
    population: int
    macs: float
    epochs: float
    images: int
    seconds: float | None = None

    def schedule(self, genome: Genome, time_left: float | None) -> Schedule:
        steps = self.epochs * max(1, self.images // genome.training.batch_size)
        if self.seconds is None or time_left is None:
            return Schedule(max(1, round(steps)))
        # Whole shares of what is left, so that the last training ends at the deadline.
        seconds = max(0.0, time_left) / max(1, round(time_left / self.seconds))
        return Schedule(math.ceil(_MOST_EPOCHS_OVER_PLANNED * steps), seconds)


def usual_training(images: int) -> Training:
    batch_size = 128 if images >= 10_000 else 64 if images >= 1000 else 32
    return Training("muon", 1.0, 1.0, batch_size, label_smoothing=0.1, shift=0.0, flip=True)


def probe_genomes(problem: Problem, images: int) -> tuple[Genome, Genome]:
    """A small network, and the one whose cost is the plan's unit."""
    width, training = reference_width(problem), usual_training(images)
    return at_width(DESIGNS[0], width // 2, training, problem), at_width(DESIGNS[0], width, training, problem)


def make_plan(
    settings: Settings,
    problem: Problem,
    images: int,
    workers: int,
    done: int,
    most: int | None,
    clocked: Clocked | None,
) -> Plan:
    """`images` is the size of the training split; `done` and `most` count networks."""
    reference = probe_genomes(problem, images)[1]
    macs: float = problem.cost(reference).macs
    batch_size = PAPER_BATCH_SIZE if settings.protocol == "paper" else reference.training.batch_size
    epochs = settings.epochs or max(_EPOCHS, math.ceil(_FEWEST_STEPS / max(1, images // batch_size)))
    networks, seconds = most or math.inf, None
    if clocked:
        rounds = clocked.seconds / (epochs * images * clocked.speed.seconds(macs))
        if settings.protocol == "fast" and settings.epochs is None:
            rounds, macs = _share_out(rounds, macs, clocked.speed)
            macs = min(macs, problem.space.max_macs or math.inf)
            seconds = clocked.seconds / rounds
            epochs = seconds / (images * clocked.speed.seconds(macs))
        networks = min(networks, done + workers * math.ceil(rounds))
    population = settings.population or min(_PAPER_POPULATION, max(_SMALLEST_POPULATION, int(networks) // 3))
    return Plan(int(networks), population, macs, epochs, images, seconds)


def _share_out(trainings: float, macs: float, speed: Speed) -> tuple[int, float]:
    """From how many reference trainings a worker has time for, to how many it will do and of what size.

    More time goes partly to more networks and partly to longer trainings, and a longer training partly to a larger
    network and partly to more epochs.
    """
    longest = _LARGEST_OVER_REFERENCE * 2
    rounds = max(1, round(math.sqrt(trainings)), round(trainings / longest))
    growth = (trainings / rounds) ** (2 / 3)
    scaled = speed.macs(growth * speed.seconds(macs))
    return rounds, min(max(scaled, macs * min(1, growth) / 2), macs * _LARGEST_OVER_REFERENCE)
