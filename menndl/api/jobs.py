"""Wire a master to its run: start, resume or extend a search, or retrain its winner."""

import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import scipy.linalg  # noqa: F401  (threadpool_limits reaches only the libraries that are loaded)
from threadpoolctl import threadpool_limits

from ensemble.contribution import Contributions
from menndl.api.arguments import SearchRequest
from menndl.api.pretraining import Pretraining, check_named_backbone, require_images_for_backbone, restore_backbones
from menndl.data.dataset import Dataset, Manifest
from menndl.errors import DamagedFileError, DiskFullError, printable, warn
from menndl.evolution.budget import BudgetAccount
from menndl.evolution.calibration import Calibration
from menndl.evolution.master import Master
from menndl.evolution.plan import Planner, TimeLimit
from menndl.evolution.search import Retraining, Search
from menndl.evolution.transfer import MixedSearch
from menndl.evolution.workers import Probe, Workers
from menndl.genome.cnn import CnnFamily
from menndl.genome.genes import Genome
from menndl.genome.space import Problem
from menndl.report.progress import Reporter, data_lines, plan_line
from menndl.settings import Settings, resolve_settings
from menndl.store.claim import Claim, claiming
from menndl.store.data_file import read_manifest, store_dataset
from menndl.store.disk_budget import DiskBudget
from menndl.store.history import History, best_genomes, load_history
from menndl.store.image_cache import require_sound_cache
from menndl.store.journal import Began, Budget, Ended, Event, Journal, Reported, WeightsDropped
from menndl.store.migrations import load_for_run
from menndl.store.network_file import read_logits
from menndl.store.pooling import load_pool
from menndl.store.run import Run, run_holding
from menndl.store.trial import Role, Speed
from menndl.support.signals import Stopped
from menndl.support.units import readable, readable_size

# Reading, checking and copying a backbone's weights.
_SECONDS_FOR_A_PRETRAINED_MODEL = 1.5


@dataclass(frozen=True)
class RunWriter:
    run: Run
    claim: Claim
    workers: Workers
    reporter: Reporter
    disk: DiskBudget | None = None
    clock: Callable[[], float] = time.time

    @contextmanager
    def master(self, role: Role, budget: Budget, began: float) -> Iterator[Master]:
        with closing(Journal(self.run.journal)) as journal:

            def record(event: Event) -> None:
                self.claim.require_held()
                journal.append(event)
                self.reporter.observe(event)
                if isinstance(event, Reported):
                    for checkpoint in self.run.checkpoints(event.trial.id):
                        checkpoint.unlink(missing_ok=True)
                for dropped in self.disk.observe(event) if self.disk else ():
                    journal.append(dropped)

            journal.append(Began(began, role, budget, self.workers.slots, socket.gethostname(), os.getpid()))
            complete = False
            try:
                yield Master(self.run.folder.resolve(), self.workers, record, self.clock)
                complete = True
            except Stopped as stopped:
                self.reporter.say(f"Stopped by {stopped.cause.name}. The same command resumes from the checkpoints.")
                raise
            finally:
                self.claim.require_held()
                with suppress(DiskFullError):
                    journal.append(Ended(self.clock(), complete))

    def make_room(self) -> None:
        dropped: Iterator[WeightsDropped] = self.disk.make_room(self.clock()) if self.disk else iter(())
        for event in dropped:
            with closing(Journal(self.run.journal)) as journal:
                journal.append(event)


def run_search(request: SearchRequest, workers: Workers, reporter: Reporter) -> None:
    run, imported = request.run, best_genomes(request.earlier_run) if request.earlier_run else []
    if not run.exists():
        run.require_room()
    with claiming(run) as claim:
        history = take_over(run)
        stored = run.read_settings() if run.exists() else None
        # A run in which nothing was ever tried may still take corrected settings.
        fixed = stored if history.candidates else None
        settings = resolve_settings(request.config, request.flags, fixed)
        check_named_backbone(run, settings)
        disk = (
            DiskBudget(run, request.disk_bytes, history, settings.trade_off != "none") if request.disk_bytes else None
        )
        writer = RunWriter(run, claim, workers, reporter, disk)
        # Decoding the images needs room too.
        writer.make_room()
        reading = replace(request.reading, task=settings.task if "task" in settings.model_fields_set else None)
        with workers.stop.at_once():
            dataset = load_for_run(run, request.data, reading)
        found = {"task": dataset.manifest.task.kind, "seed": settings.seed}
        settings = resolve_settings(request.config, {**request.flags, **found}, fixed)
        require_images_for_backbone(settings, dataset.manifest)
        manifest = _open_run(run, dataset, settings if settings != stored else None, reporter)
        # The workers map the run's own copy.
        del dataset
        restore_backbones(run, settings, history)
        if manifest.split and not settings.shares_validation:
            warn("The paper protocol splits at random, so near copies will cross its splits and inflate each fitness.")
        # The predictor's matrices are small, and the cores belong to the workers.
        with threadpool_limits(1, "blas"):
            _search(request, writer, settings, manifest, history, imported)


