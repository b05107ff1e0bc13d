"""Signals, kills and rival masters."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import h5py
import pytest
from helpers import have_ended, mpiexec, started, stored, training_workers

import menndl
from menndl.store import claim
from menndl.store.history import load_history
from menndl.store.journal import HEARTBEAT_SECONDS, Began, Budget, Heartbeat, Journal
from menndl.store.run import Run
from menndl.training.step import TrainingStep

SLOW = "epochs = 10_000\n[space]\nmax_macs = 300_000\n"


def checkpointed_steps(run):
    steps = {}
    for path in run.glob("checkpoints/*.h5"):
        with h5py.File(path) as file:
            steps[path.stem] = json.loads(file.attrs["position"])["step"]
    return steps


def test_each_signal_checkpoints_and_any_number_of_ranks_goes_on_from_there(digits_file, quick, tmp_path):
    (tmp_path / "slow.toml").write_text(SLOW)
    run, before = tmp_path / "run", {}
    line = ("search", digits_file, "--out", run, "--config", tmp_path / "slow.toml", "--networks", 2, "--device", "cpu")
    rounds = [
        (mpiexec(2), 1, lambda job, workers: job.send_signal(signal.SIGUSR1), 75),
        ((), 2, lambda job, workers: os.killpg(job.pid, signal.SIGINT), 130),
        (mpiexec(2), 1, lambda job, workers: workers[1].parent().terminate(), 143),
    ]
    for launcher, workers_each, send, exit_status in rounds:
        with started(*line, "--workers", workers_each, launcher=launcher) as job:
            workers = training_workers(job, 2)
            with pytest.raises(menndl.MenndlError, match="in use by process"):
                menndl.search(digits_file, run, **quick)
            send(job, workers)
            log = job.communicate(timeout=90)[1]
        assert (job.returncode, log.count("The same command resumes"), "Traceback" in log) == (exit_status, 1, False)
        assert have_ended(workers)
        status, steps = menndl.status(run), checkpointed_steps(run)
        assert (status.state, status.running, status.interrupted, status.failed) == ("stopped", 0, 2, 0)
        assert len(steps) == 2
        assert all(steps[name] > step for name, step in before.items())
        before = steps


def test_a_seeded_search_that_is_stopped_and_resumed_ends_as_if_it_never_was(fitted, digits_file, quick, tmp_path):
    def interrupt_the_third_network():
        while not (tmp_path / "journal.jsonl").exists() or menndl.status(tmp_path).trained < 2:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=interrupt_the_third_network, daemon=True).start()
    with pytest.raises(SystemExit, match="75"):
        menndl.fit(digits_file, tmp_path, networks=6, seed=1, **quick)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert menndl.status(tmp_path).trained < 6
    menndl.fit(digits_file, tmp_path, **quick)
    resumed, whole = (
        {name: each["test"].tobytes() for name, each in stored(run).items()} for run in (tmp_path, fitted[0])
    )
    assert resumed == whole


def test_a_resumed_training_records_all_of_its_time(digits_file, quick, tmp_path, monkeypatch):
    # Each step takes at least this long, so the steps give a least time that no noise can undercut.
    step_seconds, take_step, steps = 0.02, TrainingStep.__call__, count(1)

    def slow_step(*arguments):
        time.sleep(step_seconds)
        if next(steps) == 35:
            os.kill(os.getpid(), signal.SIGUSR1)
        return take_step(*arguments)

    monkeypatch.setattr(TrainingStep, "__call__", slow_step)
    with pytest.raises(SystemExit, match="75"):
        menndl.search(digits_file, tmp_path, networks=1, seed=1, **quick)
    status = menndl.search(digits_file, tmp_path, **quick)
    [network], [trial] = stored(tmp_path).values(), load_history(Run(tmp_path)).trials.values()
    assert network["seconds"] == menndl.networks(tmp_path).seconds[0] == status.arms["from scratch"].seconds
    assert network["seconds"] >= step_seconds * network["cumulative_steps"]
    assert trial.earlier_seconds >= 35 * step_seconds and status.utilisation <= 1


def test_random_kills_lose_nothing(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks" / "kills.py"
    done = subprocess.run(
        [sys.executable, script, tmp_path, "--kills", "3", "--worker-kills", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("3 kills, 1 of workers")


def test_masters_that_start_together_never_hold_a_run_together(tmp_path):
    barrier, holders = threading.Barrier(4), []

    def contend(_):
        barrier.wait()
        try:
            with claim.claiming(Run(tmp_path)):
                holders.append(began := time.monotonic())
                time.sleep(1.5)
                return max(holders) == began
        except menndl.MenndlError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(contend, range(4))) == {True, None}


def test_a_master_on_another_host_is_judged_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(claim, "HEARTBEAT_TIMEOUT", 1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(claim.socket, "gethostname", lambda: "other-node")
        remote = claim.Claim(Run(tmp_path))
        remote.take()
    with pytest.raises(menndl.MenndlError, match="on other-node"), claim.claiming(Run(tmp_path)):
        pass
    [note] = tmp_path.iterdir()
    left_behind = note.read_bytes()
    remote.release()
    note.write_bytes(left_behind)
    with claim.claiming(Run(tmp_path)):
        assert not note.exists()


@pytest.mark.parametrize("skew", [-120, -30, 30, 120])
def test_a_clock_that_is_off_does_not_evict_a_live_master(tmp_path, monkeypatch, skew):
    """Lustre stamps a file by the clock of the host that touches it."""
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(claim, "HEARTBEAT_TIMEOUT", 5)
    monkeypatch.setattr(claim, "_LONGEST_BACK_OFF", 0)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(claim.socket, "gethostname", lambda: "other-node")
        (remote := claim.Claim(Run(tmp_path))).take()
    [note], changed_at = tmp_path.iterdir(), claim._changed_at
    monkeypatch.setattr(claim, "_changed_at", lambda path: changed_at(path) + skew * (path == note))
    with pytest.raises(menndl.MenndlError, match="on other-node"), claim.claiming(Run(tmp_path)):
        pass
    remote.require_held()
    remote.release()


def test_the_journals_heartbeat_reaches_the_file_server_and_is_read_with_room_for_clocks(run, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    with closing(Journal(Run(run).journal)) as journal:
        journal.append(Began(time.time() - 300, "search", Budget(), 1, "other-node", 1))
        assert menndl.status(run).state == "stopped"
        journal.append(Heartbeat(time.time() - 30 - HEARTBEAT_SECONDS))
        assert (menndl.status(run).state, synced[-1]) == ("running", Run(run).journal.stat().st_size)
