"""Compare any commit of menndl with its rivals on a suite of real data sets. results/README.md has the method."""

import argparse
from pathlib import Path

from benchmarks.machine import processor
from benchmarks.suite import contenders, datasets
from benchmarks.suite.datasets import DATASETS, SUBSETS, Dataset
from benchmarks.suite.lanes import on_every_lane
from benchmarks.suite.runs import Comparison
from benchmarks.suite.table import RUNGS, TableBuilder
from menndl.support.units import to_seconds


def _chosen_datasets(given: argparse.Namespace) -> list[Dataset]:
    names = [name for each in given.sets for name in SUBSETS.get(each, [each])]
    return [DATASETS[name] for name in dict.fromkeys(names)]


def prepare(given: argparse.Namespace) -> None:
    """Make the data sets from their downloads."""
    missing = []
    for dataset in _chosen_datasets(given):
        if dataset.file(given.work).exists():
            continue
        try:
            datasets.prepare(dataset, given.downloads, given.work)
        except FileNotFoundError as error:
            missing.append(str(error))
        else:
            print(f"Prepared {dataset.name}.", flush=True)
    if missing:
        raise SystemExit("\n".join(missing))


def run(given: argparse.Namespace) -> None:
    """Run commits and rivals. Runs that are already in the results are not repeated."""
    comparison = Comparison(
        _chosen_datasets(given),
        [contender for text in given.contenders for contender in contenders.named(text)],
        [round(each) for each in given.budgets],
        given.seeds,
        processor(given.cores),
        given.work.resolve(),
        given.results / "runs.csv",
    )
    comparison.check()
    on_every_lane(given.cores, comparison.run_missing)


def table(given: argparse.Namespace) -> None:
    """Train each recipe on each data set, and store its predictions and its cost."""
    builder = TableBuilder(_chosen_datasets(given), given.rungs, processor(given.cores), given.work.resolve())
    on_every_lane(given.cores, builder.build_missing)


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--sets", nargs="+", choices=[*SUBSETS, *DATASETS], default=["all"], metavar="SET")
    shared.add_argument("--cores", type=int, default=1, help="the cores of each run")
    shared.add_argument("--work", type=Path, default=Path("runs/suite"), help="the folder for data and predictions")
    shared.add_argument("--results", type=Path, default=Path("results/suite"), help="the folder for the figures")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for command in (prepare, run, table):
        parsers[command] = commands.add_parser(command.__name__, parents=[shared], help=command.__doc__)
        parsers[command].set_defaults(command=command)
    parsers[prepare].add_argument("downloads", type=Path)
    parsers[run].add_argument("contenders", nargs="+")
    parsers[run].add_argument("--budgets", nargs="+", type=to_seconds, default=[30, 120])
    parsers[run].add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parsers[table].add_argument("--rungs", type=int, default=len(RUNGS))
    given = parser.parse_args()
    given.command(given)


if __name__ == "__main__":
    main()
