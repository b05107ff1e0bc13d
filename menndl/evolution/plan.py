"""Turn a budget into a number of networks, their size and the length of their training."""

import math
from dataclasses import dataclass

from menndl.genome.designs import DESIGNS, at_width, reference_width
from menndl.genome.genes import Genome, Training
from menndl.genome.space import Problem
from menndl.settings import Settings
from menndl.trial import Schedule, Speed

_PAPER_POPULATION = 45
_PAPER_EPOCHS = 10
_FEWEST_NETWORKS = 4
# For a fixed time, a large network seen through this often beats a small one seen through more often.
_EPOCHS = 4
_MORE_EPOCHS_IF_AUGMENTED = 1.4
# Small data needs more passes to get enough steps.
_FEWEST_STEPS = 400
# Sizes and lengths, over those of the reference training.
_SMALLEST, _LARGEST, _LONGEST = 0.1, 16, 32
# The part of a longer training that goes to a larger network, as an exponent. The rest goes to more epochs.
_GROWTH = 0.8
# A child may outgrow the planned cost by this much.
_ROOM_TO_GROW = 2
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
    largest_macs: float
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
    limit = problem.space.max_macs
    macs: float = min(problem.cost(reference).macs, limit or math.inf)
    epochs = settings.epochs or _usual_epochs(settings, max(1, images // reference.training.batch_size))
    networks, seconds = most or math.inf, None
    if clocked:
        rounds = clocked.seconds / (epochs * images * clocked.speed.seconds(macs))
        if settings.protocol == "fast" and settings.epochs is None:
            rounds, macs = _share_out(rounds, workers, macs, clocked.speed)
            macs = min(macs, limit or math.inf)
            seconds = clocked.seconds / rounds
            epochs = seconds / (images * clocked.speed.seconds(macs))
        networks = min(networks, done + workers * math.ceil(rounds))
    population = settings.population or min(_PAPER_POPULATION, max(_FEWEST_NETWORKS, int(networks) // 3))
    # With no share of the time to keep to, a limit that the user set is the only one.
    largest = limit if limit and seconds is None else _ROOM_TO_GROW * macs
    return Plan(int(networks), population, macs, largest, epochs, images, seconds)


def _usual_epochs(settings: Settings, steps_in_epoch: int) -> float:
    for_small_data = math.ceil(_FEWEST_STEPS / steps_in_epoch)
    if settings.protocol == "paper":
        return max(_PAPER_EPOCHS, for_small_data)
    return max(_EPOCHS, for_small_data) * (_MORE_EPOCHS_IF_AUGMENTED if settings.augment == "auto" else 1)


def _share_out(trainings: float, workers: int, macs: float, speed: Speed) -> tuple[int, float]:
    """From how many reference trainings a worker has time for, to how many it will do and of what size.

    More time goes equally to more trainings and to longer ones.
    """
    for_an_ensemble = math.ceil(min(_FEWEST_NETWORKS, 2 * trainings * workers) / workers)
    rounds = max(for_an_ensemble, round(math.sqrt(trainings)), round(trainings / _LONGEST))
    growth = (trainings / rounds) ** _GROWTH
    # Where the overhead is most of an image's time, a much smaller network would save little.
    scaled = max(speed.macs(growth * speed.seconds(macs)), macs * min(1, growth) / 2)
    return rounds, min(max(scaled, _SMALLEST * macs), _LARGEST * macs)
