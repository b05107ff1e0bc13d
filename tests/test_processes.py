"""The command line, with real worker processes."""

import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from helpers import command, command_json, wait_until, workers_of

import menndl
from menndl.evolution.workers import Assignment
from menndl.runtime.executor import Executor
from menndl.runtime.local import LocalWorkers
from menndl.runtime.slots import Slot
from menndl.store.history import load_history
from menndl.store.run import Run
from menndl.support.signals import StopRequest


def test_fit_works_with_no_mpi_installed(quick_config, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not installed')")
    run, environment = tmp_path / "my [red] run", os.environ | {"PYTHONPATH": str(tmp_path), "SLURM_NTASKS": "4"}
    report = command_json(
        "fit", "digits", "--out", run, "--networks", 3, "--workers", 2, "--config", quick_config, env=environment
    )
    assert report.keys() >= {
        "members",
        "weights",
        "validation_accuracy",
        "test_accuracy",
        "union_accuracy",
        "diversity",
    }
    assert menndl.load_model(run).members == report["members"]
    status = command_json("status", run)
    assert (status["trained"], status["failed"], status["generations"], status["state"]) == (3, 0, 1, "finished")
    assert 0 < status["utilisation"] <= 1
    assert status["best"]["id"] in command("status", run).stdout
    assert f"{report['test_accuracy']:.2%}" in command("ensemble", run, "--method", "greedy").stdout


def test_a_script_needs_no_main_guard(digits_file, quick_config, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, menndl\nprint(menndl.search(*sys.argv[1:3], networks=1, config=sys.argv[3]).trained)"
    )
    done = subprocess.run(
        [sys.executable, script, digits_file, tmp_path / "run", quick_config], capture_output=True, text=True
    )
    assert done.stdout == "1\n"
    assert "on validation" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_candidate_that_raises_is_a_failure_with_its_traceback(run):
    (run / "cache" / "train.npy").write_bytes(b"")
    candidate = next(iter(load_history(Run(run)).candidates.values()))
    failure = Executor(Slot("cpu", 1)).execute(Assignment(run, candidate, None), 0).outcome
    assert failure.cause.startswith("DamagedFileError")
    assert "map_images" in failure.traceback


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("search missing.npz --out new --device cpu", "missing.npz does not exist"),
        ("search digits --out new --time soon", "--time is 'soon'"),
        ("search digits --out new --networks 0", "--networks is 0"),
        ("search digits --out new --protocol slow", "--protocol"),
        ("fit digits --out new --config missing.toml --device cpu", "missing.toml"),
        ("fit digits --out run/journal.jsonl/new --device cpu", "journal.jsonl"),
        ("search digits --out new --disk 1,5GB", "--disk is '1,5GB'"),
        ("status new", "new is not a run"),
        ("ensemble run -k 7", "only 6"),
        ("ensemble run --out run/journal.jsonl/a.h5", "not a folder that you may write to"),
        ("ensemble run -k 0", "-k is 0"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(run, line, cause):
    done = command(*line.split(), cwd=run.parent)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not (run.parent / "new").exists()


def test_a_workers_waiting_threads_spin_only_briefly():
    before = set(workers_of(psutil.Process()))
    with closing(LocalWorkers([Slot("cpu", 2)], 600, StopRequest())):
        [worker] = wait_until(lambda: set(workers_of(psutil.Process())) - before)
        assert worker.environ()["GOMP_SPINCOUNT"] == "30000"
