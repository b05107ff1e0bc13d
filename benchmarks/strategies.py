"""Compare evolution with its controls, `founders` and `random`, at equal time on one core each.

Every network gets the same epochs and the same limit on multiply-adds. A run adds rows to the table, one for each share
of its time, with the test accuracy that the networks finished by then would give. Runs that are there are skipped.
"""

import argparse
import csv
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import menndl
from ensemble.evaluation import evaluate
from ensemble.selection import greedy
from menndl.store.pooling import load_pool
from menndl.store.run import Run

STRATEGIES, SHARES = ("evolution", "founders", "random"), (0.2, 0.4, 0.6, 0.8, 1)
COLUMNS = ("data", "strategy", "seed", "share", "seconds", "networks", "best", "ensemble")


def measure(arguments: argparse.Namespace, strategy: str, seed: int) -> Iterator[tuple[object, ...]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep / f"{arguments.data.stem}-{strategy}-{seed}" if arguments.keep else Path(scratch, "run")
        settings = f"strategy = '{strategy}'\nepochs = {arguments.epochs}\n[space]\nmax_macs = {arguments.max_macs}"
        (config := Path(scratch, "settings.toml")).write_text(settings)
        menndl.search(arguments.data, folder, time=arguments.seconds, seed=seed, config=config, debug=True, quiet=True)
        began, *events = map(json.loads, Run(folder).journal.read_text().splitlines())
        finished = {each["trial"]["id"]: each["at"] - began["at"] for each in events if each["event"] == "reported"}
        whole = load_pool([Run(folder)])
        for share in SHARES:
            seconds = share * arguments.seconds
            pool = whole.only(lambda entry, seconds=seconds: finished[entry.id] <= seconds)
            report = evaluate(pool, greedy(pool, 8), "softmax")
            scores = (round(100 * each, 2) for each in (report.best_single.test_accuracy, report.test_accuracy))
            yield arguments.data.stem, strategy, seed, share, seconds, len(pool.entries), *scores


def summarise(rows: list[dict[str, str]], plot: Path) -> None:
    """Print evolution's gains with Welch's 95% intervals, and plot error against time."""
    found: dict[tuple[str, str, str], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for measure in ("best", "ensemble", "networks"):
            found[row["data"], measure, row["strategy"]][float(row["seconds"])].append(float(row[measure]))
    last = {key: by_time[max(by_time)] for key, by_time in found.items()}
    sets = sorted({row["data"] for row in rows})
    figure = Figure(figsize=(9, 3.2 * len(sets)), layout="constrained")
    for data, panels in zip(sets, figure.subplots(len(sets), 2, squeeze=False), strict=True):
        for measure, axes in zip(("best", "ensemble"), panels, strict=True):
            for strategy in STRATEGIES:
                times, values = zip(*sorted(found[data, measure, strategy].items()), strict=True)
                axes.errorbar(
                    times,
                    [100 - np.mean(each) for each in values],
                    list(map(stats.sem, values)),
                    fmt="o-",
                    label=strategy,
                )
                ours, theirs, counts = last[data, measure, "evolution"], values[-1], last[data, "networks", strategy]
                line = f"{data}, {measure}, {strategy}, {min(counts):.0f}+ networks: {np.mean(theirs):.2f}"
                if strategy != "evolution":
                    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
                    gain = np.mean(ours) - np.mean(theirs)
                    line += f"; gain {gain:.2f} ({low:.2f} to {high:.2f}), {gain / (100 - np.mean(theirs)):.0%} fewer"
                print(line)
            axes.set(title=f"{data}: {measure}", xlabel="Seconds on one core", ylabel="Test error, %")
    figure.axes[-1].legend()
    figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="with a test set; without it, the table is summarised")
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--max-macs", type=int, default=300_000)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--table", type=Path, default=Path("results/strategies.csv"))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    if not arguments.table.exists():
        arguments.table.write_text(",".join(COLUMNS) + "\n")
    rows = list(csv.DictReader(arguments.table.read_text().splitlines()))
    if not arguments.data:
        summarise(rows, arguments.table.with_suffix(".png"))
        return
    done = {(row["data"], row["strategy"], int(row["seed"])) for row in rows}
    for seed in arguments.seeds:
        for strategy in arguments.strategies:
            if (arguments.data.stem, strategy, seed) not in done:
                measured = list(measure(arguments, strategy, seed))
                with arguments.table.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerows(measured)


if __name__ == "__main__":
    main()
