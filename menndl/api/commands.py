"""One typed function for each command. Under MPI, call `fit`, `search` and `retrain` on every rank."""

import os
import sys
from collections.abc import Callable, Sequence
from time import time as now
from typing import Literal, TypeVar

from ensemble.evaluation import EnsembleReport
from menndl.analysis.ensembles import build_ensemble
from menndl.analysis.status import RunStatus, read_status
from menndl.api.arguments import PathName, SearchRequest, as_path, as_runs, data_options
from menndl.api.jobs import run_retraining
from menndl.api.offline import report
from menndl.batch.request import JobRequest, Launcher
from menndl.batch.script import SchedulerName, write_script
from menndl.data.readers.raw import DataOptions, ImageSize
from menndl.errors import MenndlError, require_positive, user_errors, warn
from menndl.evolution.workers import Workers
from menndl.report.progress import Reporter
from menndl.runtime.doctor import Diagnosis, diagnose
from menndl.runtime.launch import launch
from menndl.runtime.library import installed_launcher
from menndl.runtime.slots import HANG_SECONDS, Hardware, one_device
from menndl.settings import Augment, Protocol
from menndl.store.journal import Budget
from menndl.store.run import Run
from menndl.supermodel.request import RecipeName, SkillSelection, SupermodelReport, supermodel_request
from menndl.support.units import Duration, Size, to_bytes, to_seconds

Method = Literal["top-k", "top1x", "greedy"]
Combine = Literal["softmax", "vote", "logits"]
Result = TypeVar("Result")


def fit(
    data: PathName,
    out: PathName,
    *,
    time: Duration | None = None,
    networks: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    protocol: Protocol | None = None,
    augment: Augment | None = None,
    device: str = "auto",
    config: PathName | None = None,
    size: ImageSize | None = None,
    skip_bad: bool = False,
    label_column: str | None = None,
    group_column: str | None = None,
    disk: Size | None = None,
    hang_after: Duration = HANG_SECONDS,
    debug: bool = False,
    quiet: bool = False,
) -> EnsembleReport:
    """Search, choose an ensemble and write `model.h5` and `report.html` in `out`, all within `time`."""
    reading = data_options(size, skip_bad, label_column, group_column)
    request = _request(data, out, time, networks, config, disk, reading, seed=seed, protocol=protocol, augment=augment)
    hardware, run = _hardware(workers, device, debug, networks, hang_after), request.run
    return _search_then(lambda: _model_and_report(run), request, hardware, quiet)


def search(
    data: PathName,
    out: PathName,
    *,
    time: Duration | None = None,
    networks: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    protocol: Protocol | None = None,
    augment: Augment | None = None,
    device: str = "auto",
    config: PathName | None = None,
    size: ImageSize | None = None,
    skip_bad: bool = False,
    label_column: str | None = None,
    group_column: str | None = None,
    disk: Size | None = None,
    hang_after: Duration = HANG_SECONDS,
    debug: bool = False,
    quiet: bool = False,
) -> RunStatus:
    """Evolve networks into `out`. Called again it resumes, and with a larger budget it extends."""
    reading = data_options(size, skip_bad, label_column, group_column)
    request = _request(data, out, time, networks, config, disk, reading, seed=seed, protocol=protocol, augment=augment)
    hardware = _hardware(workers, device, debug, networks, hang_after)
    return _search_then(lambda: read_status(request.run), request, hardware, quiet)


@user_errors()
def status(run: PathName) -> RunStatus:
    """The progress of a live or finished run."""
    return read_status(Run(as_path(run)))


def retrain(
    runs: PathName | Sequence[PathName],
    *,
    copies: int = 8,
    workers: int | None = None,
    device: str = "auto",
    hang_after: Duration = HANG_SECONDS,
    debug: bool = False,
    quiet: bool = False,
) -> list[str]:
    """Train the best genome afresh until it has this many copies, and return their ids."""
    require_positive(copies, "--copies")

    @user_errors()
    def work(pool: Workers) -> list[str]:
        return run_retraining(as_runs(runs), copies, pool, Reporter(quiet))

    return launch(work, _hardware(workers, device, debug, copies, hang_after))


