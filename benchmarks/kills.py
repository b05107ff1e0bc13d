"""Kill a running search at random moments, and check after each kill that nothing stored was lost or harmed.

Checkpoints are written a thousand times as often as usual. None may go back a step, or vanish before its network is
stored, so a kill costs a training no more than the time since its last checkpoint.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from random import Random

import h5py
import numpy as np
import psutil
from sklearn.datasets import load_digits

import menndl
from menndl.store.history import load_history
from menndl.store.run import Run

# Trainings this short spend much of their time on writing, which is where a kill can do harm.
SETTINGS = "seed = 0\nepochs = 1\npredictor = false\n[space]\nmax_macs = 300_000\n"
FREQUENT_CHECKPOINTS = """\
import sys
if "menndl.runtime.child" in sys.orig_argv:
    from menndl.support.collector import collector_paused
    with collector_paused():
        import menndl.training.hooks as hooks
    hooks.CHECKPOINT_SECONDS /= 1000
"""
SHARE_DURING_START_UP = 0.15


def wait_until(condition: Callable[[], object], what: str) -> None:
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up, f"waited in vain until {what}"
        time.sleep(0.1)


def has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def running(job: psutil.Process, module: str) -> list[psutil.Process]:
    found = []
    for process in [job, *job.children(recursive=True)]:
        with suppress(psutil.Error):
            line = process.cmdline()
            found += [process] if line[:1] == [sys.executable] and module in line else []
    return found


class KilledSearch:
    def __init__(self, folder: Path, rng: Random) -> None:
        self.run, self._rng = folder / "run", rng
        self.digests: dict[Path, bytes] = {}
        self._steps: dict[str, int] = {}
        self.jobs_killed = self.workers_killed = 0
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "sitecustomize.py").write_text(FREQUENT_CHECKPOINTS)
        self._environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
        (folder / "settings.toml").write_text(SETTINGS)
        digits, data = load_digits(), folder / "digits.npz"
        np.savez(data, x_train=digits.images, y_train=digits.target)
        self._line = [sys.executable, "-m", "menndl", "search", str(data), "--out", str(self.run), "--quiet"]
        self._line += ["--pretrained", "none"]
        self._line += ["--device", "cpu", "--config", str(folder / "settings.toml")]

    def files(self) -> list[Path]:
        return list(self.run.glob("networks/*/*.h5"))

    def kill(self, launch: str, worker_kills: int) -> None:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        launcher, workers = ([mpiexec, "-n", "2"], "1") if launch == "MPI" else ([], "2")
        line = [*launcher, *self._line, "--workers", workers, "--networks", "1000000"]
        with psutil.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=self._environment) as job:
            try:
                wait_until(lambda: len(running(job, "menndl.runtime.child")) == 2, "the workers started")
                if self.digests and not worker_kills and self._rng.random() < SHARE_DURING_START_UP:
                    time.sleep(self._rng.random())
                    return
                self._await_progress()
                for left in range(worker_kills, 0, -2):
                    for worker in self._rng.sample(running(job, "menndl.runtime.child"), min(2, left)):
                        time.sleep(self._rng.random() / 5)
                        worker.kill()
                        self.workers_killed += 1
                    self._await_progress()
                time.sleep(self._rng.random() / 2)
            finally:
                # A dead rank takes the job with it, whether it is the master or not.
                everyone = [job, *job.children(recursive=True)]
                self._rng.choice(running(job, "menndl")).kill()
                self.jobs_killed += 1
                wait_until(lambda: all(map(has_ended, everyone)), "no process was left")

    def _await_progress(self) -> None:
        """Wait until two trainings have got further, and so has each that a kill has interrupted."""
        before, stored = dict(self._check_checkpoints()), {path.stem for path in self.files()}
        advanced = set()

        def has_gone_on() -> bool:
            advanced.update(name for name, step in self._check_checkpoints().items() if step > before.get(name, 0))
            advanced.update({path.stem for path in self.files()} - stored)
            if len(advanced) < 2:
                return False
            return {trial.id for trial in load_history(Run(self.run), skim=True).retried} <= advanced | stored

        wait_until(has_gone_on, "the search went on")

    def _check_checkpoints(self) -> dict[str, int]:
        steps, run = {}, Run(self.run)
        for name in self._steps.keys() | {path.stem for path in self.run.glob("checkpoints/[!.]*.h5")}:
            with suppress(FileNotFoundError), run.checkpoint(name).open("rb") as opened, h5py.File(opened) as file:
                steps[name] = json.loads(file.attrs["position"])["step"]
            is_kept = steps.get(name, -1) >= self._steps.get(name, 0) or run.network(name.partition(".")[0]).exists()
            assert is_kept, f"{name} lost its checkpoint, or went back from step {self._steps.get(name)}"
        self._steps = steps
        return steps

    def check(self) -> None:
        digests = {path: hashlib.sha256(path.read_bytes()).digest() for path in self.files()}
        assert self.digests.items() <= digests.items(), "a finished network was lost or changed"
        for path in digests.keys() - self.digests.keys():
            with h5py.File(path) as file:
                assert all(each[()].size for group in ("weights", "logits") for each in file[group].values())
                assert file.attrs["id"] == path.stem
        self.digests, status = digests, menndl.status(self.run)
        assert (status.trained, status.running, status.damaged) == (len(digests), 0, []), status
        self._check_checkpoints()

    def finish(self) -> None:
        wanted = len(self.digests) + menndl.status(self.run).interrupted + 1
        subprocess.run([*self._line, "--networks", str(wanted)], check=True, stdout=subprocess.DEVNULL)
        self.check()
        status = menndl.status(self.run)
        assert (status.trained, status.interrupted, status.state) == (wanted, 0, "finished"), status
        assert not list(self.run.glob("*/**/.*")), "a temporary file was left"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the run")
    parser.add_argument("--kills", type=int, default=1000, help="of workers and of whole jobs")
    parser.add_argument("--worker-kills", type=int, default=18, help="in every second job, before it is killed itself")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    search = KilledSearch(arguments.folder, Random(arguments.seed))
    kinds = cycle(zip(("local", "MPI", "MPI", "local"), (arguments.worker_kills, 0) * 2, strict=True))
    while (left := arguments.kills - search.jobs_killed - search.workers_killed) > 0:
        launch, worker_kills = next(kinds)
        search.kill(launch, min(worker_kills, left - 1))
        search.check()
    search.finish()
    print(
        f"{arguments.kills} kills, {search.workers_killed} of workers and {search.jobs_killed} of jobs: all "
        f"{len(search.digests)} networks are whole and counted, and no checkpoint was lost."
    )


if __name__ == "__main__":
    main()
