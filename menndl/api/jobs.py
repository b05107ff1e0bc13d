"""Wire a master to its run: start, resume or extend a search, or retrain its winner."""

import math
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import joblib
import scipy.linalg  # noqa: F401  (threadpool_limits reaches only the libraries that are loaded)
from threadpoolctl import threadpool_limits

from menndl.analysis.ensembles import members_so_far
from menndl.api.arguments import SearchRequest
from menndl.data.dataset import Dataset, Manifest
from menndl.errors import DiskFullError, MenndlError, printable, warn
from menndl.evolution import portfolio
from menndl.evolution.assembly import SearchJob
from menndl.evolution.budget import BudgetAccount
from menndl.evolution.master import Master
from menndl.evolution.policy import Trunks
from menndl.evolution.retraining import Retraining
from menndl.evolution.workers import Workers
from menndl.genome.backbones import BACKBONES
from menndl.genome.cnn import CnnFamily
from menndl.genome.genes import SHORTEST_FOR_SPECTROGRAM
from menndl.genome.repair import within_limits
from menndl.genome.segmenters import SegmenterFamily, can_encode
from menndl.genome.simple import MOST_OUTPUTS, simple_genome
from menndl.genome.space import Problem, spectrogram_problem
from menndl.genome.transfer import HeadFamily
from menndl.report.progress import Reporter, data_lines
from menndl.settings import Settings, resolve_settings
from menndl.store.claim import Claim, claiming
from menndl.store.data_file import read_manifest, store_dataset
from menndl.store.disk_budget import DiskBudget
from menndl.store.history import History, best_genomes, load_history
from menndl.store.image_cache import require_sound_cache
from menndl.store.journal import Began, Budget, Ended, Event, Journal, Planned, Reported, WeightsDropped
from menndl.store.migrations import load_for_run
from menndl.store.pooling import load_pool
from menndl.store.run import Run, run_holding
from menndl.store.run_weights import RunWeights
from menndl.store.trial import Role
from menndl.support.signals import Stopped
from menndl.support.units import readable, readable_size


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
            has_warned = False

            def record(event: Event) -> None:
                nonlocal has_warned
                self.claim.require_held()
                journal.append(event)
                self.reporter.observe(event)
                if isinstance(event, Reported):
                    for checkpoint in self.run.checkpoints(event.trial.id):
                        checkpoint.unlink(missing_ok=True)
                if isinstance(event, Planned) and not has_warned:
                    has_warned = self._lacks_room(event.plan.expected_bytes)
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

    def _lacks_room(self, needed: int) -> bool:
        free = shutil.disk_usage(self.run.folder).free
        if lacks := min(needed, self.disk.limit if self.disk else needed) > free:
            warn(
                f"The networks need about {readable_size(needed)}, and {self.run.folder} has {readable_size(free)} "
                "free. Free some space, or give --disk."
            )
        return lacks

    def make_room(self) -> None:
        dropped: Iterator[WeightsDropped] = self.disk.make_room(self.clock()) if self.disk else iter(())
        for event in dropped:
            with closing(Journal(self.run.journal)) as journal:
                journal.append(event)


def run_search(request: SearchRequest, workers: Workers, reporter: Reporter, needed_after: Sequence[str] = ()) -> None:
    """Search. The modules `needed_after` it are loaded while the workers start, so that none delays its end."""
    run, imported = request.run, best_genomes(request.earlier_run) if request.earlier_run else []
    if not run.exists():
        run.require_room()
    with claiming(run) as claim:
        history = take_over(run)
        stored = run.read_settings() if run.exists() else None
        # A run in which nothing was ever tried may still take corrected settings.
        fixed = stored if history.candidates else None
        settings = resolve_settings(request.config, request.flags, fixed)
        weights = RunWeights(run, settings.pretrained, workers.stop, reporter.say)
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
        sides = dataset.manifest.preprocessing.image_shape[1:]
        if settings.pretrained not in ("auto", "none") and len(sides) == 1 and sides[0] < SHORTEST_FOR_SPECTROGRAM:
            raise MenndlError(
                f"Pretrained networks take images or volumes, or the spectrograms of signals of at least "
                f"{SHORTEST_FOR_SPECTROGRAM} samples. These signals have {sides[0]}. Leave out --pretrained."
            )
        manifest = _open_run(run, dataset, settings if settings != stored else None, reporter)
        # The workers map the run's own copy.
        del dataset
        weights.restore(history)
        if manifest.split and not (settings.shares_validation or manifest.task.gives_masks):
            warn("The paper protocol splits at random, so near copies will cross its splits and inflate each fitness.")
        job = _job(run, settings, manifest, history, BudgetAccount(request.budget, history), weights)
        for module in needed_after:
            import_module(module)
        job = replace(job, imported=imported, cores=joblib.cpu_count(), may_lose_weights=disk is not None)
        _search(job, writer, request.began)


