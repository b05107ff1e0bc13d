"""Run menndl and its rivals one after another on the same data and time, and tabulate every run so far.

Each run is a row of the CSV file. Rows that are already there are not run again, so an interrupted comparison resumes.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from menndl.durations import readable, to_seconds

KEY = ("data", "budget", "contender", "seed")
MEASURES = ("wall_seconds", "test_accuracy", "best_single", "validation_accuracy", "networks", "members", "utilisation")
MENNDL = (sys.executable, "-m", "menndl")


@dataclass(frozen=True)
class Work:
    data: Path
    seconds: int
    seed: int
    rivals: Path | None


def timed(*line: object) -> tuple[str, float]:
    began = time.monotonic()
    output = subprocess.check_output([str(part) for part in line], text=True)
    return output, round(time.monotonic() - began, 1)


def fit(work: Work, settings: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        run, config = Path(folder, "run"), Path(folder, "settings.toml")
        config.write_text(settings)
        flags = ("--out", run, "--time", work.seconds, "--seed", work.seed, "--config", config, "--json")
        output, wall_seconds = timed("mpiexec", "-n", 2, *MENNDL, "fit", work.data, *flags)
        report, status = json.loads(output), json.loads(timed(*MENNDL, "status", run, "--json")[0])
    return {
        "wall_seconds": wall_seconds,
        "test_accuracy": report["test_accuracy"],
        "best_single": report["best_single"]["test_accuracy"],
        "validation_accuracy": report["validation_accuracy"],
        "networks": status["trained"],
        "members": len(report["members"]),
        "utilisation": round(status["utilisation"], 4),
    }


def rival(work: Work, script: str, *before_seed: object) -> dict[str, float]:
    if work.rivals is None:
        sys.exit(f"Give --rivals, the folder that holds {script}.")
    output, wall_seconds = timed(sys.executable, work.rivals / script, work.data, work.seconds, *before_seed, work.seed)
    return {"wall_seconds": wall_seconds, "test_accuracy": float(re.findall(r"test ([\d.]+)", output)[-1])}


CONTENDERS: dict[str, Callable[[Work], dict[str, float]]] = {
    "menndl": partial(fit, settings="augment = 'none'"),
    "menndl-augmented": partial(fit, settings=""),
    "single-cnn": lambda work: rival(work, "expert.py", 32),
    "optuna": lambda work: rival(work, "optuna_cnn.py"),
}


def read_rows(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text().splitlines()))


def print_summary(rows: list[dict[str, str]]) -> None:
    accuracies = defaultdict(list)
    for row in rows:
        accuracies[row["data"], row["budget"], row["contender"]].append(100 * float(row["test_accuracy"]))
    print("| Data | Time | Contender | Seeds | Test accuracy, % |\n|---|---|---|---|---|")
    for key, values in sorted(accuracies.items()):
        spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        print(f"| {' | '.join(key)} | {len(values)} | {statistics.mean(values):.2f}{spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a .npz file of uint8 images, with a test set")
    parser.add_argument("time", type=to_seconds)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["menndl", "single-cnn", "optuna"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rivals", type=Path, help="the folder of expert.py and optuna_cnn.py")
    parser.add_argument("--table", type=Path, default=Path("results/runs.csv"))
    arguments = parser.parse_args()
    if not arguments.table.exists():
        arguments.table.write_text(",".join(KEY + MEASURES) + "\n")
    done = {tuple(row[column] for column in KEY) for row in read_rows(arguments.table)}
    for seed in arguments.seeds:
        for contender in arguments.contenders:
            key = (arguments.data.stem, readable(arguments.time), contender, str(seed))
            if key not in done:
                measured = CONTENDERS[contender](Work(arguments.data, round(arguments.time), seed, arguments.rivals))
                with arguments.table.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow([*key, *map(measured.get, MEASURES)])
    print_summary(read_rows(arguments.table))


if __name__ == "__main__":
    main()
