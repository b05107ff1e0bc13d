"""End a search whose model has a limit on its cost: all workers teach the best network what the ensemble knows."""

import math
from random import Random

from ensemble.pool import Pool
from ensemble.selection import greedy
from menndl.evolution.arms import Shared
from menndl.evolution.plan import Planner
from menndl.evolution.policy import Lengths, Students
from menndl.store.history import History
from menndl.store.trial import Candidate, Schedule, Speed, Start, Success, Trial


class Distillation:
    """Hand out one student, to a team of this many workers if it has a time."""

    def __init__(self, student: Candidate, workers: int) -> None:
        self._student: Candidate | None = student
        self._workers = workers if student.schedule.planned_steps else 1

    def ask(self, time_left: float | None, slot: int = 0, free: object = None) -> Candidate | None:
        student, self._student = self._student, None
        return student

    def workers_for(self, candidate: Candidate) -> int:
        return self._workers

    def kept_back_from(self, candidate: Candidate) -> float:
        return 0.0

    def tell(self, trial: Trial, slot: int = 0) -> None:
        """Do nothing, since the model is chosen afterwards, and a student that is no better is not."""


def student_of(
    history: History, pool: Pool, shared: Shared, planner: Planner, time: tuple[float, Speed] | None
) -> Candidate | None:
    """Give the student that a job left, or make one of the best network, unless that is not from scratch.

    With a `time`, it has these seconds on workers of this speed. Without one, or if the epochs are set, it takes
    as many steps as its parent did.
    """
    if left := [each for each in history.unfinished("search") if each.teachers]:
        return left[0]
    pool = pool.only(lambda entry: entry.has_weights)
    if not pool.ranking() or (parent := history.candidates[pool.ranking()[0].id]).genome.trunk:
        return None
    # Those with out-of-fold logits have learnt from the validation examples, by which the student is judged.
    ensemble = greedy(
        pool.only(lambda entry: not (entry.out_of_fold or history.candidates[entry.id].teachers)),
        Students.MOST_TEACHERS,
    )
    own, batch = history.trials[parent.id].outcome, planner.genomes.batch_size(parent.genome)
    assert isinstance(own, Success)
    workers, schedule = 1, Schedule(own.cumulative_steps)
    if time:
        (seconds, speed), workers = time, min(planner.workers, planner.largest_team)
        asking = Lengths.SCORING_COST * sum(speed.seconds(each.macs) for each in ensemble.members)
        steps = math.ceil(workers * seconds / (batch * (speed.seconds(own.cost.macs) + asking)))
        schedule = Schedule(Lengths.MOST_EPOCHS_OVER_PLANNED * steps, seconds, planned_steps=steps)
        if shared.settings.epochs:
            schedule = Schedule(own.cumulative_steps, seconds, planned_steps=own.cumulative_steps)
    mix = shared.settings.distillation_mix((schedule.planned_steps or schedule.steps) * batch / planner.images)
    return Candidate(
        new_id := shared.new_id(),
        "search",
        parent.genome,
        Random(f"{shared.settings.seed}/student/{new_id}").getrandbits(31),
        schedule,
        parent.training_id,
        Start(parent.id, None, own.cumulative_steps, Students.LEARNING_RATE, resize=False, mix=mix),
        parent.generation,
        (parent.id,),
        finalist=True,
        workers=workers,
        teachers={each.id: weight for each, weight in zip(ensemble.members, ensemble.weights, strict=True)},
    )
