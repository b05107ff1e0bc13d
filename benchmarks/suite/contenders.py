"""Who can be run on the suite: any commit of menndl, with any flags, and the rivals."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from benchmarks.suite.datasets import Dataset, Kind

REPOSITORY = Path(__file__).parents[2]
_RIVAL_SCRIPTS = REPOSITORY / "benchmarks" / "rivals"
# A contender that takes this long beyond its budget has hung.
_MOST_EXTRA_SECONDS = 1800
# The word after a revision that asks for a run in three jobs, and the share of the budget at which each job ends.
EXTENDED, _ENDS_OF_JOBS = "extended", (0.25, 0.5, 1)


@dataclass(frozen=True)
class Job:
    """One run of a contender. It writes its test predictions and its log into `folder`."""

    dataset: Dataset
    budget: int
    seed: int
    work: Path
    folder: Path

    @property
    def predictions(self) -> Path:
        return self.folder / "predictions.npy"

    def call(self, command: list[object], log: IO[str], environment: dict[str, str] | None = None) -> str:
        """Run a program outside the repository, so that it cannot import this checkout, and return its output."""
        variables = os.environ | (environment or {})
        # Compiling the libraries anew would be charged to every run.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        return subprocess.run(
            [str(part) for part in command],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            check=True,
            cwd=self.folder,
            env=variables,
            timeout=self.budget + _MOST_EXTRA_SECONDS,
        ).stdout


@dataclass(frozen=True)
class Outcome:
    """The seconds from a program's start to its finished model, and what it says of that model."""

    fit_seconds: float
    details: str


@dataclass(frozen=True)
class Rival:
    """A script of benchmarks/rivals.

    Attributes:
        name: Its name in commands and results.
        script: Its file.
        kinds: The kinds of data set that it is run on.
        environment: The virtual environment that it needs, under `environments` in the work folder.
        uses_budget: Whether it trains for a given time. One that does not is run once, and stands for every budget.
        is_standard: Whether `run rivals` includes it. The others are run by name.
    """

    name: str
    script: str
    kinds: tuple[Kind, ...]
    environment: str = "rivals"
    uses_budget: bool = True
    is_standard: bool = True

    def suits(self, dataset: Dataset) -> bool:
        return dataset.kind in self.kinds

    def python(self, work: Path) -> Path:
        return work / "environments" / self.environment / "bin" / "python"

    def run(self, job: Job, log: IO[str]) -> Outcome:
        dataset, started = job.dataset, time.time()
        command = [self.python(job.work), _RIVAL_SCRIPTS / self.script, dataset.file(job.work), job.predictions]
        command += ["--task", dataset.task, "--dims", dataset.dims]
        command += ["--seconds", job.budget, "--seed", job.seed]
        log.write(job.call(command, log))
        said = json.loads(job.predictions.with_suffix(".json").read_text())
        return Outcome(said["fitted_at"] - started, said["details"])


_PREDICT = """
import sys, menndl, numpy
model, data, out = sys.argv[1:]
numpy.save(out, menndl.load_model(model).predict(numpy.load(data)["x_test"]))
"""


@dataclass(frozen=True)
class Commit:
    """menndl at a commit of this repository. It uses this environment's libraries.

    Attributes:
        commit: Its short hash.
        flags: Further flags for `fit`. A file among them is named by its path in the repository.
        is_extended: Whether the run is made with a quarter of the budget, and is then extended twice.
    """

    commit: str
    flags: tuple[str, ...] = ()
    is_extended: bool = False
    uses_budget = True

    @property
    def name(self) -> str:
        words = [self.commit, EXTENDED] if self.is_extended else [self.commit]
        return shlex.join([*words, *self.flags])

    def suits(self, dataset: Dataset) -> bool:
        return True

    def python(self, work: Path) -> Path:
        return Path(sys.executable)

    def checkout(self, work: Path) -> Path:
        """Unpack the commit and compile it, once."""
        folder = work / "commits" / self.commit
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                unfinished = folder.with_suffix(".unfinished")
                archive = folder.with_suffix(".tar")
                _git("archive", "--output", str(archive), self.commit, "menndl", "ensemble")
                with tarfile.open(archive) as tar:
                    tar.extractall(unfinished, filter="data")
                archive.unlink()
                subprocess.run([sys.executable, "-m", "compileall", "-q", unfinished], check=True)
                unfinished.rename(folder)
        return folder

    def run(self, job: Job, log: IO[str]) -> Outcome:
        dataset, data = job.dataset, job.dataset.file(job.work)
        environment = {"PYTHONPATH": str(self.checkout(job.work))}
        with tempfile.TemporaryDirectory(dir=job.work) as scratch:
            run = Path(scratch, "run")
            command = [sys.executable, "-m", "menndl", "fit", data, "--out", run, "--json"]
            command += ["--task", dataset.task, "--dims", dataset.dims]
            command += ["--seed", job.seed]
            command += [REPOSITORY / flag if (REPOSITORY / flag).is_file() else flag for flag in self.flags]
            started = time.time()
            for share in _ENDS_OF_JOBS if self.is_extended else [1]:
                report = job.call([*command, "--time", f"{share * job.budget:g}s"], log, environment)
            seconds = time.time() - started
            (job.folder / "report.json").write_text(report)
            job.call([sys.executable, "-c", _PREDICT, run / "model.h5", data, job.predictions], log, environment)
        return Outcome(seconds, f"{len(json.loads(report)['members'])} members")


Contender = Rival | Commit
_RIVALS = (
    Rival("convnext", "convnext.py", ("images",)),
    Rival("autogluon", "multimodal_predictor.py", ("images",), "autogluon"),
    Rival("nnunet", "nnunet.py", ("masks",)),
    Rival("unet", "unet.py", ("masks",)),
    Rival("multirocket-hydra", "multirocket_hydra.py", ("signals", "spectra"), uses_budget=False),
    Rival("forest", "forest.py", ("sound",), uses_budget=False),
    Rival("linear", "linear.py", ("spectra",), uses_budget=False),
    Rival("single-cnn", "single_cnn.py", ("volumes",)),
    Rival("probe", "probe.py", ("images",), is_standard=False),
    Rival("optuna", "optuna_cnn.py", ("images", "signals", "sound", "spectra", "volumes"), is_standard=False),
)
RIVALS = {each.name: each for each in _RIVALS}


def _git(*arguments: str) -> str:
    return subprocess.run(
        ["git", *arguments], cwd=REPOSITORY, capture_output=True, text=True, check=True
    ).stdout.strip()


def named(text: str) -> Contender:
    """Find the contender that a user means by a rival's name, or by a git revision with flags for `fit`."""
    if text in RIVALS:
        return RIVALS[text]
    revision, *flags = shlex.split(text)
    try:
        commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except subprocess.CalledProcessError:
        raise SystemExit(f"{revision} is neither a commit nor one of the rivals: {', '.join(RIVALS)}.") from None
    if flags[:1] == [EXTENDED]:
        return Commit(commit[:7], tuple(flags[1:]), is_extended=True)
    return Commit(commit[:7], tuple(flags))
