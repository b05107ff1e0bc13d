"""Plot test accuracy against the budget, for one data set of the table that `compare.py` keeps."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from compare import read_rows
from machine import processor
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from menndl.support.units import to_seconds


def draw(axes: Axes, rows: list[dict[str, str]], contenders: list[str]) -> None:
    """A line through the means, and a mark for every seed."""
    for number, (contender, marker) in enumerate(zip(contenders, "os^vDPX*", strict=False)):
        by_minutes = defaultdict(list)
        for row in rows:
            if row["contender"] == contender:
                by_minutes[to_seconds(row["budget"]) / 60].append(100 * float(row["test_accuracy"]))
        minutes = sorted(by_minutes)
        axes.plot(minutes, [statistics.mean(by_minutes[each]) for each in minutes], color=f"C{number}")
        runs = [(each, accuracy) for each in minutes for accuracy in by_minutes[each]]
        axes.plot([x for x, _ in runs], [y for _, y in runs], marker, color=f"C{number}", label=contender)
    axes.set_xlabel("Budget, minutes")
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="as in the table's column")
    parser.add_argument("out", type=Path)
    parser.add_argument("--title", default="")
    parser.add_argument("--contenders", nargs="+", default=["menndl", "single-cnn", "optuna"])
    parser.add_argument("--machines", nargs="+", default=[processor()], help="a panel for each")
    parser.add_argument("--table", type=Path, default=Path("results/runs.csv"))
    arguments = parser.parse_args()
    rows = [row for row in read_rows(arguments.table) if (row["data"], row["epochs"]) == (arguments.data, "")]
    figure = Figure(figsize=(5 * len(arguments.machines), 3.6), layout="constrained")
    (panels,) = figure.subplots(ncols=len(arguments.machines), sharex=True, sharey=True, squeeze=False)
    for axes, machine in zip(panels, arguments.machines, strict=True):
        draw(axes, [row for row in rows if row["machine"] == machine], arguments.contenders)
        axes.set_title(machine, fontsize="medium")
    panels[0].set(ylabel="Test accuracy, %", xlim=0)
    panels[0].legend()
    figure.suptitle(arguments.title)
    figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
