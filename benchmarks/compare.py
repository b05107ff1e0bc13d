"""Run menndl, its variants and its rivals one after another on the same data and time, and tabulate every run so far.

Each run is a row of the CSV file. Rows that are already there are not run again, so an interrupted comparison resumes.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

from contenders import CONTENDERS, Work
from machine import processor

from menndl.support.units import readable, to_seconds

GROUP = ("machine", "data", "budget", "epochs", "contender")
KEY = (*GROUP, "seed")
ACCURACIES = ("test_accuracy", "best_single", "top_k", "validation_accuracy")
MEASURES = (*ACCURACIES, "wall_seconds", "networks", "members", "utilisation")


def read_rows(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text().splitlines()))


def print_summary(rows: list[dict[str, str]]) -> None:
    accuracies = defaultdict(list)
    for row in rows:
        accuracies[tuple(row[column] for column in GROUP)].append(100 * float(row["test_accuracy"]))
    print(f"| {' | '.join(GROUP)} | seeds | test accuracy, % |\n{'|---' * (len(GROUP) + 2)}|")
    for key, values in sorted(accuracies.items()):
        spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        print(f"| {' | '.join(key)} | {len(values)} | {statistics.mean(values):.2f}{spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a .npz file of uint8 images, with a test set")
    parser.add_argument("time", type=to_seconds)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=float, help="for every network, in place of the plan; few make a wide search")
    parser.add_argument("--table", type=Path, default=Path("results/runs.csv"))
    arguments = parser.parse_args()
    if not arguments.table.exists():
        arguments.table.write_text(",".join(KEY + MEASURES) + "\n")
    done = {tuple(row[column] for column in KEY) for row in read_rows(arguments.table)}
    setting = (processor(), arguments.data.stem, readable(arguments.time), str(arguments.epochs or ""))
    for seed in arguments.seeds:
        for contender in arguments.contenders:
            if (key := (*setting, contender, str(seed))) not in done:
                work = Work(arguments.data, round(arguments.time), seed, arguments.epochs)
                measured = {name: round(value, 4) for name, value in CONTENDERS[contender](work).items()}
                with arguments.table.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow([*key, *map(measured.get, MEASURES)])
    print_summary(read_rows(arguments.table))


if __name__ == "__main__":
    main()
