"""Plot test accuracy against the budget, for one data set of the table that `compare.py` keeps."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from compare import read_rows
from machine import processor
from matplotlib.figure import Figure

from menndl.durations import to_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="as in the table's column")
    parser.add_argument("out", type=Path)
    parser.add_argument("--title")
    parser.add_argument("--contenders", nargs="+", default=["menndl", "single-cnn", "optuna"])
    parser.add_argument("--machine", default=processor())
    parser.add_argument("--table", type=Path, default=Path("results/runs.csv"))
    arguments = parser.parse_args()
    wanted = (arguments.machine, arguments.data, "")
    rows = [row for row in read_rows(arguments.table) if (row["machine"], row["data"], row["epochs"]) == wanted]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for contender, marker in zip(arguments.contenders, "os^vDPX*", strict=False):
        by_minutes = defaultdict(list)
        for row in rows:
            if row["contender"] == contender:
                by_minutes[to_seconds(row["budget"]) / 60].append(100 * float(row["test_accuracy"]))
        minutes = sorted(by_minutes)
        axes.plot(minutes, [statistics.mean(by_minutes[each]) for each in minutes], marker=marker, label=contender)
    axes.set(xlabel=f"Minutes on {arguments.machine}", ylabel="Test accuracy, %", title=arguments.title, xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
