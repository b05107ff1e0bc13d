"""Turn a budget into a number of networks, their size and the length of their training.

The unit is the reference network. One worker has time for A epochs of it. A usual training is U epochs, an ample one
is P, and scoring a network costs as much as S. Then, for each worker:

    trainings = max(1, sqrt(A / (P + S)), A / (32 U)), and enough that all workers together train four networks
    length    = A / (trainings U), in usual trainings
    size      = the network whose step takes length^0.8 times the reference's, from 0.7 to 16 times its cost

So more time goes equally to more trainings and to longer ones, and a longer one goes mostly to a larger network.
If the four would be less than ample, two are trained, and each hands the last third of its time to an heir.
"""

import math
from dataclasses import dataclass, replace

from menndl.genome.interface import GenomeFamily
from menndl.settings import Settings
from menndl.store.trial import Schedule, Speed

_PAPER_POPULATION, _PAPER_EPOCHS = 45, 10
# U and P, as the fewest epochs and the fewest steps. Augmentation slows learning, so it lengthens both.
_USUAL, _AMPLE, _LONGER_IF_AUGMENTED = (4, 400), (8, 200), 1.4
# Scoring an image costs this share of training on it. Four networks are not worth over a tenth of the time in scoring.
_SCORING_COST, _MOST_TIME_SCORING = 1 / 3, 0.1
_FEWEST_NETWORKS, _HEIR_SHARE = 4, 1 / 3
_LONGEST, _GROWTH_EXPONENT, _SMALLEST, _LARGEST = 32, 0.8, 0.7, 16
# A child may cost twice the plan. One that is far cheaper ends at three times the planned epochs.
_MOST_MACS_OVER_PLANNED, _MOST_EPOCHS_OVER_PLANNED = 2, 3
# Stopping early trades finished networks for candidates, and an ensemble needs its members first.
_NETWORKS_TO_STOP_EARLY, _TRAININGS_TO_STOP_EARLY = 24, 3


@dataclass(frozen=True)
class TimeLimit:
    """The seconds left, a worker's measured speed, and the number of validation and test images to score."""

    seconds: float
    speed: Speed
    scored: int = 0


@dataclass(frozen=True)
class Plan:
    """What to train. `networks` is an estimate, and `seconds` is one training's share if trainings run by the clock.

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

    def schedule(self, batch_size: int, time_left: float | None, is_heir: bool = False) -> Schedule:
        steps = self.epochs * max(1, self.images // batch_size)
        if self.seconds is None or time_left is None:
            return Schedule(max(1, round(steps)))
        # Whole shares of what is left, so that the last training ends at the deadline.
        shares = max(0.0, time_left) / self.seconds
        if is_heir:
            share = shares - max(0, math.floor(shares - _HEIR_SHARE / 2))
        else:
            share = shares / max(1, round(shares)) * (1 - _HEIR_SHARE * self.heirs)
        return Schedule(math.ceil(_MOST_EPOCHS_OVER_PLANNED * steps), share * self.seconds)


@dataclass(frozen=True)
class Planner:
    """Make plans for one search. `images` is the size of its training split."""

    settings: Settings
    genomes: GenomeFamily
    images: int
    workers: int

    def plan(self, done: int, most: int | None, time_limit: TimeLimit | None) -> Plan:
        """Plan the rest of a search that has trained `done` networks, and may train `most`."""
        settings, fast = self.settings, self.settings.protocol == "fast"
        reference, limit = self.genomes.express(self.genomes.reference()).cost().macs, settings.space.max_macs
        macs = min(reference, limit or math.inf)
        epochs = settings.epochs or self._epochs(_USUAL[0] if fast else _PAPER_EPOCHS, _USUAL[1])
        # With no share of the time to keep to, a limit that the user set is the only one.
        plan = Plan(most or 0, 0, macs, limit or _MOST_MACS_OVER_PLANNED * macs, epochs, self.images)
        if time_limit:
            plan = self._within(time_limit, plan, done, most)
        population = settings.population or min(_PAPER_POPULATION, max(_FEWEST_NETWORKS, plan.networks // 3))
        return replace(plan, population=population)

    def _within(self, time_limit: TimeLimit, plan: Plan, done: int, most: int | None) -> Plan:
        settings, speed, fast = self.settings, time_limit.speed, self.settings.protocol == "fast"
        affordable_epochs = time_limit.seconds / (self.images * speed.seconds(plan.macs))
        trainings = math.ceil(affordable_epochs / plan.epochs)
        if fast and settings.epochs is None:
            trainings, heirs = self._trainings(affordable_epochs, time_limit.scored, (most or math.inf) - done)
            scaled = speed.macs(
                (affordable_epochs / plan.epochs / trainings) ** _GROWTH_EXPONENT * speed.seconds(plan.macs)
            )
            macs = min(max(scaled, _SMALLEST * plan.macs), _LARGEST * plan.macs, settings.space.max_macs or math.inf)
            seconds = time_limit.seconds / trainings
            epochs, largest = seconds / (self.images * speed.seconds(macs)), _MOST_MACS_OVER_PLANNED * macs
            plan = replace(plan, macs=macs, largest_macs=largest, epochs=epochs, seconds=seconds, heirs=heirs)
        networks = done + self.workers * trainings * (1 + plan.heirs)
        wide = trainings >= _TRAININGS_TO_STOP_EARLY and networks >= _NETWORKS_TO_STOP_EARLY
        return replace(
            plan,
            networks=min(networks, most or networks),
            stops_early=fast and settings.stop_early and most is None and wide,
            scoring_seconds=_SCORING_COST * time_limit.scored * speed.seconds(plan.macs),
        )

    def _trainings(self, affordable_epochs: float, scored: int, networks_left: float) -> tuple[int, bool]:
        """Decide how many trainings share a worker's time, and whether each is split with an heir."""
        scoring = _SCORING_COST * scored / self.images
        ample = affordable_epochs / (self._epochs(*_AMPLE) + scoring)
        trainings = max(1, round(math.sqrt(ample)), round(affordable_epochs / (_LONGEST * self._epochs(*_USUAL))))
        fewest = math.ceil(_FEWEST_NETWORKS / self.workers)
        if ample >= fewest:
            return max(trainings, fewest), False
        if fewest == 1 or fewest * scoring > _MOST_TIME_SCORING * affordable_epochs:
            return trainings, False
        heirs = self.settings.inherit != "never" and networks_left >= fewest * self.workers
        return max(trainings, math.ceil(fewest / (1 + heirs))), heirs

    def _epochs(self, fewest_epochs: int, fewest_steps: int) -> float:
        steps_in_epoch = max(1, self.images // self.genomes.batch_size(self.genomes.reference()))
        augmented = self.settings.protocol == "fast" and self.settings.augment == "auto"
        return max(fewest_epochs, math.ceil(fewest_steps / steps_in_epoch)) * (_LONGER_IF_AUGMENTED if augmented else 1)
