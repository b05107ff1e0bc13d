"""How ensembles improve with more members and more runs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from ensemble.draws import SIZES, copies_studied, measure_draws
from ensemble.errors import EnsembleError
from ensemble.pool import Pool, Split

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Study:
    """A study's tables. `draws` has a row for each ensemble of each pool, and the other two sum them up.

    What is called accuracy is the score that `score_name` names.
    """

    measured_on: Split
    accuracy: "pd.DataFrame"
    diversity: "pd.DataFrame"
    draws: "pd.DataFrame"
    notes: list[str]
    score_name: str = "accuracy"


def run_study(runs: Sequence[Pool], repeats: int, seed: int) -> Study:
    """Measure ensembles from pools of these runs, each of which is given as a pool of its own."""
    # Imported here so that `import menndl` does not wait for it.
    import pandas as pd

    split: Split = "validation" if runs[0].test_targets is None else "test"
    if (labels := runs[0].targets(split)) is None:
        raise EnsembleError(
            "The data has no test set, and under the paper protocol networks share no validation images, so there "
            "is nothing to measure an ensemble on. Search data with a test set, or use the fast protocol."
        )
    draws = pd.DataFrame(map(asdict, measure_draws(runs, split, labels, repeats, seed)))
    accuracy, diversity = (_summary(draws, measure) for measure in ("accuracy", "diversity"))
    return Study(
        split,
        accuracy,
        diversity,
        draws,
        [*_cautions(accuracy, split, repeats), *_needs(runs)],
        runs[0].task.score_name,
    )


def _summary(draws: "pd.DataFrame", measure: str) -> "pd.DataFrame":
    """Average a measure over the pools. The deviation is missing where they all gave one ensemble."""
    table = draws.groupby(["runs", "ensemble"], as_index=False).agg(
        pools=("pool", "size"), ensembles=("members", "nunique"), mean=(measure, "mean"), std=(measure, "std")
    )
    table["std"] = table["std"].where(table["ensembles"] > 1)
    order = table["ensemble"].map(lambda name: (name == "greedy", "x" in name, name))
    return table.assign(order=order).sort_values(["runs", "order"], ignore_index=True).drop(columns="order")


def _cautions(table: "pd.DataFrame", split: Split, repeats: int) -> Iterator[str]:
    pools = table.groupby("runs")["pools"].max()
    counts = ", ".join(f"{count} of {size} run(s)" for size, count in pools.items())
    yield f"Distinct pools, of the {repeats} draws asked for: {counts}. No pool counts twice."
    if any(count > 1 for size, count in pools.items() if size != 1):
        yield "Pools of several runs overlap, so ± shows their spread, and gives no standard error."
    if split == "validation":
        yield "There is no test set. Members were chosen on these images, which flatters large pools and greedy most."


def _needs(runs: Sequence[Pool]) -> Iterator[str]:
    if larger := [str(size) for size in SIZES if size > len(runs)]:
        yield f"Pools of {', '.join(larger)} need that many runs, each with its own seed; there are {len(runs)}."
    if (fewest := min(len(run.ranking()) for run in runs)) < SIZES[-1]:
        yield (
            f"Top-k needs k independently trained networks in a pool, and a run has only {fewest}. "
            "Extend the searches with a larger --networks."
        )
    wanted, studied = SIZES[-1], copies_studied(runs)
    if lacking := sum(len(run.copies_of(run.ranking()[0])) < wanted for run in runs):
        biased = any(len(run.copies_of(run.ranking()[0])) < studied for run in runs)
        yield (
            f"Top-1x{wanted} needs `menndl retrain RUN --copies {wanted}` on each run by itself; {lacking} lack it."
            + " The copies' column covers only the pools whose winner has copies, so it is not like for like." * biased
        )
    if runs[0].validation_targets is None:
        yield "Greedy selection needs runs that share a validation split, as under the fast protocol."
