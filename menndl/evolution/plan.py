"""Turn a budget into a number of networks, their size and the length of their training."""

import math
from dataclasses import dataclass

from menndl.genome.designs import DESIGNS, at_width, reference_width
from menndl.genome.genes import Genome, Training
from menndl.genome.space import Problem
from menndl.settings import Settings
from menndl.store.trial import Schedule, Speed

_PAPER_POPULATION = 45
_PAPER_EPOCHS = 10
_FEWEST_NETWORKS = 4
# For a fixed time, a large network seen through this often beats a small one seen through more often.
_EPOCHS = 4
_MORE_EPOCHS_IF_AUGMENTED = 1.4
# Small data needs more passes to get enough steps.
_FEWEST_STEPS = 400
# Short of both of these, a reference network gains more from further training than an ensemble from another member.
_AMPLE_EPOCHS, _AMPLE_STEPS = 8, 200
# Sizes and lengths, over those of the reference training. Narrower layers than the smallest save little time.
_SMALLEST, _LARGEST, _LONGEST = 0.7, 16, 32
# The part of a longer training that goes to a larger network, as an exponent. The rest goes to more epochs.
_GROWTH = 0.8
# A child may outgrow the planned cost by this much.
_ROOM_TO_GROW = 2
# A network that is much cheaper than planned ends here, and hands back the rest of its time.
_MOST_EPOCHS_OVER_PLANNED = 3
_HEIR_SHARE = 1 / 3
# Scoring an image, over training on it.
_SCORING_COST = 1 / 3
# The fewest networks are not worth more than this share of the time in scoring.
_MOST_TIME_SCORING = 0.1
# Stopping early trades finished networks for candidates, and an ensemble needs its members first.
_NETWORKS_TO_STOP_EARLY, _ROUNDS_TO_STOP_EARLY = 24, 3


@dataclass(frozen=True)
class TimeLimit:
    """What a plan with a time limit also knows. `scored` counts the validation and test images."""

    seconds: float
    speed: Speed
    scored: int = 0


@dataclass(frozen=True)
class Plan:
    """`networks` is an estimate. `seconds` is one training's share of the time, if trainings run by the clock.

    With `heirs`, a network splits that share, and its `epochs`, with a child that goes on from its weights.
    """

    networks: int
    population: int
    macs: float
    largest_macs: float
    epochs: float
    images: int
    seconds: float | None = None
    heirs: bool = False
    stops_early: bool = False
    scoring_seconds: float = 0.0

    def schedule(self, genome: Genome, time_left: float | None, is_heir: bool = False) -> Schedule:
        steps = self.epochs * max(1, self.images // genome.training.batch_size)
        if self.seconds is None or time_left is None:
            return Schedule(max(1, round(steps)))
        # Whole shares of what is left, so that the last training ends at the deadline.
        shares = max(0.0, time_left) / self.seconds
        if is_heir:
            share = shares - max(0, math.floor(shares - _HEIR_SHARE / 2))
        else:
            share = shares / max(1, round(shares)) * (1 - _HEIR_SHARE * self.heirs)
        return Schedule(math.ceil(_MOST_EPOCHS_OVER_PLANNED * steps), share * self.seconds)


def usual_training(images: int) -> Training:
    batch_size = 128 if images >= 10_000 else 64 if images >= 1000 else 32
    return Training("muon", 1.0, 1.0, batch_size, label_smoothing=0.1, shift=0.0, flip=True, resize=False)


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
    time_limit: TimeLimit | None,
) -> Plan:
    """`images` is the size of the training split; `done` and `most` count networks."""
    limit, fast = problem.space.max_macs, settings.protocol == "fast"
    macs: float = min(problem.cost(probe_genomes(problem, images)[1]).macs, limit or math.inf)
    epochs = settings.epochs or _epochs(settings, images, _EPOCHS if fast else _PAPER_EPOCHS, _FEWEST_STEPS)
    networks, seconds, scoring_seconds, heirs, stops_early = most or math.inf, None, 0.0, False, False
    if time_limit:
        affordable_epochs = time_limit.seconds / (images * time_limit.speed.seconds(macs))
        rounds = math.ceil(affordable_epochs / epochs)
        if fast and settings.epochs is None:
            rounds, heirs = _rounds(settings, images, time_limit.scored, affordable_epochs, workers, networks - done)
            macs = min(_scaled(macs, affordable_epochs / epochs / rounds, time_limit.speed), limit or math.inf)
            seconds = time_limit.seconds / rounds
            epochs = seconds / (images * time_limit.speed.seconds(macs))
        scoring_seconds = _SCORING_COST * time_limit.scored * time_limit.speed.seconds(macs)
        networks = min(networks, done + workers * rounds * (1 + heirs))
        wide = rounds >= _ROUNDS_TO_STOP_EARLY and networks >= _NETWORKS_TO_STOP_EARLY
        stops_early = fast and settings.stop_early and most is None and wide
    population = settings.population or min(_PAPER_POPULATION, max(_FEWEST_NETWORKS, int(networks) // 3))
    # With no share of the time to keep to, a limit that the user set is the only one.
    largest = limit if limit and seconds is None else _ROOM_TO_GROW * macs
    return Plan(int(networks), population, macs, largest, epochs, images, seconds, heirs, stops_early, scoring_seconds)


def _rounds(
    settings: Settings, images: int, scored: int, affordable_epochs: float, workers: int, networks_left: float
) -> tuple[int, bool]:
    """How many trainings share a worker's time, and whether each is split with an heir."""
    scoring = _SCORING_COST * scored / images
    ample = affordable_epochs / (_epochs(settings, images, _AMPLE_EPOCHS, _AMPLE_STEPS) + scoring)
    longest = _LONGEST * _epochs(settings, images, _EPOCHS, _FEWEST_STEPS)
    # More time goes equally to more trainings and to longer ones.
    rounds = max(1, round(math.sqrt(ample)), round(affordable_epochs / longest))
    fewest = math.ceil(_FEWEST_NETWORKS / workers)
    if ample >= fewest:
        return max(rounds, fewest), False
    if fewest == 1 or fewest * scoring > _MOST_TIME_SCORING * affordable_epochs:
        return rounds, False
    heirs = settings.inherit != "never" and networks_left >= fewest * workers
    return max(rounds, math.ceil(fewest / (1 + heirs))), heirs


def _epochs(settings: Settings, images: int, fewest_epochs: int, fewest_steps: int) -> float:
    steps_in_epoch = max(1, images // usual_training(images).batch_size)
    augmented = settings.protocol == "fast" and settings.augment == "auto"
    return max(fewest_epochs, math.ceil(fewest_steps / steps_in_epoch)) * (
        _MORE_EPOCHS_IF_AUGMENTED if augmented else 1
    )


def _scaled(macs: float, length: float, speed: Speed) -> float:
    """The size for a training that is `length` times as long as the reference."""
    scaled = speed.macs(length**_GROWTH * speed.seconds(macs))
    return min(max(scaled, _SMALLEST * macs), _LARGEST * macs)
