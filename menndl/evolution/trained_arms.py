"""What the arms that train by gradient descent share: breeding new genomes, and promoting the best to higher rungs."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from random import Random
from typing import NamedTuple

from menndl.evolution.arms import Arm, Shared, Slice, Work
from menndl.evolution.breeding import Breeder, Offspring
from menndl.evolution.plan import affordable_views, is_like
from menndl.evolution.policy import Bags, Breeding, Lengths, Promotions, Timing
from menndl.evolution.predictor import ScoreModel
from menndl.genome.interface import Breedable, Genome, Training
from menndl.store.history import History
from menndl.store.plan import Trainings
from menndl.store.trial import BAG_FOLDS, Candidate, Schedule, Speed, Start, Success, Trial

_WORST_RANK = (True, math.inf)


class _Origin(NamedTuple):
    """The founder that a genome descends from, and its place among the designs if it is one of them."""

    id: str
    design: int | None
    genome: Genome


@dataclass(frozen=True)
class _Result:
    """A trained network. `epochs` include those of the networks that it went on from."""

    candidate: Candidate
    success: Success
    epochs: float

    @property
    def rank(self) -> tuple[bool, float]:
        # A loss on every labelled example is worth more than a lucky one on a few.
        return not self.success.out_of_fold, self.success.comparable_loss


class Promotion(NamedTuple):
    """A genome for a higher rung, the network that earned it its place, and the weights that it starts from."""

    parent: str
    genome: Genome
    start: Start | None


class TrainedArm(Arm):
    """Breed one family of genomes. A subclass says how large a network suits a length of training.

    Args:
        name: The arm's name in the portfolio.
        shared: What all the arms have in common.
        plan: The first plan, which fixes the size of the population.
        speed: A worker's speed as far as it is known before the arm has trained anything.
        history: The run so far.
        imported: Genomes of an earlier run, to be tried first.
    """

    # Scoring an example takes this share of learning from it, until that has been measured.
    _usual_scoring_cost = Lengths.SCORING_COST

    def __init__(
        self,
        name: str,
        shared: Shared,
        plan: Trainings,
        speed: Speed,
        history: History,
        imported: Sequence[Genome] = (),
    ) -> None:
        super().__init__(name, shared)
        self.exhausted = False
        self._settings, self._images = shared.settings, plan.images
        self._breeder = Breeder(self._settings, self._genomes, plan, shared.plan.workers, imported)
        self._followed: Trainings | None = None
        self._first_speed = speed
        self._slowness: deque[float] = deque(maxlen=Timing.TIMINGS)
        self._scoring_costs: deque[float] = deque(maxlen=Timing.TIMINGS)
        self._generation = 0
        self._lineages, self._weightless = history.inherited_lineages(), history.weightless
        # Beside a digest of its genome, these are all that stays in memory of most finished networks.
        self._cumulative_steps: dict[str, int] = {}
        self._origins: dict[str, _Origin] = {}
        self._untested_macs: dict[str, int] = {}
        # The best new genomes, and by the id of each that has been promoted, its promotions from the first on.
        self._leaders: list[_Result] = []
        self._promotions: dict[str, list[_Result]] = {}
        self._first_of_line: dict[str, str] = {}
        self._promoted_on_rung: dict[int | None, int] = {}
        self.has_stalled = False

    @property
    def _genomes(self) -> Breedable:
        raise NotImplementedError

    def _sized_for(self, seconds: float, scoring: float) -> Trainings:
        """Plan a training of these seconds, whose `scoring` takes as long as learning from that many examples."""
        raise NotImplementedError

    def _shortest_training(self) -> tuple[float, float]:
        """Give the multiply-adds of the smallest network, and the fewest examples from which it learns something."""
        raise NotImplementedError

    def _announce(self, plan: Trainings, genome: Genome) -> None:
        """Put a kind of training into the search's plan."""
        raise NotImplementedError

    def ample_seconds(self) -> float:
        """Give the time from which on a second network gains about as much as a longer training."""
        raise NotImplementedError

    def _ample_seconds_at(self, most_macs: float) -> float:
        """Give the time of an ample training of the usual network, or of a cheaper one with `most_macs`."""
        raise NotImplementedError

    def _is_ready(self, genome: Genome) -> bool:
        """Tell whether a genome's pretrained weights are in the run, and have them fetched if not."""
        return True

    @property
    def model(self) -> ScoreModel | None:
        """The predictor's model, once it has enough results."""
        return self._breeder.predictor.model

    @property
    def speed(self) -> Speed:
        return self._first_speed.slower(statistics.median(self._slowness or [1.0]))

    def least_seconds(self) -> float:
        macs, examples = self._shortest_training()
        scoring = self._scoring_seconds(macs, self._shared.scored(Slice(0, is_top=False)))
        learning = max(examples * self.speed.seconds(macs), Lengths.TRAINING_OVER_SCORING * scoring)
        return max(learning + scoring, Lengths.FEWEST_SECONDS)

    def least_breeding_seconds(self) -> float:
        """Give the time in which a child can be judged. It is about as large as its parents, and not as a promotion."""
        macs = self._macs_of(self._leaders[0]) if self._leaders else math.inf
        folds, least = self._folds_for(math.inf), self.least_seconds()
        if folds > 1:
            # So few validation examples could not tell children apart, so each gets enough time to be a bag.
            least *= Bags.TRIALS_IN_A_FOLD * Timing.NOISE
        return folds * max(self._ample_seconds_at(macs), least)

    def least_testing_seconds(self) -> float:
        return self._scoring_seconds(self._shortest_training()[0], self._shared.tested)

    def least_whole_seconds(self) -> float:
        """Give the time of the shortest training with all its scoring, if that is the only one."""
        macs, examples = self._shortest_training()
        scored = self._shared.validated + self._shared.tested
        return examples * self.speed.seconds(macs) + self._scoring_seconds(macs, scored)

    def least_promotion_seconds(self, is_top: bool) -> float:
        """Give the least time in which a promotion can gain. Starting again at the full rate first undoes some work."""
        if not self._leaders:
            return 0.0
        macs = self._macs_of_best
        had = min(self.epochs_of_best, Promotions.MOST_EPOCHS_TO_GO_ON) * self._images * self.speed.seconds(macs)
        scoring = self._scoring_seconds(macs, self._shared.scored(Slice(0, promotes=True, is_top=is_top)))
        return Promotions.LEAST_FURTHER_TRAINING * had + scoring

    def testing_seconds(self, network_ids: Collection[str]) -> float:
        untested = (self._untested_macs[name] for name in network_ids if name in self._untested_macs)
        return sum(self._scoring_seconds(macs, self._shared.tested) for macs in untested)

    def goes_on_from(self, own: Slice) -> str | None:
        """Name the network whose weights a promotion of this length would start from."""
        plan, folds = self._plan_for(own)
        promotion = self._promotion(own, plan, folds)
        return promotion.start.network if promotion and promotion.start else None

    def work_for(self, own: Slice) -> Work | None:
        plan, folds = self._plan_for(own)
        promotion = self._promotion(own, plan, folds) if own.promotes else None
        if promotion:
            candidate = self._promoted(promotion, own, plan)
        else:
            candidate = self._newcomer(plan, self._schedule(plan, own))
        if candidate is None:
            return None
        self._announce(plan, candidate.genome)
        refit = self._shared.refits and own.is_top
        candidate = replace(candidate, rung=own.rung, workers=own.workers, folds=folds, refit=refit)
        return Work(candidate, own.seconds * own.workers)

    def born(self, candidate: Candidate) -> None:
        super().born(candidate)
        parent = next(iter(candidate.parents), "")
        if candidate.finalist:
            self._first_of_line[candidate.id] = self._first_of_line.get(parent, parent)
            self._promoted_on_rung[candidate.rung] = self._promoted_on_rung.get(candidate.rung, 0) + 1
        else:
            self._breeder.born(candidate.id, candidate.genome, candidate.design)
            if self._settings.may_have_rungs:
                own = _Origin(candidate.id, candidate.design, candidate.genome)
                self._origins[candidate.id] = self._origins.get(parent, own)
        if candidate.start:
            self._lineages.setdefault(candidate.id, candidate.training_id)
        self._generation = max(self._generation, candidate.generation)

    def learn(self, candidate: Candidate, trial: Trial, speed: float | None) -> None:
        super().learn(candidate, trial, speed)
        success = trial.outcome if isinstance(trial.outcome, Success) else None
        if not candidate.finalist:
            self._breeder.report(candidate, success, trial.seconds)
        if not success:
            return
        self._cumulative_steps[trial.id] = success.cumulative_steps
        if candidate.schedule.skips_test_set:
            self._untested_macs[trial.id] = success.cost.macs
        if success.pace and speed and success.pace.learning > 0:
            expected = self._first_speed.seconds(self._genomes.express(candidate.genome).cost().macs)
            self._slowness.append(speed * success.pace.learning / expected)
            self._scoring_costs.append(success.pace.scoring / success.pace.learning)
        if self._settings.may_have_rungs and not candidate.teachers:
            self._rank(candidate, success)

    def _rank(self, candidate: Candidate, success: Success) -> None:
        epochs = success.cumulative_steps * self._genomes.batch_size(candidate.genome) / self._images
        result = _Result(candidate, success, epochs)
        if not candidate.finalist:
            self._leaders = sorted([*self._leaders, result], key=self._rank_of_line)[: 2 * Breeding.LEADERS]
            return
        first = self._first_of_line[candidate.id]
        if before := self._latest_of_line(first):
            self.has_stalled = result.rank >= before.rank and epochs >= Promotions.EPOCHS_TO_STALL
        self._promotions.setdefault(first, []).append(result)
        self._leaders.sort(key=self._rank_of_line)

    def _rank_of_line(self, first: _Result) -> tuple[bool, float]:
        return min(each.rank for each in (first, *self._promotions.get(first.candidate.id, ())))

    def _latest_of_line(self, first: str) -> _Result | None:
        line = self._promotions.get(first) or [each for each in self._leaders if each.candidate.id == first]
        return line[-1] if line else None

    @property
    def _latest_of_best(self) -> _Result | None:
        return self._latest_of_line(self._leaders[0].candidate.id) if self._leaders else None

    @property
    def epochs_of_best(self) -> float:
        """The epochs that the best genome's latest network has had, with those of the networks it went on from."""
        return self._latest_of_best.epochs if self._latest_of_best else 0.0

    @property
    def _macs_of_best(self) -> float:
        """The cost of the best genome's latest network, or infinity before any has been trained."""
        return self._macs_of(self._latest_of_best) if self._latest_of_best else math.inf

    def _macs_of(self, result: _Result) -> float:
        return self._genomes.express(result.candidate.genome).cost().macs

    @property
    def _is_best_unpromoted(self) -> bool:
        promoted = (each.rank for line in self._promotions.values() for each in line)
        return bool(self._leaders) and min(each.rank for each in self._leaders) < min(promoted, default=_WORST_RANK)

    @property
    def breeds_on_top_rung(self) -> bool:
        """Whether longer trainings have stopped gaining, and none of them has beaten the best short one."""
        return self.has_stalled and self._is_best_unpromoted

    @property
    def _scoring_cost(self) -> float:
        return statistics.median(self._scoring_costs or [self._usual_scoring_cost])

    def _scoring_seconds(self, macs: float, examples: int) -> float:
        return examples * self._scoring_cost * self.speed.seconds(macs)

    def _folds_for(self, seconds: float) -> int:
        """Make a training a bag, if the validation split is too small to judge by and each fold can learn enough."""
        is_long = seconds >= BAG_FOLDS * Bags.TRIALS_IN_A_FOLD * self.least_seconds()
        return BAG_FOLDS if self._settings.may_bag and self._images <= Bags.MOST_EXAMPLES and is_long else 1

    def _plan_for(self, own: Slice) -> tuple[Trainings, int]:
        """Plan one training of a slice, or one fold of it, and give the number of folds."""
        folds, scored = self._folds_for(own.work), self._shared.scored(own)
        plan = self._sized_for(own.work / folds, scored * self._scoring_cost)
        scoring = self._scoring_seconds(plan.macs, scored) / own.workers
        plan = replace(plan, networks=own.count, team=own.workers, speed=self.speed)
        return replace(plan, seconds=own.seconds, scoring_seconds=scoring), folds

    def _schedule(self, plan: Trainings, own: Slice) -> Callable[[Genome], Schedule]:
        def schedule_of(genome: Genome) -> Schedule:
            # Every genome gets the whole slice, so a cheaper one takes more steps.
            quickness = self.speed.seconds(plan.macs) / self.speed.seconds(self._genomes.express(genome).cost().macs)
            steps = math.ceil(quickness * plan.epochs * max(1, plan.images // self._genomes.batch_size(genome)))
            views = affordable_views(plan) if self._settings.may_average_views and own.is_top else 1
            most_steps = Lengths.MOST_EPOCHS_OVER_PLANNED * steps
            return Schedule(most_steps, own.seconds, views, steps, self._shared.skips_test_set(own))

        return schedule_of

    def _newcomer(self, plan: Trainings, schedule_of: Callable[[Genome], Schedule]) -> Candidate | None:
        """Make the candidate of a founder or a child."""
        if not self._followed or not is_like(plan, self._followed):
            self._followed = plan
            self._breeder.follow(plan, self._genomes)
        # Seeded by the birth, so a resume needs no generator state and repeats no draw.
        rng = Random(f"{self._seed}/{self._breeder.births}")
        offspring = self._breeder.propose(rng)
        self.exhausted = offspring is None
        if offspring is None:
            return None
        if not self._is_ready(offspring.genome):
            # The same founder must come up again.
            self._followed = None
            return None
        new_id, start = self._shared.new_id(), self._inheritance(offspring)
        return Candidate(
            new_id,
            "search",
            offspring.genome,
            seed=rng.getrandbits(31),
            schedule=schedule_of(offspring.genome),
            training_id=self._lineages.get(start.network, start.network) if start else new_id,
            start=start,
            generation=max(self._generation, self._breeder.generation),
            parents=offspring.parents,
            planned_seconds=plan.seconds,
            design=offspring.design,
            mutations=self._mutations(offspring),
        )

    @property
    def _seed(self) -> str:
        return f"{self._settings.seed}/{self.name}"

    def _mutations(self, offspring: Offspring) -> tuple[str, ...]:
        if offspring.parents[1:]:
            return ("crossover",)
        return self._genomes.changes(offspring.varied, offspring.genome) if offspring.varied else ()

    def _inheritance(self, offspring: Offspring) -> Start | None:
        parent = next(iter(offspring.parents), None)
        inherits = self._settings.children_inherit and offspring.layer_map
        if not inherits or parent not in self._cumulative_steps or parent in self._weightless:
            return None
        return Start(parent, offspring.layer_map, self._cumulative_steps[parent])

    def _promotion(self, own: Slice, plan: Trainings, folds: int) -> Promotion | None:
        """Choose the next genome to promote on a slice's rung and grow it, unless a new one has as good a chance."""
        number = self._promoted_on_rung.get(own.rung, 0)
        macs, regularise = plan.macs, False
        if (model := self.model) and len(self._cumulative_steps) >= Promotions.FEWEST_RESULTS_TO_PREDICT:
            # The predictor knows only the short trainings, so the genome that has won so far comes first.
            best = self._leaders[0].candidate
            # The family that wins short trainings may gain least from long ones, so other families get a turn too.
            varied = model.varied_leaders(len(Promotions.VARIANTS), lambda name: self._origins[name].id)
            others = [each for each in varied if each.genome != best.genome]
            leaders = [(best.id, best.genome), *((each.id, each.genome) for each in others)]
            leaders = leaders[: len(Promotions.VARIANTS)]
            turn, place = divmod(number, len(leaders))
            if own.count >= len(Promotions.VARIANTS):
                share, may_regularise = Promotions.VARIANTS[(turn + place) % len(Promotions.VARIANTS)]
                macs *= share
                regularise = may_regularise and plan.epochs / share >= Promotions.FEWEST_EPOCHS_REGULARISED
        else:
            better_half = self._leaders[: math.ceil(len(self._leaders) / 2)]
            leaders = [(each.candidate.id, each.candidate.genome) for each in better_half]
            # A further founder is built at the planned size. A child would be as small as its parents.
            if not leaders or (number >= len(leaders) and self._breeder.generation == 0):
                return None
            place = number % len(leaders)
        first, genome = leaders[place]
        genome = self._grown(genome, self._origins[first], replace(plan, macs=macs), regularise)
        latest = self._latest_of_line(first)
        if latest is None:
            return Promotion(first, genome, None)
        if folds > 1 or number >= len(leaders) or not self._can_go_on(latest, genome):
            return Promotion(latest.candidate.id, genome, None)
        # A short continuation at the full rate would undo more than it has time to learn again.
        rate = min(1.0, math.sqrt(plan.epochs / latest.epochs))
        start = Start(latest.candidate.id, None, latest.success.cumulative_steps, rate, resize=False)
        return Promotion(latest.candidate.id, genome, start)

    def _grown(self, genome: Genome, origin: _Origin, plan: Trainings, regularise: bool) -> Genome:
        """Give a genome the size and the training that its founder's design has in this plan, but for what evolved."""
        genomes = self._genomes.limited_to(plan.largest_macs)
        designs = list(islice(genomes.designs(plan.macs, plan.epochs, timed=True), 1 + (origin.design or 0)))
        if not designs:
            return genome
        design = designs[-1]
        if origin.design is not None and genome == origin.genome and not regularise:
            return design
        training = with_evolved_settings(design.training, origin.genome.training, genome.training)
        return genomes.scale(replace(genome, training=training), plan.macs, regularise)

    def _can_go_on(self, latest: _Result, genome: Genome) -> bool:
        earlier = latest.candidate
        # A network that has learnt from the validation examples could no longer be judged by them.
        is_judgeable = not earlier.refit and earlier.folds == 1
        has_weights = earlier.id not in self._weightless
        is_young = latest.epochs < Promotions.MOST_EPOCHS_TO_GO_ON
        return is_judgeable and has_weights and is_young and self._genomes.can_go_on(earlier.genome, genome)

    def _promoted(self, promotion: Promotion, own: Slice, plan: Trainings) -> Candidate | None:
        if not self._is_ready(promotion.genome):
            return None
        new_id, start = self._shared.new_id(), promotion.start
        return Candidate(
            new_id,
            "search",
            promotion.genome,
            seed=Random(f"{self._seed}/promotion/{new_id}").getrandbits(31),
            schedule=self._schedule(plan, own)(promotion.genome),
            training_id=self._lineages.get(start.network, start.network) if start else new_id,
            start=start,
            generation=self._generation,
            parents=(promotion.parent,),
            finalist=True,
            planned_seconds=plan.seconds,
        )


def with_evolved_settings(design: Training, founder: Training, own: Training) -> Training:
    """Give a design's training, with the settings in which a genome has come to differ from its founder."""
    names = [each.name for each in fields(Training) if getattr(own, each.name) != getattr(founder, each.name)]
    evolved = replace(design, **{name: getattr(own, name) for name in names})
    # The best rate falls with the length, so only its ratio carries over.
    return replace(evolved, learning_rate=design.learning_rate * own.learning_rate / founder.learning_rate)
