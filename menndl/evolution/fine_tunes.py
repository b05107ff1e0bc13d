"""The arm that fine-tunes pretrained backbones."""

import math
from dataclasses import replace

from menndl.evolution.arms import Moment, Shared, Slice, Work
from menndl.evolution.backbones import Backbones
from menndl.evolution.policy import Lengths, Trunks
from menndl.evolution.portfolio import FINE_TUNES
from menndl.evolution.trained_arms import Promotion, TrainedArm
from menndl.genome.interface import FineTuneFamily, Genome, is_transformer
from menndl.store.history import History
from menndl.store.plan import Trainings, TrunkWork
from menndl.store.trial import Candidate, Failure, Schedule, Trial


class FineTunes(TrainedArm):
    """Fine-tune the most valuable backbone and input size that a slice leaves enough examples for."""

    _usual_scoring_cost = Trunks.SCORING_COST

    def __init__(self, shared: Shared, backbones: Backbones, family: FineTuneFamily, history: History) -> None:
        self._backbones, self._family = backbones, family
        population = shared.settings.population or Trunks.FINE_TUNED_POPULATION
        plan = Trainings(1, population, Trunks.AMPLE_MACS, Trunks.AMPLE_MACS, 1, family.images)
        super().__init__(FINE_TUNES, shared, plan, backbones.speed, history)

    @property
    def _genomes(self) -> FineTuneFamily:
        sizes = tuple(self._backbones.sizes(Trunks.FOR_FINE_TUNING))
        if sizes != self._family.sizes:
            self._family = replace(self._family, sizes=sizes)
        return self._family

    @property
    def is_downloading(self) -> bool:
        return self._backbones.weights.is_downloading

    def owns(self, genome: Genome) -> bool:
        return genome.family == "fine-tune"

    def ample_seconds(self) -> float:
        return self._ample_seconds_at(math.inf)

    def _ample_seconds_at(self, most_macs: float) -> float:
        examples = max(self._wanted_examples(), Trunks.AMPLE_EPOCHS * self._images)
        return examples * self.speed.seconds(min(Trunks.AMPLE_MACS, most_macs))

    def work_for(self, own: Slice) -> Work | None:
        return super().work_for(own) if self._genomes.smallest else None

    def work_in_turn(self, moment: Moment, seconds: float) -> Work | None:
        shared, epochs = self._shared, self._settings.epochs
        # Without a clock, a user who has chosen the backbone and the epochs has accepted their cost.
        is_accepted = epochs and self._backbones.weights.named and not shared.is_timed
        if not self._genomes.smallest or (seconds < self.least_whole_seconds() and not is_accepted):
            return None
        seconds /= max(1, round(math.sqrt(seconds / self.ample_seconds())))
        if moment.time_left is not None and not epochs:
            workers = moment.team(min(math.ceil(seconds / moment.time_left), shared.largest_team))
            return self.work_for(Slice(min(seconds / workers, moment.time_left), workers))
        plan, _ = self._plan_for(Slice(min(seconds, moment.time_left or math.inf)))

        def schedule(genome: Genome) -> Schedule:
            return Schedule(math.ceil(plan.epochs * max(1, plan.images // genome.training.batch_size)))

        if not (candidate := self._newcomer(replace(plan, seconds=None, speed=None), schedule)):
            return None
        self._announce(plan, candidate.genome)
        return Work(replace(candidate, refit=shared.refits), plan.seconds or 0.0)

    def learn(self, candidate: Candidate, trial: Trial, speed: float | None) -> None:
        super().learn(candidate, trial, speed)
        if candidate.genome.trunk and speed:
            self._backbones.note(candidate.genome.trunk, trial.outcome if isinstance(trial.outcome, Failure) else None)

    def _promotion(self, own: Slice, plan: Trainings, folds: int) -> Promotion | None:
        """Put every second promotion of a rung on a transformer, if one fits. None fits the short trials below."""
        usual, genomes = super()._promotion(own, plan, folds), self._genomes
        if usual and self._promoted_on_rung.get(own.rung, 0) % 2:
            # The plan's backbone may be at its largest size, with time to spare.
            seconds = plan.epochs * self._images * self.speed.seconds(plan.macs)
            spare = max(1.0, self._affordable_macs(seconds, 0.0) / plan.macs)
            designs = genomes.designs(spare * plan.macs, plan.epochs / spare, timed=True)
            transformer = next((each for each in designs if each.trunk and is_transformer(each.trunk)), None)
            if transformer and usual.genome.trunk and not is_transformer(usual.genome.trunk):
                return Promotion(usual.parent, transformer, None)
        return usual

    def _folds_for(self, seconds: float) -> int:
        return super()._folds_for(seconds) if self._shared.is_timed else 1

    def _wanted_examples(self, growth: float = 1.0) -> float:
        if epochs := self._settings.epochs:
            return epochs * self._images
        for_outputs = Trunks.WANTED_FOR_AN_OUTPUT * self._family.problem.outputs
        wanted = max(Trunks.WANTED_EXAMPLES, for_outputs, Trunks.FEWEST_EPOCHS * self._images)
        return min(growth * wanted, Trunks.MOST_WANTED_EPOCHS * self._images)

    def _affordable_macs(self, seconds: float, scoring: float) -> float:
        """Give the cost of the largest network that still sees enough examples, and no fewer than it scores."""

        def leaving(examples: float) -> float:
            return self.speed.macs(seconds / (max(examples, scoring) + scoring))

        # Time beyond a middling network's is shared: two thirds of its logarithm for size, and one for examples.
        surplus = max(1.0, leaving(self._wanted_examples()) / Trunks.MIDDLING_MACS)
        return leaving(self._wanted_examples(growth=surplus ** (1 / 3)))

    def _sized_for(self, seconds: float, scoring: float) -> Trainings:
        family, speed = self._genomes, self.speed
        macs = family.macs(next(family.designs(self._affordable_macs(seconds, scoring), 1, timed=True)))
        learnt = max(seconds / speed.seconds(macs) - scoring, 1)
        epochs = self._settings.epochs or learnt / self._images
        return Trainings(1, 1, macs, Lengths.MOST_MACS_OVER_PLANNED * macs, epochs, self._images, seconds)

    def _shortest_training(self) -> tuple[float, float]:
        if not (smallest := self._genomes.smallest):
            return math.inf, math.inf
        return self._genomes.macs(smallest), Lengths.FEWEST_STEPS * smallest.training.batch_size

    def _is_ready(self, genome: Genome) -> bool:
        return genome.trunk is not None and self._backbones.fetch(genome.trunk)

    def _announce(self, plan: Trainings, genome: Genome) -> None:
        trunk, last = genome.trunk, self._shared.plan.fine_tuning
        assert trunk
        if not last or (last.source, last.side) != (trunk.source, trunk.side):
            work = TrunkWork(trunk.source, trunk.side, plan.team * (plan.seconds or 0.0), plan.epochs, plan.team)
            self._shared.revise(fine_tuning=work)
