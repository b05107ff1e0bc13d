"""Compare any commit of menndl with its rivals on a suite of real data sets. results/suite.md has the method."""

import argparse
from pathlib import Path

from benchmarks.machine import processor
from benchmarks.suite import contenders, datasets
from benchmarks.suite.datasets import DATASETS, SUBSETS, Dataset
from benchmarks.suite.lanes import on_every_lane
from benchmarks.suite.portfolio import learn_portfolio
from benchmarks.suite.replay import Table
from benchmarks.suite.report import markdown_table, rows_by_machine_and_budget, score_table, write_report
from benchmarks.suite.runs import RUNS_FILE, Comparison
from benchmarks.suite.score import BEST_RIVAL
from benchmarks.suite.summary import BEST_REPLAY, replay_row, summarise
from benchmarks.suite.table import RUNGS, TableBuilder
from menndl.evolution.portfolio import FILE as PORTFOLIO_FILE
from menndl.support.units import to_seconds

_CONTENDER = "a rival's name, or a git revision with any flags for `fit`, such as 'HEAD --pretrained none'"


def _seconds(text: str) -> int:
    return round(to_seconds(text))


def _name_in_results(text: str) -> str:
    if text in (BEST_RIVAL, BEST_REPLAY):
        return text
    return contenders.named(text).name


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
    standard = [name for name, rival in contenders.RIVALS.items() if rival.is_standard]
    names = [name for text in given.contenders for name in (standard if text == "rivals" else [text])]
    comparison = Comparison(
        _chosen_datasets(given),
        [contenders.named(name) for name in names],
        given.budgets,
        given.seeds,
        processor(given.cores),
        given.work.resolve(),
        given.results / RUNS_FILE,
    )
    comparison.check()
    on_every_lane(given.cores, comparison.run_missing)


def score(given: argparse.Namespace) -> None:
    """Print a contender's score against others, for each machine on which it was run."""
    contender, others = _name_in_results(given.contender), [_name_in_results(each) for each in given.others]
    names = [each.name for each in _chosen_datasets(given)]
    for machine, by_budget in rows_by_machine_and_budget(given.results, contender, names).items():
        print(f"{contender}, on {machine}\n\n{score_table(by_budget, contender, others)}\n")


def table(given: argparse.Namespace) -> None:
    """Train each recipe on each data set, store its predictions and its cost, and summarise them in the results."""
    chosen, machine, work = _chosen_datasets(given), processor(given.cores), given.work.resolve()
    datasets.check_prepared(chosen, work)
    on_every_lane(given.cores, TableBuilder(chosen, given.rungs, machine, work).build_missing)
    summarise(chosen, machine, work, given.results)


def replay(given: argparse.Namespace) -> None:
    """Print the test error of the ensemble that a search would end with, if it trained entries in a given order."""
    machine = processor(given.cores)
    read = {each: Table.read(each, machine, given.work) for each in _chosen_datasets(given)}
    tables = {dataset: each for dataset, each in read.items() if each is not None}
    known = {name for each in tables.values() for name in each.entries}
    if unknown := [name for name in given.order if name not in known]:
        raise SystemExit(f"The table in {given.work} has no entry {unknown[0]!r} for these sets and this machine.")
    lines = []
    for dataset, own in tables.items():
        for budget in given.budgets:
            if result := own.in_order(given.order, budget):
                row = replay_row(own, result, budget, dataset, given.work)
                lines.append([dataset.name, budget, f"{row['error']:.4g}", row["fit_seconds"], row["details"]])
    print(markdown_table(["Set", "Budget", "Test error", "Seconds", "Members"], lines))


def portfolio(given: argparse.Namespace) -> None:
    """Learn from the table's summary the order in which a search first tries its recipes, and store it in menndl."""
    print("\n".join(learn_portfolio(given.results, PORTFOLIO_FILE)))


def report(given: argparse.Namespace) -> None:
    """Write the page of figures, with its plots, for some commits."""
    write_report([_name_in_results(each) for each in given.commits], given.results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for command in (prepare, run, score, table, replay, portfolio, report):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parsers[command].set_defaults(command=command)

    def add(name: str, users: list[object], **options: object) -> None:
        for command in users:
            parsers[command].add_argument(name, **options)

    add("downloads", [prepare], type=Path, help="the folder that holds each download under its own name")
    add("contenders", [run], nargs="+", help=f"`rivals` for the standard ones, {_CONTENDER}")
    add("contender", [score], help=_CONTENDER)
    add("others", [score], nargs="+", help=f"the same, {BEST_RIVAL} or {BEST_REPLAY}")
    add("order", [replay], nargs="+", help="entries, such as 'linear' or 'fine-tune atto 64px 3 stages for 15 s'")
    add("commits", [report], nargs="+", help="git revisions")
    sets = [*SUBSETS, *DATASETS]
    with_data = [prepare, run, table, replay]
    add("--sets", [*with_data, score], nargs="+", choices=sets, default=["all"], metavar="SET", help=", ".join(sets))
    add("--budgets", [run, replay], nargs="+", type=_seconds, default=[30, 120], help="such as 30s 2m, the default")
    add("--seeds", [run], nargs="+", type=int, default=[0, 1], help="0 1 by default")
    add("--rungs", [table], type=int, choices=range(len(RUNGS) + 1), default=len(RUNGS), help="how many to build")
    add("--cores", [run, table, replay], type=int, default=1, help="for each run; the other cores take other runs")
    add("--work", with_data, type=Path, default=Path("runs/suite"), help="the folder for data and predictions")
    with_results = [run, score, table, portfolio, report]
    add("--results", with_results, type=Path, default=Path("results/suite"), help="the figures' folder")
    return parser


def main() -> None:
    given = _parser().parse_args()
    given.command(given)


if __name__ == "__main__":
    main()