def _job(
    run: Run, settings: Settings, data: Manifest, history: History, account: BudgetAccount, weights: RunWeights
) -> SearchJob:
    problem = Problem(data.preprocessing.image_shape, data.task.output_size, settings.searched_space())
    if data.task.gives_masks:
        return _segmenting_job(settings, data, problem, history, account, weights)
    labelled, held_out = len(data.train_targets), len(data.validation_indices)
    steps = portfolio.portfolio_for(problem.dims, problem.has_spectrograms)

    def family(own: Problem, arm: str) -> CnnFamily:
        return CnnFamily(own, labelled - held_out, first_designs=portfolio.designs_of(arm, steps))

    on_spectrograms = None
    if problem.has_spectrograms and settings.follows_portfolio:
        own = spectrogram_problem(problem.image_shape, problem.outputs, settings.searched_space())
        # The user's limits may leave no room for a network beside the spectrogram.
        with suppress(MenndlError):
            next(family(own, portfolio.ON_SPECTROGRAMS).designs(1, 1, timed=False))
            on_spectrograms = family(own, portfolio.ON_SPECTROGRAMS)
    # A run that an earlier release began on volumes had no random filters.
    has_trunks = settings.may_use_pretrained and (problem.dims < 3 or data.description)
    simple = simple_genome(problem.image_shape, labelled)
    is_affordable = data.task.output_size <= MOST_OUTPUTS and within_limits(problem.cost(simple), problem)
    return SearchJob(
        settings,
        family(problem, portfolio.FROM_SCRATCH),
        labelled - held_out,
        held_out,
        data.test_images,
        history,
        account,
        steps,
        trunks=(HeadFamily(problem, labelled), weights) if has_trunks else None,
        on_spectrograms=on_spectrograms,
        refits=settings.refits(labelled, data.strata_count, 0 if data.groups is None else held_out),
        simple=simple if settings.has_simple_models and is_affordable else None,
        predicts_numbers=not data.task.gives_probabilities,
        members=partial(members_so_far, run),
        reread=(lambda: (load_history(run), load_pool([run]))) if settings.distils else None,
    )


def _segmenting_job(
    settings: Settings, data: Manifest, problem: Problem, history: History, account: BudgetAccount, weights: RunWeights
) -> SearchJob:
    """Make a job that counts its images in patches. Its one arm has decoders on a backbone too, if one can be had."""
    patch, layout = problem.image_shape[1:], data.layouts["train"]
    backbone = weights.named or BACKBONES[Trunks.FOR_SEGMENTING]
    if not (suits := can_encode(backbone, problem.image_shape)) and weights.named:
        raise MenndlError("Only a convolutional backbone can segment, and only images. Leave out --pretrained.")
    has_backbone = suits and settings.may_use_pretrained and weights.fetch(backbone, wait=True)
    spacing = (data.description and data.description.spacing) or (1.0,) * len(patch)
    patches, tested = layout.patches_in_an_epoch(patch), data.layouts["test"].pixels.sum() if data.test_images else 0
    return SearchJob(
        settings.model_copy(update={"bags": False}),
        SegmenterFamily(problem, patches, spacing, backbone if has_backbone else None),
        patches,
        math.ceil(layout.pixels[data.validation_indices].sum() / math.prod(patch)),
        math.ceil(tested / math.prod(patch)),
        history,
        account,
        refits=settings.refits(len(data.train_targets), data.task.output_size),
        gives_masks=True,
    )


def _search(job: SearchJob, writer: RunWriter, began: float) -> None:
    used, reporter, folder = job.account, writer.reporter, writer.run.folder
    if used.is_used_up():
        reporter.say(f"{folder} has used its budget, with {used.trained} networks. Give a larger one to extend it.")
        return
    if used.trained:
        reporter.say(f"Resuming after {used.trained} networks and {readable(used.seconds)}.")
    reporter.say(f"Searching with the {job.settings.protocol} protocol and seed {job.settings.seed}.")
    reporter.track(used.budget, began - used.seconds, used.trained)
    # The predictor's matrices are small, and the cores belong to the workers.
    with writer.master("search", used.budget, began) as master, threadpool_limits(1, "blas"):
        if job.run(master, began):
            reporter.say("The search ended early: it found no untried genome in the space.")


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
            reporter.track(budget, began, existing)
            with RunWriter(run, claim, workers, reporter).master("retrain", budget, began) as master:
                master.run(retraining)
    return [copy.id for copy in load_pool(runs).copies_of(winner)[:copies]]


def take_over(run: Run) -> History:
    """Load a claimed run's history, and clear what a killed job left behind."""
    history = load_history(run)
    run.remove_leftovers(finished=history.trials.keys())
    return history
