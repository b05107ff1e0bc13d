"""Run menndl beside a linear model on spectra, and beside published accuracies on the UCR archive.

The files are those of rivals/published_suite.py. Each run is a row of the CSV file, and is not run again.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from timing import timed

LINEAR = Path(__file__).parent / "rivals" / "linear.py"
UCR_SETS, UCR_SEED = 20, 0
PUBLISHED = {"MultiRocket with Hydra": "MR-Hydra", "HIVE-COTE 2": "HC2", "MiniRocket": "MiniROCKET"}


def fit(data: Path, seconds: int, seed: int, *launcher: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--out", Path(folder, "run"), "--time", seconds, "--seed", seed, "--json", "--quiet")
        output, wall = timed(*launcher, sys.executable, "-m", "menndl", "fit", data, *flags)
    report = json.loads(output)
    # The rivals are scored on the whole test set.
    score = report["test_metrics_with_copies"].get(report["score_name"], report["test_score"])
    simple = report["baseline"]["scores"][report["score_name"]]["value"]
    return {"menndl": round(score, 4), "simple model": round(simple, 4), "wall_seconds": wall}


def linear_score(data: Path, *launcher: object) -> float:
    truth, predictions = np.load(data)["y_test"], data.with_name("predictions.npy")
    task, score = ("regression", r2_score) if truth.dtype.kind == "f" else ("classification", accuracy_score)
    timed(*launcher, sys.executable, "-W", "ignore", LINEAR, data, predictions, "--task", task, "--dims", 1)
    return round(score(truth, np.load(predictions)), 4)


def on_spectra(data: Path, split: int, seconds: int, cores: SimpleQueue[int]) -> dict[str, object]:
    """Hold out a random quarter, and run both on one core."""
    values, labels = np.load(data).values()
    stratify = None if labels.dtype.kind == "f" else labels
    parts = train_test_split(values, labels, test_size=0.25, random_state=split, stratify=stratify)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "split.npz")
        np.savez(file, **dict(zip(("x_train", "x_test", "y_train", "y_test"), parts, strict=True)))
        core = cores.get()
        launcher = ("taskset", "-c", core)
        row = {"linear.py": linear_score(file, *launcher)} | fit(file, seconds, split, *launcher)
        cores.put(core)
    return {"data": data.stem, "split": split} | row


def read(table: Path) -> list[dict[str, object]]:
    return pd.read_csv(table).to_dict("records") if table.exists() else []


def spectra(arguments: argparse.Namespace) -> None:
    rows, cores = read(table := arguments.results / "spectra.csv"), SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    done = {(row["data"], row["split"]) for row in rows}
    wanted = [(data, split) for data in arguments.data for split in range(10) if (data.stem, split) not in done]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for row in pool.map(lambda each: on_spectra(*each, arguments.time or 60, cores), wanted):
            rows.append(row)
            pd.DataFrame(rows).to_csv(table, index=False)
    frame = pd.DataFrame(rows).eval("difference = menndl - `linear.py`")
    print(frame.groupby("data")[["menndl", "linear.py", "difference"]].agg(["mean", "sem"]).round(3).to_string())


def ucr(arguments: argparse.Namespace) -> None:
    """Draw the sets by a seed. The first published resample is the archive's own split."""
    rows, files = read(table := arguments.results / "ucr.csv"), {each.stem: each for each in arguments.data}
    published = pd.DataFrame(
        {
            name: pd.read_csv(arguments.published / f"{file}_accuracy.csv", index_col=0)["0"]
            for name, file in PUBLISHED.items()
        }
    ).dropna()
    drawn = np.random.default_rng(UCR_SEED).permutation(sorted(files.keys() & set(published.index)))[:UCR_SETS]
    for name in sorted(set(drawn.tolist()) - {row["data"] for row in rows}):
        rows.append({"data": name} | fit(files[name], arguments.time or 20, 0) | published.loc[name].round(4).to_dict())
        pd.DataFrame(rows).to_csv(table, index=False)
    print(pd.DataFrame(rows).set_index("data").mean().round(4).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["spectra", "ucr"])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--time", type=int, help="seconds for each run: 60 for spectra, and 20 for UCR")
    parser.add_argument("--published", type=Path, help="tsml-eval's folder results/classification/Univariate")
    parser.add_argument("--results", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    {"spectra": spectra, "ucr": ucr}[arguments.kind](arguments)


if __name__ == "__main__":
    main()
