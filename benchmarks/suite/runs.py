"""Run contenders on the suite, and keep a row of a CSV file for each run. A run that has a row is not repeated."""

import subprocess
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from urllib.parse import quote_plus

import numpy as np
import pandas as pd

from benchmarks.suite.contenders import Contender, Job, Outcome
from benchmarks.suite.datasets import Dataset, check_prepared, constant_error, error, true_targets
from benchmarks.suite.lanes import append_row, claim

RUNS_FILE = "runs.csv"
# What tells runs apart. The budget is 0 for a rival that takes none.
KEY = ["machine", "dataset", "contender", "budget", "seed"]
COLUMNS = [*KEY, "error", "failed", "fit_seconds", "total_seconds", "details"]


def read_runs(table: Path) -> pd.DataFrame:
    """Read the rows so far, of which there may be none."""
    # A commit such as 1234e56 is not a number.
    return pd.read_csv(table, dtype={"contender": str}) if table.exists() else pd.DataFrame(columns=COLUMNS)


@dataclass(frozen=True)
class Comparison:
    """Every combination of some data sets, contenders, budgets and seeds, on one kind of machine."""

    datasets: list[Dataset]
    contenders: list[Contender]
    budgets: list[int]
    seeds: list[int]
    machine: str
    work: Path
    table: Path

    def check(self) -> None:
        """Stop before the first run if a data set or an environment is missing."""
        check_prepared(self.datasets, self.work)
        for contender, dataset in product(self.contenders, self.datasets):
            if contender.suits(dataset) and not contender.python(self.work).exists():
                raise SystemExit(
                    f"{contender.name} needs {contender.python(self.work)}. Run benchmarks/rivals/install.sh."
                )

    def run_missing(self) -> None:
        """Make each run that has no row and that no other process is making. One seed is finished before the next."""
        for seed, budget, dataset, contender in product(self.seeds, self.budgets, self.datasets, self.contenders):
            if not contender.suits(dataset):
                continue
            own_budget = budget if contender.uses_budget else 0
            key = (self.machine, dataset.name, contender.name, own_budget, seed)
            folder = self.work.joinpath("runs", *(quote_plus(str(part)) for part in key))
            with claim(folder) as is_ours:
                if is_ours and key not in set(read_runs(self.table)[KEY].itertuples(index=False, name=None)):
                    row = dict(zip(KEY, key, strict=True))
                    row |= _measure(contender, Job(dataset, own_budget, seed, self.work, folder))
                    append_row(self.table, row, self.work)
                    print(*list(row.values())[1:], sep="\t", flush=True)


def _measure(contender: Contender, job: Job) -> dict[str, object]:
    """Run a contender and score it. One that ends without predictions gets the error of a constant answer."""
    started, log_file = time.time(), job.folder / "log.txt"
    job.predictions.unlink(missing_ok=True)
    try:
        with log_file.open("w") as log:
            outcome = contender.run(job, log)
    except subprocess.SubprocessError as failure:
        if _was_stopped(failure):
            raise KeyboardInterrupt from failure
        print(f"{contender.name} failed on {job.dataset.name}. See {log_file}.")
        failed = True
        outcome = Outcome(time.time() - started, "")
        test_error = constant_error(job.dataset, job.work)
    else:
        failed = False
        test_error = error(job.dataset.task, np.load(job.predictions), true_targets(job.dataset, job.work))
    return {
        "error": float(f"{test_error:.5g}"),
        "failed": failed,
        "fit_seconds": round(outcome.fit_seconds, 1),
        "total_seconds": round(time.time() - started, 1),
        "details": outcome.details,
    }


def _was_stopped(failure: subprocess.SubprocessError) -> bool:
    """Tell whether a program ended by SIGINT or SIGTERM, which is no fault of its own."""
    return getattr(failure, "returncode", None) in (-2, -15, 130, 143)
