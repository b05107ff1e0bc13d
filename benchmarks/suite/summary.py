"""Write the two small files that stand for the table in the repository: its scores and costs, and its best replays."""

from pathlib import Path

import pandas as pd

from benchmarks.suite.datasets import DATASETS, Dataset, error
from benchmarks.suite.replay import Replay, Table, error_on_test

ENTRIES_FILE, REPLAYS_FILE = "table.csv", "replays.csv"
BEST_REPLAY = "best-replay"
REPLAYED_BUDGETS = (30, 120, 480)


def entry_rows(table: Table, dataset: Dataset, work: Path) -> list[dict[str, object]]:
    """Describe each entry. Its `seconds` are what it costs alone, and `shared_seconds` the part that others share."""
    rows = []
    for name, entry in table.entries.items():
        seconds = table.seconds([name], [name]) - table.start_up
        validation = table.predictions({name: 1.0}, "validation")
        rows.append(
            {
                "recipe": entry.recipe,
                "length": entry.length,
                "validation_loss": table.validation_loss([name]),
                "validation_error": error(table.task, validation, table.validation_targets),
                "test_error": error_on_test(table, {name: 1.0}, dataset, work),
                "seconds": round(seconds, 1),
                "shared_seconds": round(sum(cost.training + cost.testing for cost in entry.shared.values()), 1),
            }
        )
    return rows


def replay_row(table: Table, replay: Replay, budget: int, dataset: Dataset, work: Path) -> dict[str, object]:
    """Score a replay on the test set, and describe it as a run is described."""
    return {
        "budget": budget,
        "error": error_on_test(table, replay.weights, dataset, work),
        "fit_seconds": round(replay.seconds, 1),
        "details": " + ".join(f"{weight:.2f} {name}" for name, weight in replay.weights.items()),
    }


def summarise(datasets: list[Dataset], machine: str, work: Path, results: Path) -> None:
    """Replace these data sets' rows in both files with what the table now holds."""
    for dataset in datasets:
        table = Table.read(dataset, machine, work)
        if table is None:
            continue
        best = {budget: table.best(budget) for budget in REPLAYED_BUDGETS}
        replays = [replay_row(table, replay, budget, dataset, work) for budget, replay in best.items() if replay]
        _replace_rows(results / ENTRIES_FILE, machine, dataset, entry_rows(table, dataset, work))
        _replace_rows(results / REPLAYS_FILE, machine, dataset, replays)


def _replace_rows(file: Path, machine: str, dataset: Dataset, rows: list[dict[str, object]]) -> None:
    frame = pd.DataFrame([{"machine": machine, "dataset": dataset.name} | row for row in rows])
    if file.exists():
        kept = pd.read_csv(file).query("machine != @machine or dataset != @dataset.name")
        frame = pd.concat([kept, frame])
    frame = frame.sort_values("dataset", key=lambda names: names.map(list(DATASETS).index), kind="stable")
    file.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(file, index=False, float_format="%.5g")


def read_replays(results: Path) -> pd.DataFrame:
    """Read the best replays as the runs of one more contender."""
    file = results / REPLAYS_FILE
    return pd.read_csv(file).assign(contender=BEST_REPLAY, seed=0, failed=False) if file.exists() else pd.DataFrame()
