"""Start, resume or extend a search."""

import time

import numpy as np

from ensemble.contribution import Contributions
from menndl.api.arguments import SearchRequest
from menndl.api.session import Session, take_over
from menndl.data.dataset import Description
from menndl.data.loading import load_dataset
from menndl.durations import readable
from menndl.errors import DamagedFileError, warn
from menndl.evolution.plan import Clocked, Plan, make_plan, probe_genomes
from menndl.evolution.search import Search
from menndl.genome.space import Problem
from menndl.progress import Reporter
from menndl.settings import Settings, resolve_settings
from menndl.stopping import StopRequest
from menndl.store.claim import claiming
from menndl.store.data_file import options_for, read_description, store_dataset
from menndl.store.disk_budget import DiskBudget
from menndl.store.history import History
from menndl.store.journal import Budget
from menndl.store.network_file import read_logits
from menndl.store.run import Run
from menndl.tasks import Probe, Workers

DEFAULT_NETWORKS = 12


def run_search(request: SearchRequest, workers: Workers, reporter: Reporter) -> None:
    run = request.run
    if not run.exists():
        run.require_room()
    with claiming(run) as claim:
        history = take_over(run)
        disk = DiskBudget(run, request.disk_bytes, history) if request.disk_bytes else None
        settings, description = _open_run(request, history, workers.stop, reporter)
        session = Session(run, claim, workers, reporter, disk)
        session.make_room()
        _search(request, session, settings, description, history)


def _search(
    request: SearchRequest, session: Session, settings: Settings, description: Description, history: History
) -> None:
    run, workers, reporter = session.run, session.workers, session.reporter
    budget = _budget(request.budget, history)
    spent = sum(each.seconds for each in history.searches())
    trained = sum(1 for _ in history.trained("search"))
    if _used_up(budget, history, spent, trained):
        reporter.say(f"{run.folder} has used its budget, with {trained} networks. Give a larger one to extend it.")
        return
    if trained:
        reporter.say(f"Resuming after {trained} networks and {readable(spent)}.")
    preprocessing = description.preprocessing
    problem = Problem(preprocessing.image_shape, len(preprocessing.class_names), settings.searched_space())
    images = len(description.train_labels) - len(description.validation_indices)
    deadline = None if budget.seconds is None else request.began + _search_seconds(budget.seconds) - spent

    with session.master("search", budget, request.began) as master:
        clocked = None
        if deadline is not None:
            speed = master.measure(Probe(run.folder.resolve(), *probe_genomes(problem, images)))
            scored = len(description.validation_indices) + _test_images(description)
            clocked = Clocked(max(deadline - time.time(), 0.001), speed, scored)
        plan = make_plan(settings, problem, images, workers.slots, trained, budget.networks, clocked)
        reporter.say(_plan_line(plan, settings, workers.slots))
        contributions = _contributions(run, description) if settings.breeds_for_ensemble else None
        search = Search(settings, problem, plan, history, budget.networks, workers.slots, contributions)
        with reporter.tracking(budget, request.began - spent, trained):
            master.work_through(search, deadline)
        if search.exhausted:
            reporter.say("The search ended early: it found no untried genome in the space.")


def _contributions(run: Run, description: Description) -> Contributions:
    labels = description.validation_labels

    def logits(network_id: str) -> np.ndarray:
        try:
            return read_logits(run.network(network_id), "validation")
        except DamagedFileError as error:
            warn(f"{error} It counts as adding nothing.")
            return np.zeros((len(labels), len(description.preprocessing.class_names)))

    return Contributions(logits, labels)


def _search_seconds(budget: float) -> float:
    """Leaves time for Python to start and stop, and for the ensemble and the report."""
    return budget - min(4.5 + 0.003 * budget, 0.08 * budget, 60)


def _open_run(
    request: SearchRequest, history: History, stop: StopRequest, reporter: Reporter
) -> tuple[Settings, Description]:
    """Nothing is written until the settings and the data have passed their checks."""
    run = request.run
    stored = run.read_settings() if run.exists() else None
    # A run in which nothing was ever tried may still take corrected settings.
    settings = resolve_settings(request.config, request.flags, stored if history.candidates else None)
    with stop.at_once():
        dataset = load_dataset(request.data, options_for(run, request.reading))
    if settings != stored:
        run.create(settings)
    store_dataset(run, dataset)
    for line in (_data_line(dataset.description), *dataset.notes):
        reporter.say(line)
    return settings, read_description(run)


def _budget(given: Budget, history: History) -> Budget:
    if given != Budget():
        return given
    return history.searches()[-1].began.budget if history.searches() else Budget(networks=DEFAULT_NETWORKS)


def _used_up(budget: Budget, history: History, spent: float, trained: int) -> bool:
    if not trained:
        return False
    if budget.networks is not None and trained >= budget.networks:
        return True
    if budget.seconds is None:
        return False
    # A search that ran to its end stops a little short of its time, and the rest is too little for a training.
    last = next(reversed(history.searches()), None)
    repeated = last is not None and last.ended is not None and last.ended.complete and last.began.budget == budget
    return (repeated and not history.unfinished("search")) or spent >= budget.seconds


def _test_images(description: Description) -> int:
    return 0 if description.test_labels is None else len(description.test_labels)


def _data_line(description: Description) -> str:
    channels, height, width = description.preprocessing.image_shape
    tests = f"{count:,}" if (count := _test_images(description)) else "no"
    return (
        f"Data: {len(description.train_labels):,} training and {tests} test images of {height}×{width}×{channels}, "
        f"in {len(description.preprocessing.class_names)} classes."
    )


def _plan_line(plan: Plan, settings: Settings, slots: int) -> str:
    length = (
        f"{plan.epochs:.3g} epochs"
        if plan.seconds is None
        else f"{readable(plan.seconds)} (about {plan.epochs:.3g} epochs)"
    )
    each = "each parent and its heir together" if plan.heirs else "each"
    halving = " Weak ones stop early, which makes room for more." if plan.stops_early else ""
    return (
        f"Plan: about {plan.networks:,} networks of about {plan.macs / 1e6:.3g}M multiply-adds, {each} for {length}, "
        f"on {slots} worker(s).{halving} "
        f"Population {plan.population}, {settings.protocol} protocol, seed {settings.seed}."
    )