def _search(
    request: SearchRequest,
    writer: RunWriter,
    settings: Settings,
    manifest: Manifest,
    history: History,
    imported: Sequence[Genome],
) -> None:
    run, slots, reporter = writer.run, writer.workers.slots, writer.reporter
    used = BudgetAccount(request.budget, history)
    if used.is_used_up():
        reporter.say(f"{run.folder} has used its budget, with {used.trained} networks. Give a larger one to extend it.")
        return
    if used.trained:
        reporter.say(f"Resuming after {used.trained} networks and {readable(used.seconds)}.")
    budget, deadline, numbers = used.budget, used.deadline(request.began), count(history.next_number())
    problem = Problem(manifest.preprocessing.image_shape, manifest.task.output_size, settings.searched_space())
    genomes = CnnFamily(problem, len(manifest.train_targets) - len(manifest.validation_indices))
    scored, transfer = len(manifest.validation_indices) + manifest.test_images, None
    pretrained = [history.trials[each.id] for each, _ in history.trained("search") if each.genome.trunk]

    with writer.master("search", budget, request.began) as master:
        speed = None if deadline is None else master.measure(Probe.of(run.folder.resolve(), genomes))
        planner = Planner(settings, genomes, genomes.images, slots)
        if settings.may_use_pretrained and (problem.dims < 3 or manifest.description):
            pretraining = Pretraining(run, settings, manifest, problem, master, writer.workers.stop, reporter)
            transfer = pretraining.search(history, numbers, planner, speed, used, deadline)
        if deadline is not None and speed:
            limit_at = partial(_time_limit, deadline, scored, used.seconds)
            shortage = planner.shortage(limit_at(speed)) / (1 - transfer.share if transfer else 1)
            if (shrunk := genomes.shrunk_for(shortage)) != genomes and settings.epochs is None:
                genomes, speed = shrunk, master.measure(Probe.of(run.folder.resolve(), shrunk))
                planner = replace(planner, genomes=genomes)
            if writer.workers.on_gpus and settings.protocol == "fast":
                planner, speed = Calibration(master, run.folder.resolve(), limit_at).of(planner, speed)

        def from_scratch(time_left: float | None) -> Search:
            spent = max(0.0, used.seconds - sum(trial.seconds for trial in pretrained) / slots)
            limit = TimeLimit(max(time_left, 0.001), speed, scored, spent) if speed and time_left is not None else None
            done, others = used.trained - len(pretrained), transfer.started if transfer else 0
            plan = planner.plan(done, budget.networks and max(1, budget.networks - others), limit)
            plan = replace(plan, refits=settings.refits(len(manifest.train_targets), manifest.strata_count))
            needed = planner.expected_bytes(plan, done, scored)
            reporter.say(plan_line(plan, settings, planner.workers, needed, genomes.problem.shrink))
            _check_room(request, needed)
            contributions = _contributions(run, manifest) if settings.breeds_for_ensemble else None
            return Search(
                settings,
                planner.genomes,
                plan,
                history,
                budget.networks,
                planner.workers,
                contributions,
                imported,
                numbers,
            )

        if transfer and deadline is not None:
            deadline -= min(_SECONDS_FOR_A_PRETRAINED_MODEL, 0.05 * (budget.seconds or 0))
        search = MixedSearch(transfer, from_scratch) if transfer else from_scratch(deadline and deadline - time.time())
        with reporter.tracking(budget, request.began - used.seconds, used.trained):
            master.run(search, deadline)
        if search.exhausted:
            reporter.say("The search ended early: it found no untried genome in the space.")


def _time_limit(deadline: float, scored: int, spent: float, speed: Speed) -> TimeLimit:
    return TimeLimit(max(deadline - time.time(), 0.001), speed, scored, spent)


def _check_room(request: SearchRequest, needed: int) -> None:
    if min(needed, request.disk_bytes or needed) > (free := shutil.disk_usage(folder := request.run.folder).free):
        warn(
            f"The networks need about {readable_size(needed)}, and {folder} has {readable_size(free)} free. "
            "Free some space, or give --disk."
        )


def _contributions(run: Run, manifest: Manifest) -> Contributions:
    labels = manifest.validation_targets

    def logits(network_id: str) -> np.ndarray:
        try:
            return read_logits(run.network(network_id), "validation")
        except DamagedFileError as error:
            warn(f"{error} It counts as adding nothing.")
            return np.zeros((len(labels), manifest.task.output_size))

    return Contributions(manifest.task, logits, labels)


def _open_run(run: Run, dataset: Dataset, new_settings: Settings | None, reporter: Reporter) -> Manifest:
    """Create or reopen the run. Nothing is written until the data has passed its checks."""
    if new_settings:
        run.create(new_settings)
    store_dataset(run, dataset)
    for line in (*data_lines(dataset), *dataset.notes):
        (warn if line in dataset.doubts else reporter.say)(printable(line))
    return read_manifest(run)


def run_retraining(runs: Sequence[Run], copies: int, workers: Workers, reporter: Reporter) -> list[str]:
    began, pool = time.time(), load_pool(runs)
    winner = pool.ranking()[0]
    existing, file = len(pool.copies_of(winner)), Path(winner.source)
    run = run_holding(file, runs)
    reporter.say(f"The best network is {winner.id} in {run.folder}. It has {existing} of {copies} copies.")
    if existing < copies:
        require_sound_cache(run, read_manifest(run))
        budget = Budget(networks=copies)
        with claiming(run) as claim:
            retraining = Retraining(run.read_settings(), take_over(run), file.stem, copies - existing)
            with (
                RunWriter(run, claim, workers, reporter).master("retrain", budget, began) as master,
                reporter.tracking(budget, began, existing),
            ):
                master.run(retraining)
    return [copy.id for copy in load_pool(runs).copies_of(winner)[:copies]]


def take_over(run: Run) -> History:
    """Load a claimed run's history, and clear what a killed job left behind."""
    history = load_history(run)
    run.remove_leftovers(finished=history.trials.keys())
    return history
