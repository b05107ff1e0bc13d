"""Turn a budget into a number of networks, their size and the length of their training.

The unit is the reference network. One of W workers has time for A epochs of it. A usual training is U epochs, an ample
one is P, and scoring a network costs as much as S. A training of length L, in usual trainings, gets the network whose
step takes this many times the reference's:

    size(L) = L^0.8 up to L = 4, and from there on it grows as L^g, where g = log10(images) / 10 - 0.06

So g is 0.4 for 40,000 images and 0.54 for a million. The rest of the length goes to more epochs.

A short budget has one phase, of max(1, sqrt(A / (P + S))) trainings on each worker, and four networks or more in all.
If the four would be less than ample, or less than twice that with augmentation, two are trained, and each hands the
last third of its time to an heir.

A long budget explores for 0.35 of its time. If that holds E = 0.35 A W / (U + S) usual trainings, and E is 96 or more,
it trains sqrt(24 E) networks, but at least eight to a worker if those can be of usual length. They cost at most a
sixteenth of a finalist. The rest of the time goes to four to eight finalists, or one to a worker if that is more.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from menndl.errors import MenndlError
from menndl.genome.interface import GenomeFamily
from menndl.settings import Settings
from menndl.store.trial import Schedule, Speed

_PAPER_POPULATION, _PAPER_EPOCHS = 45, 10
# U and P, as the fewest epochs and the fewest steps. Augmentation slows learning, so it lengthens both.
_USUAL, _AMPLE, _LONGER_IF_AUGMENTED = (4, 400), (8, 200), 1.4
# Scoring an image costs this share of training on it. Four networks are not worth over a tenth of the time in scoring.
_SCORING_COST, _MOST_TIME_SCORING = 1 / 3, 0.1
_FEWEST_NETWORKS, _HEIR_SHARE = 4, 1 / 3
# With augmentation a network keeps gaining for longer, so two long lineages stay ahead of four short trainings.
_HEIRS_LONGER_IF_AUGMENTED = 2
# size(L), and its floor as a share of the reference's multiply-adds: narrower layers save little time.
_EARLY_GROWTH, _GROWTH_SLOWS_AT, _SMALLEST = 0.8, 4, 0.7
# Exploring: its share of the time, the least E that is worth it, the factor under the root, and a network's cost.
_EXPLORING_SHARE, _FEWEST_EXPLORED, _EXPLORED_FACTOR, _EXPLORING_COST = 0.35, 96, 24, 1 / 16
_FEWEST_ROUNDS, _WANTED_ROUNDS, _WANTED_FINALISTS = 2, 8, 8
# With the predictor, the population is only the founders. It learns little from fewer, so they are tried first.
_PREDICTOR_POPULATION = 12
# A child may cost twice the plan. One that is far cheaper ends at three times the planned epochs.
_MOST_MACS_OVER_PLANNED, _MOST_EPOCHS_OVER_PLANNED = 2, 3
# Stopping early trades finished networks for candidates, and an ensemble needs its members first.
_NETWORKS_TO_STOP_EARLY, _TRAININGS_TO_STOP_EARLY = 24, 3
# Mirror images are averaged over while scoring them all takes at most this share of a training.
_MOST_TIME_ON_VIEWS = 0.12
_WANTED_STEPS = 1000


@dataclass(frozen=True)
class TimeLimit:
    """The seconds left and `spent`, a worker's speed, and the number of validation and test images to score."""

    seconds: float
    speed: Speed
    scored: int = 0
    spent: float = 0.0


