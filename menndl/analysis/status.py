"""Read a live or finished run's progress and its table of networks from the journal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from menndl.genome.expression import describe
from menndl.store.claim import is_copy_of_live_run
from menndl.store.history import History, load_history
from menndl.store.plan import Plan
from menndl.store.run import Run
from menndl.store.trial import Candidate, Failure, Success, Trial
from menndl.support.collector import collector_paused
from menndl.task import TASKS

if TYPE_CHECKING:
    import pandas as pd

State = Literal["running", "finished", "stopped"]
_LATEST_FAILURES = 20
_COLUMNS = (
    "run id role generation parents fitness validation_accuracy parameters macs depth cumulative_steps "
    "stopped_early seconds host description has_weights file finalist on_front seconds_per_image validation_score "
    "workers cut_short rung mutations"
)


@dataclass(frozen=True)
class BestNetwork:
    id: str
    fitness: float
    validation_accuracy: float | None
    description: str
    parameters: int
    macs: int
    file: str
    validation_score: float


@dataclass(frozen=True)
class FrontPoint:
    """A network that is fitter than every cheaper one. `seconds_per_image` is measured only to trade it off."""

    id: str
    fitness: float
    validation_accuracy: float | None
    macs: int
    seconds_per_image: float | None
    file: str
    validation_score: float


@dataclass(frozen=True)
class FailedNetwork:
    """A training that failed. If it was `retried`, its worker was at fault, and its candidate was not given up."""

    id: str
    cause: str
    host: str
    description: str
    traceback: str
    device: str = ""
    genome: str = ""
    retried: bool = False


@dataclass(frozen=True)
class RetiredWorker:
    host: str
    device: str
    cause: str


@dataclass(frozen=True)
class ArmStatus:
    """The workers' seconds that an arm has had, and the best validation score of its networks."""

    seconds: float
    networks: int
    best_score: float | None


@dataclass(frozen=True)
class TeamStatus:
    """The workers that are training one network together."""

    id: str
    workers: int
    hosts: list[str]


@dataclass(frozen=True)
class RunStatus:
    """A run's progress. `trained`, `generations`, `seconds` and `utilisation` leave out retrained `copies`.

    `utilisation` is the workers' time on candidates over all their time, start-up included.
    """

    state: State
    protocol: str
    seed: int
    trained: int
    copies: int
    failed: int
    running: int
    generations: int
    seconds: float
    utilisation: float
    best: BestNetwork | None
    failures: list[FailedNetwork]
    retired: list[RetiredWorker] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    interrupted: int = 0
    weights_dropped: int = 0
    network_bytes: int = 0
    front: list[FrontPoint] = field(default_factory=list)
    task: str = "classification"
    score_name: str = "accuracy"
    arms: dict[str, ArmStatus] = field(default_factory=dict)
    plan: Plan | None = None
    teams: list[TeamStatus] = field(default_factory=list)


@collector_paused()
def read_status(run: Run) -> RunStatus:
    settings, history = run.read_settings(), load_history(run, skim=True)
    trained, failures, best = list(history.trained_in_outline("search")), history.failures(), history.best()
    searches, state = history.searches(), _state(run, history)
    running = len(history.jobs[-1].running_since) if state == "running" else 0
    available = sum(each.seconds * each.began.slots for each in searches)
    return RunStatus(
        state=state,
        protocol=settings.protocol,
        seed=settings.seed,
        trained=len(trained),
        copies=sum(1 for _ in history.trained_in_outline("retrain")),
        failed=len(failures),
        running=running,
        generations=max((candidate.generation + 1 for candidate, _ in trained), default=0),
        seconds=sum(each.seconds for each in searches),
        utilisation=min(1.0, sum(each.busy_seconds for each in searches) / available) if available > 0 else 0.0,
        best=_best_network(run, *best) if best else None,
        failures=[
            *(_failed_network(history, trial, retried=True) for trial in history.retried[-_LATEST_FAILURES:]),
            *(_failed_network(history, trial, retried=False) for trial, _ in failures[-_LATEST_FAILURES:]),
        ][-_LATEST_FAILURES:],
        retired=[
            RetiredWorker(each.host, each.device, each.cause) for last in history.jobs[-1:] for each in last.retired
        ],
        damaged=history.damaged,
        interrupted=max(0, len(history.candidates) - len(history.trials) - running),
        weights_dropped=len(history.weightless & history.sizes.keys()),
        network_bytes=sum(history.sizes.values()),
        front=[
            FrontPoint(
                name, each.fitness, each.accuracy, each.cost.macs, each.latency, str(run.network(name)), each.score
            )
            for name, each in history.front()
        ],
        task=settings.task,
        score_name=TASKS[settings.task].score_name,
        arms=_arms(history),
        plan=history.plan,
        teams=[
            TeamStatus(name, len(hosts), sorted(set(hosts)))
            for name, hosts in (history.jobs[-1].teams.items() if running else ())
        ],
    )


