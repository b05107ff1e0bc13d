"""Write the page of the suite's figures, and its plots, from the CSV files alone."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.suite import plot
from benchmarks.suite.contenders import RIVALS
from benchmarks.suite.datasets import DATASETS, SUBSETS
from benchmarks.suite.entries import family_of
from benchmarks.suite.runs import RUNS_FILE, read_runs
from benchmarks.suite.score import BEST_RIVAL, at_budget, compare
from benchmarks.suite.summary import BEST_REPLAY, ENTRIES_FILE, read_replays

_FAMILIES = {"linear": "Linear", "head": "Head", "fine-tune": "Fine-tune", "scratch": "From scratch"}
_MEASURES = {"classification": "Wrong, %", "regression": "RMSE", "segmentation": "1 - Dice, %"}


def rows_by_machine_and_budget(
    results: Path, contender: str, names: Sequence[str]
) -> dict[str, dict[int, pd.DataFrame]]:
    """Read the runs and best replays of some data sets, for each machine and budget at which a contender was run."""
    runs = pd.concat([read_runs(results / RUNS_FILE), read_replays(results)], ignore_index=True)
    runs = runs[runs["dataset"].isin(names)]
    own = runs[runs["contender"] == contender]
    if own.empty:
        raise SystemExit(f"{results / RUNS_FILE} has no run of {contender} on these sets.")
    by_machine = {}
    for machine, budgets in own.groupby("machine", sort=False)["budget"]:
        rows = runs[runs["machine"] == machine]
        by_machine[machine] = {budget: at_budget(rows, budget) for budget in sorted(set(budgets))}
    return by_machine


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def score_table(by_budget: dict[int, pd.DataFrame], contender: str, others: Sequence[str]) -> str:
    """Tabulate a contender's score against each of the others, at each budget."""
    lines = []
    for budget, rows in by_budget.items():
        for other in others:
            score = compare(rows, contender, other)
            if score is None:
                continue
            seconds = rows[rows["dataset"].isin(score.ratios)].groupby("contender")["fit_seconds"].median()
            wins = f"{score.wins} of {len(score.ratios)}"
            times = f"{seconds[contender]:.0f} and {seconds[other]:.0f}"
            lines.append([f"{budget} s", other, score, wins, score.seeds, times])
    header = ["Budget", "Against", "Ratio of errors (95% interval)", "Sets won", "Seeds", "Median seconds of each"]
    return markdown_table(header, lines)


def _shown(error: float, name: str) -> str:
    """Write an error in its measure's units."""
    return f"{error:#.3g}".rstrip(".") if DATASETS[name].task == "regression" else f"{100 * error:.1f}"


def _errors(rows: pd.DataFrame, name: str, contender: str) -> str:
    """List a contender's error on a data set for each seed, and mark the runs that failed."""
    own = rows[(rows["dataset"] == name) & (rows["contender"] == contender)].sort_values("seed")
    return ", ".join(_shown(run.error, name) + (" (failed)" if run.failed else "") for run in own.itertuples())


def _error_table(rows: pd.DataFrame, commit: str) -> str:
    regret = compare(rows, commit, BEST_REPLAY)
    lines = []
    for name, dataset in DATASETS.items():
        own = _errors(rows, name, commit)
        if not own:
            continue
        rivals = {rival: _errors(rows, name, rival) for rival in RIVALS}
        listed = "; ".join(f"{rival} {errors}" for rival, errors in rivals.items() if errors)
        ratio = f"{regret.ratios[name]:.2f}" if regret and name in regret.ratios else ""
        lines.append([name, _MEASURES[dataset.task], own, listed, _errors(rows, name, BEST_REPLAY), ratio])
    header = ["Set", "Error", "menndl", "Rivals"] + (["Best replay", "Regret"] if regret else [])
    return markdown_table(header, [line[: len(header)] for line in lines])


def _winner_table(entries: pd.DataFrame) -> str:
    lines = []
    for name, own in entries.groupby("dataset", sort=False):
        ranked = own.sort_values("validation_loss", kind="stable")
        firsts = ranked.groupby(ranked["recipe"].map(family_of))["test_error"].first()
        errors = [_shown(firsts[family], name) if family in firsts else "" for family in _FAMILIES]
        best = ranked.iloc[0]
        lengths = ", ".join(str(each) for each in np.unique(own["length"]) if each)
        lines.append([name, own["recipe"].nunique(), lengths, *errors, best["recipe"], f"{best['seconds']:.0f}"])
    header = ["Set", "Recipes", "Lengths, s", *_FAMILIES.values(), "Best recipe", "Its seconds"]
    return markdown_table(header, lines)


def _sections(
    machine: str, by_budget: dict[int, pd.DataFrame], entries: pd.DataFrame, commit: str, picture: Path
) -> Iterator[str]:
    plot.draw(by_budget, commit, picture)
    yield f"## menndl at {commit}, on {machine}"
    yield f"![Test error against time]({picture.name})"
    yield "### Scores"
    yield "A ratio below 1 means that menndl makes fewer errors. A score against `best-replay` is the regret."
    yield score_table(by_budget, commit, [BEST_RIVAL, *RIVALS, BEST_REPLAY])
    for budget, rows in by_budget.items():
        yield f"### Test errors at {budget} seconds"
        yield "A cell has one error for each seed."
        yield _error_table(rows, commit)
    if not entries.empty:
        yield "### The best recipes"
        yield "Each family's cell is the test error of its entry with the least validation loss, at any cost."
        yield _winner_table(entries)


def write_report(commits: Sequence[str], results: Path) -> None:
    """Write README.md and the plots into the results' folder, with a section for each commit and machine."""
    file = results / ENTRIES_FILE
    entries = pd.read_csv(file) if file.exists() else pd.DataFrame(columns=["machine"])
    command = " ".join(["python -m benchmarks.suite report", *commits])
    parts = ["# The suite's figures", f"`{command}` writes this page. [The method](../suite.md) explains it."]
    pictures = (results / f"errors-{number}.png" for number in count(1))
    for commit in commits:
        for machine, by_budget in rows_by_machine_and_budget(results, commit, SUBSETS["all"]).items():
            own_entries = entries[entries["machine"] == machine]
            parts += _sections(machine, by_budget, own_entries, commit, next(pictures))
    (results / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