@dataclass(frozen=True)
class Plan:
    """What to train. `networks` is an estimate, and `seconds` is one training's share if trainings run by the clock.

    With `heirs`, a network splits that share, and its `epochs`, with a child that goes on from its weights.
    With `finals`, this is the phase that explores, and the last `finals_seconds` belong to that second plan.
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
    speed: Speed | None = None
    finals: "Plan | None" = None
    finals_seconds: float = 0.0
    refits: bool = False

    @property
    def affordable_views(self) -> int:
        """The most mirror images that a network has time to be scored on. Exploring needs none."""
        seconds = 0 if self.finals else _MOST_TIME_ON_VIEWS * (self.seconds or 0)
        return next((views for views in (4, 2) if 0 < views * self.scoring_seconds <= seconds), 1)

    def schedule(self, batch_size: int, time_left: float | None, is_heir: bool = False) -> Schedule:
        steps = self.epochs * max(1, self.images // batch_size)
        if self.seconds is None or time_left is None:
            return Schedule(max(1, round(steps)))
        # Whole shares of what is left, so that the last training ends at the deadline.
        shares = max(0.0, time_left - self.finals_seconds) / self.seconds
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
        largest, thirds = (_PREDICTOR_POPULATION, 2) if settings.uses_predictor else (_PAPER_POPULATION, 1)
        population = settings.population or min(largest, max(_FEWEST_NETWORKS, thirds * plan.networks // 3))
        return replace(plan, population=population)

    def usual_macs(self) -> float:
        """Count the multiply-adds of one usual training, which is what a budget in networks stands for."""
        plan = self.plan(0, 1, None)
        return plan.macs * plan.epochs * self.images / _SCORING_COST

    def shortage(self, time_limit: TimeLimit) -> float:
        """Say how many times too few steps the reference network would get, as one of the fewest networks."""
        reference = self.genomes.reference()
        step = self.genomes.batch_size(reference) * time_limit.speed.seconds(
            self.genomes.express(reference).cost().macs
        )
        return (
            _WANTED_STEPS * step * math.ceil(_FEWEST_NETWORKS / self.workers) / (time_limit.seconds + time_limit.spent)
        )

    def expected_bytes(self, plan: Plan, done: int, scored: int) -> int:
        """Estimate the size of the network files that the plan has yet to write: their weights and their logits."""
        genome = self.genomes.reference()
        # The design may not shrink to the user's limits, where another genome would.
        with suppress(MenndlError):
            genome = next(self.genomes.limited_to(plan.largest_macs).designs(plan.macs, plan.epochs, False))
        graph = self.genomes.express(genome)
        values = graph.cost().parameters + scored * graph.footprints()[graph.nodes[-1].name].shape[0]
        return 4 * values * (plan.networks - done) + (self.expected_bytes(plan.finals, 0, scored) if plan.finals else 0)

    def _within(self, time_limit: TimeLimit, plan: Plan, done: int, most: int | None) -> Plan:
        settings, speed, fast = self.settings, time_limit.speed, self.settings.protocol == "fast"
        epoch_seconds, scoring = self.images * speed.seconds(plan.macs), _SCORING_COST * time_limit.scored / self.images
        trainings = math.ceil(time_limit.seconds / epoch_seconds / plan.epochs)
        explorable = (
            _EXPLORING_SHARE * (time_limit.seconds + time_limit.spent) / epoch_seconds / (plan.epochs + scoring)
        )
        long_enough = explorable >= _FEWEST_ROUNDS and explorable * self.workers >= _FEWEST_EXPLORED
        if settings.may_have_finals and most is None and long_enough:
            plan, trainings = self._with_finals(plan, time_limit, explorable)
        elif fast and settings.epochs is None:
            trainings, heirs = self._trainings(time_limit.seconds / epoch_seconds, scoring, (most or math.inf) - done)
            plan = replace(self._timed(plan, time_limit.seconds / trainings, time_limit), heirs=heirs)
        networks = done + self.workers * trainings * (1 + plan.heirs)
        wide = trainings >= _TRAININGS_TO_STOP_EARLY and networks >= _NETWORKS_TO_STOP_EARLY
        return replace(
            plan,
            networks=min(networks, most or networks),
            speed=speed,
            stops_early=fast and settings.stop_early and most is None and wide,
            scoring_seconds=_SCORING_COST * time_limit.scored * speed.seconds(plan.macs),
        )

    def _timed(self, usual: Plan, seconds: float, time_limit: TimeLimit, most_macs: float = math.inf) -> Plan:
        """Turn the usual training into one of this many seconds, with the size that suits its length."""
        speed = time_limit.speed
        length = seconds / (usual.epochs * self.images * speed.seconds(usual.macs))
        late_growth = math.log10(self.images) / 10 - 0.06
        size = min(length, _GROWTH_SLOWS_AT) ** _EARLY_GROWTH * max(1, length / _GROWTH_SLOWS_AT) ** late_growth
        macs = max(speed.macs(size * speed.seconds(usual.macs)), _SMALLEST * usual.macs)
        macs = min(macs, most_macs, self.settings.space.max_macs or math.inf)
        epochs, largest = seconds / (self.images * speed.seconds(macs)), _MOST_MACS_OVER_PLANNED * macs
        scoring = _SCORING_COST * time_limit.scored * speed.seconds(macs)
        return replace(usual, macs=macs, largest_macs=largest, epochs=epochs, seconds=seconds, scoring_seconds=scoring)

    def _with_finals(self, usual: Plan, time_limit: TimeLimit, explorable: float) -> tuple[Plan, int]:
        """Plan both phases from the whole budget, so that a resume keeps to them. Also return the rounds to explore."""
        workers, total = self.workers, time_limit.seconds + time_limit.spent
        for_exploring, for_finals = _EXPLORING_SHARE * total, (1 - _EXPLORING_SHARE) * total
        reserved = min(time_limit.seconds, for_finals)

        ample = for_finals / (self._epochs(*_AMPLE) * self.images * time_limit.speed.seconds(usual.macs))
        fewest, most = math.ceil(_FEWEST_NETWORKS / workers), math.ceil(_WANTED_FINALISTS / workers)
        final_rounds = max(1, round(min(max(round(math.sqrt(ample)), fewest), most) * reserved / for_finals))
        finals = replace(self._timed(usual, reserved / final_rounds, time_limit), networks=workers * final_rounds)

        networks = math.sqrt(_EXPLORED_FACTOR * explorable * workers)
        rounds = max(round(networks / workers), min(_WANTED_ROUNDS, int(explorable)))
        cheap = max(_SMALLEST * usual.macs, _EXPLORING_COST * finals.macs)
        exploring = self._timed(usual, for_exploring / rounds, time_limit, cheap)
        rounds_left = round(rounds * (time_limit.seconds - reserved) / for_exploring)
        return replace(exploring, finals=finals, finals_seconds=reserved), rounds_left

    def _trainings(self, affordable_epochs: float, scoring: float, networks_left: float) -> tuple[int, bool]:
        """Decide how many trainings share a worker's time, and whether each is split with an heir."""
        ample = affordable_epochs / (self._epochs(*_AMPLE) + scoring)
        trainings = max(1, round(math.sqrt(ample)))
        fewest = math.ceil(_FEWEST_NETWORKS / self.workers)
        heirs = self.settings.inherit != "never" and networks_left >= fewest * self.workers
        divisible = fewest > 1 and fewest * scoring <= _MOST_TIME_SCORING * affordable_epochs
        longer = divisible and heirs and self.settings.augment == "auto"
        if ample >= fewest * (_HEIRS_LONGER_IF_AUGMENTED if longer else 1):
            return max(trainings, fewest), False
        if not divisible:
            return trainings, False
        return math.ceil(fewest / (1 + heirs)), heirs

    def _epochs(self, fewest_epochs: int, fewest_steps: int) -> float:
        steps_in_epoch = max(1, self.images // self.genomes.batch_size(self.genomes.reference()))
        augmented = self.settings.protocol == "fast" and self.settings.augment == "auto"
        return max(fewest_epochs, math.ceil(fewest_steps / steps_in_epoch)) * (_LONGER_IF_AUGMENTED if augmented else 1)