def _arms(history: History) -> dict[str, ArmStatus]:
    seconds, scores = defaultdict[str, float](float), defaultdict[str, list[float]](list)
    for pilot in history.pilots:
        seconds[pilot.arm] += pilot.seconds
    interrupted = defaultdict[str, float](float)
    for trial in history.retried:
        interrupted[trial.id] += trial.worker_seconds
    # An interrupted training that has not reported yet is there only by its last interruption.
    unfinished = {each.id: replace(each, seconds=0.0) for each in history.retried if each.id not in history.trials}
    for trial in (*history.trials.values(), *unfinished.values()):
        if history.candidates.outline(trial.id).role != "retrain":
            earlier = max(interrupted[trial.id], trial.workers * trial.earlier_seconds)
            seconds[arm := history.arm_of(trial)] += trial.workers * trial.latest_seconds + earlier
            scores[arm] += [trial.outcome.score] if isinstance(trial.outcome, Success) else []
    return {arm: ArmStatus(own, len(scores[arm]), max(scores[arm], default=None)) for arm, own in seconds.items()}


def _failed_network(history: History, trial: Trial, retried: bool) -> FailedNetwork:
    genome, failure = history.candidates[trial.id].genome, trial.outcome
    assert isinstance(failure, Failure)
    return FailedNetwork(
        trial.id,
        failure.cause,
        trial.host,
        describe(genome),
        failure.traceback,
        trial.device,
        genome.to_json(),
        retried,
    )


def _state(run: Run, history: History) -> State:
    last = next(reversed(history.jobs), None)
    if last and last.is_live() and not is_copy_of_live_run(run):
        return "running"
    return "finished" if last and last.ended and last.ended.complete else "stopped"


def _best_network(run: Run, candidate: Candidate, success: Success) -> BestNetwork:
    return BestNetwork(
        candidate.id,
        success.fitness,
        success.accuracy,
        describe(candidate.genome),
        success.cost.parameters,
        success.cost.macs,
        str(run.network(candidate.id)),
        success.score,
    )


def networks_frame(runs: Sequence[Run]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([row for run in runs for row in _rows(run)], columns=_COLUMNS.split())


def _rows(run: Run) -> Iterator[tuple[object, ...]]:
    run.read_settings()
    history = load_history(run)
    front = dict(history.front())
    for candidate, success in (each for each in history.trained() if each[0].role != "baseline"):
        trial = history.trials[candidate.id]
        yield (
            *(str(run.folder), candidate.id, candidate.role, candidate.generation, candidate.parents),
            *(success.fitness, success.accuracy, success.cost.parameters, success.cost.macs),
            *(candidate.genome.depth, success.cumulative_steps, success.stopped_early, trial.seconds, trial.host),
            *(describe(candidate.genome), candidate.id not in history.weightless, str(run.network(candidate.id))),
            *(candidate.finalist, candidate.id in front, success.latency, success.score, trial.workers),
            bool(success.cut_short),
            None if candidate.rung is None else candidate.rung + 1,
            candidate.mutations,
        )