@user_errors()
def ensemble(
    runs: PathName | Sequence[PathName],
    *,
    method: Method = "top-k",
    k: int | None = None,
    combine: Combine = "softmax",
    out: PathName | None = None,
) -> EnsembleReport:
    """Choose and measure an ensemble from stored logits, and save it as a model if `out` is given.

    `k` is 8 by default, or as many as there are.
    """
    return build_ensemble(as_runs(runs), method, k, combine, None if out is None else as_path(out))


@user_errors()
def supermodel(
    runs: PathName | Sequence[PathName],
    out: PathName,
    *,
    k: int | None = None,
    max_macs: int | None = None,
    protocol: Protocol = "fast",
    recipe: RecipeName | None = None,
    sparsity: float | None = None,
    tau: float | None = None,
    absolute_tau: bool = False,
    selection: SkillSelection | None = None,
    epochs: float | None = None,
    seed: int = 0,
    device: str = "auto",
    quiet: bool = False,
) -> SupermodelReport:
    """Merge `k` networks into one, within `max_macs` multiply-adds if given, and save it as the model `out`.

    `k` is 4 by default, or as many as there are. `protocol` gives the defaults of `recipe`, `sparsity` and `selection`.
    """
    request = supermodel_request(
        protocol,
        k=k,
        max_macs=max_macs,
        recipe=recipe,
        sparsity=sparsity,
        tau=tau,
        absolute_tau=absolute_tau,
        selection=selection,
        epochs=epochs,
        seed=seed,
    )
    # Imported here so that `import menndl` does not wait for torch.
    from menndl.supermodel.building import build_supermodel

    return build_supermodel(as_runs(runs), as_path(out), request, one_device(device), Reporter(quiet))


@user_errors()
def doctor(run: PathName = ".", *, workers: int | None = None, device: str = "auto") -> Diagnosis:
    """Check that a job could run here and write to `run`. Under MPI, call it on every rank."""
    return diagnose(as_path(run), Hardware(workers, device))


def job(
    scheduler: SchedulerName,
    command: Sequence[PathName] = ("doctor",),
    *,
    time: Duration = "1h",
    nodes: int = 1,
    gpus_per_node: int = 0,
    ranks_per_node: int | None = None,
    cores_per_rank: int = 4,
    account: str | None = None,
    queue: str | None = None,
    name: str = "menndl",
    array: int | None = None,
    launcher: Launcher = "auto",
    setup: Sequence[str] = (),
    python: PathName = sys.executable,
) -> str:
    """A batch script that runs a menndl command, such as `["fit", "images", "--out", "run"]`, until it is done."""
    request = JobRequest(
        tuple(os.fspath(word) for word in command),
        to_seconds(time),
        nodes,
        gpus_per_node,
        (gpus_per_node or 1) if ranks_per_node is None else ranks_per_node,
        cores_per_rank,
        account,
        queue,
        name,
        array,
        installed_launcher() if launcher == "auto" else launcher,
        tuple(setup),
        os.fspath(python),
    )
    return write_script(scheduler, request)


def _model_and_report(run: Run) -> EnsembleReport:
    summary = build_ensemble([run], None, None, "softmax", run.model)
    try:
        report(run.folder)
    except MenndlError as error:
        warn(f"The model is written, but not the report: {error}")
    return summary


def _search_then(finish: Callable[[], Result], request: SearchRequest, hardware: Hardware, quiet: bool) -> Result:
    # Imported here so that `status` does not wait for DEAP.
    from menndl.api.jobs import run_search

    @user_errors()
    def work(workers: Workers) -> Result:
        run_search(request, workers, Reporter(quiet))
        return finish()

    return launch(work, hardware)


def _request(
    data: PathName,
    out: PathName,
    time: Duration | None,
    networks: int | None,
    config: PathName | None,
    disk: Size | None,
    reading: DataOptions,
    **flags: object,
) -> SearchRequest:
    require_positive(networks, "--networks")
    budget = Budget(None if time is None else to_seconds(time), networks)
    settings_file, disk_bytes = None if config is None else as_path(config), None if disk is None else to_bytes(disk)
    return SearchRequest(as_path(data), Run(as_path(out)), budget, settings_file, flags, now(), disk_bytes, reading)


def _hardware(workers: int | None, device: str, debug: bool, useful: int | None, hang_after: Duration) -> Hardware:
    return Hardware(workers, device, debug, useful, to_seconds(hang_after, "--hang-after"))
