"""Kill a running search at random moments, and check after each kill that nothing stored was lost or harmed."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from random import Random

import h5py
import numpy as np
import psutil
from sklearn.datasets import load_digits

import menndl

# Trainings this short spend much of their time on writing, which is where a kill can do harm.
SETTINGS = "seed = 0\nepochs = 0.2\npredictor = false\n[space]\nmax_macs = 300_000\n"
KINDS = (("local", "worker"), ("MPI", "master"), ("local", "master"), ("MPI", "worker"))
SHARE_DURING_START_UP = 0.15


def wait_until(condition: Callable[[], object], what: str) -> None:
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up, f"waited in vain until {what}"
        time.sleep(0.02)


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
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "settings.toml").write_text(SETTINGS)
        digits, data = load_digits(), folder / "digits.npz"
        np.savez(data, x_train=digits.images, y_train=digits.target)
        self._line = [sys.executable, "-m", "menndl", "search", str(data), "--out", str(self.run), "--quiet"]
        self._line += ["--pretrained", "none"]
        self._line += ["--device", "cpu", "--config", str(folder / "settings.toml")]

    def files(self) -> list[Path]:
        return list(self.run.glob("networks/*/*.h5"))

    def kill(self, launch: str, target: str) -> None:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        launcher, workers = ([mpiexec, "-n", "2"], "1") if launch == "MPI" else ([], "2")
        line = [*launcher, *self._line, "--workers", workers, "--networks", "1000000"]
        with psutil.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as job:
            try:
                wait_until(lambda: len(running(job, "menndl.runtime.child")) == 2, "the workers started")
                if not self.digests or self._rng.random() > SHARE_DURING_START_UP:
                    self._await_a_network()
                time.sleep(self._rng.random())
                if target == "worker":
                    self._rng.choice(running(job, "menndl.runtime.child")).kill()
                    self._await_a_network()
            finally:
                # A dead rank takes the job with it, whether it is the master or not.
                everyone = [job, *job.children(recursive=True)]
                self._rng.choice(running(job, "menndl")).kill()
        wait_until(lambda: all(map(has_ended, everyone)), "no process was left")

    def _await_a_network(self) -> None:
        before = len(self.files())
        wait_until(lambda: len(self.files()) > before, "the search went on")

    def check(self) -> None:
        digests = {path: hashlib.sha256(path.read_bytes()).digest() for path in self.files()}
        assert self.digests.items() <= digests.items(), "a finished network was lost or changed"
        for path in digests.keys() - self.digests.keys():
            with h5py.File(path) as file:
                assert all(each[()].size for group in ("weights", "logits") for each in file[group].values())
                assert file.attrs["id"] == path.stem
        self.digests, status = digests, menndl.status(self.run)
        assert (status.trained, status.running, status.damaged) == (len(digests), 0, []), status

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
    parser.add_argument("--kills", type=int, default=100, help="of a master or rank; in half, a worker goes first")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    search = KilledSearch(arguments.folder, Random(arguments.seed))
    kills = list(islice(cycle(KINDS), arguments.kills))
    for kill in kills:
        search.kill(*kill)
        search.check()
    search.finish()
    kinds = ", ".join(f"{count} {' '.join(kill)}" for kill, count in Counter(kills).items())
    print(f"{len(kills)} kills ({kinds}): all {len(search.digests)} networks are whole and counted.")


if __name__ == "__main__":
    main()
