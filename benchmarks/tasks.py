"""Compare menndl with its rivals on numbers, several labels, signals and volumes.

Each run is a row of the CSV file, and has the cores that this process has. Rows that are there are not run again.
"""

import argparse
import csv
import json
import re
import sys
import tempfile
from itertools import product
from pathlib import Path

import joblib
import pandas as pd
from contenders import RIVALS, timed
from machine import processor

COLUMNS = ("machine", "cores", "data", "contender", "seed", "test", "interval_coverage", "wall_seconds")
MEASURES = {"classification": "accuracy", "regression": "rmse", "multilabel": "auc"}


def measure(contender: str, data: Path, seed: int, arguments: argparse.Namespace) -> tuple[float | None, ...]:
    task, seconds = arguments.task, arguments.seconds
    if contender not in ("menndl", "as-channels"):
        python = arguments.aeon_python if contender == "minirocket" else sys.executable
        output, took = timed(python, RIVALS / "any_task.py", contender, data, task, arguments.dims, seconds, seed)
        return float(re.findall(r"test ([\d.]+)", output)[-1]), None, took
    with tempfile.TemporaryDirectory() as run:
        flags = ("--task", task, "--dims", arguments.dims if contender == "menndl" else 2, "--time", seconds)
        output, took = timed(
            sys.executable, "-m", "menndl", "fit", data, "--out", run, "--seed", seed, "--json", *flags
        )
    # The rivals are scored on the whole test set.
    report = json.loads(output)
    metrics = {
        name: round(value, 5) for name, value in (report["test_metrics_with_copies"] or report["test_metrics"]).items()
    }
    return metrics[MEASURES[task]], metrics.get("interval_coverage"), took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*", help="files that rivals/task_suite.py wrote")
    parser.add_argument("--task", choices=MEASURES, default="classification")
    parser.add_argument("--dims", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=120)
    contenders = ("menndl", "single", "probe", "minirocket", "as-channels")
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders[:2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--aeon-python", default=sys.executable, help="a Python that has aeon")
    parser.add_argument("--table", type=Path, default=Path("results/tasks.csv"))
    arguments = parser.parse_args()
    if not arguments.table.exists():
        arguments.table.write_text(",".join(COLUMNS) + "\n")
    for seed, data, contender in product(arguments.seeds, arguments.data, arguments.contenders):
        # The probe has no chance in it, so one seed is all.
        key = [processor(), str(joblib.cpu_count()), data.stem, contender, str(seed * (contender != "probe"))]
        if key not in (row[:5] for row in csv.reader(arguments.table.read_text().splitlines())):
            row = [*key, *measure(contender, data, seed, arguments)]
            with arguments.table.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)
    print(pd.read_csv(arguments.table).pivot_table("test", "data", "contender").round(4).to_string())


if __name__ == "__main__":
    main()
