"""Learn from the table the order in which a search first tries its recipes, and write it into the package."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.suite.datasets import DATASETS
from benchmarks.suite.summary import ENTRIES_FILE
from menndl.evolution import portfolio

# Every recipe is compared at its best within these seconds, which leaves out the lengths that only winners were given.
_MOST_SECONDS = 30
_FIRST_LENGTH, _SECOND_LENGTH = 5, 15


def step_of(recipe: str) -> tuple[str, str] | None:
    """Give the arm and the design of which a recipe of the table is one size, if the search has those."""
    words = recipe.split()
    if words[0] == "head":
        if "random" in words:
            return portfolio.FILTER_HEADS, ""
        return (portfolio.TRANSFORMER_HEADS if "dinov2" in words else portfolio.CONVOLUTIONAL_HEADS), ""
    if words[:2] == ["fine-tune", "atto"]:
        return portfolio.FINE_TUNES, "rotated" if "rotated" in words else f"{words[3]} stages"
    if words[0] == "scratch" and "rotated" not in words:
        return (portfolio.ON_SPECTROGRAMS if "spectrograms" in words else portfolio.FROM_SCRATCH), words[1]
    return None


def excess_losses(entries: pd.DataFrame) -> pd.DataFrame:
    """Give, for each set and step, the logarithm of its least validation loss over the set's least of all.

    A step that a set lacks counts as that set's worst.
    """
    entries = entries.assign(step=entries.recipe.map(step_of)).dropna(subset="step")
    entries = entries[entries.seconds <= _MOST_SECONDS]
    losses = np.log(entries.groupby(["dataset", "step"]).validation_loss.min().unstack())
    losses = losses.apply(lambda row: row.fillna(row.max()), axis=1)
    return losses.sub(losses.min(axis=1), axis=0)


def greedy_order(excess: pd.DataFrame) -> list[tuple[str, str]]:
    """Keep adding the step that most lowers the mean, over the sets, of the best loss so far.

    Once no step lowers it, the choice begins anew among the rest, as in Auto-sklearn 2 (Feurer and others, 2022).
    """
    order: list[tuple[str, str]] = []
    best = pd.Series(math.inf, excess.index)
    while remaining := [step for step in excess if step not in order]:
        means = {step: np.minimum(best, excess[step]).mean() for step in remaining}
        step = min(means, key=means.get)
        if means[step] < best.mean():
            order.append(step)
            best = np.minimum(best, excess[step])
        else:
            best[:] = math.inf
    return order


def left_out_excess(excess: pd.DataFrame, steps: int) -> float:
    """Give the geometric mean, over the sets, of the loss that is left after some steps of the other sets' order."""
    found = [excess.loc[[name], greedy_order(excess.drop(name))[:steps]].min(axis=None) for name in excess.index]
    return math.exp(np.mean(found))


def drift_between_rungs(entries: pd.DataFrame) -> float:
    """Give the deviation of the change in the log ratio of two arms' best losses, when both train thrice as long."""
    entries = entries.assign(arm=entries.recipe.map(lambda recipe: (step_of(recipe) or [None])[0]))
    losses = np.log(entries.groupby(["dataset", "arm", "length"]).validation_loss.min().unstack())
    changes = (losses[_SECOND_LENGTH] - losses[_FIRST_LENGTH]).dropna()
    return math.sqrt(2 * changes.groupby("dataset").var().mean())


def learn_portfolio(results: Path, out: Path) -> list[str]:
    """Write the order for each kind of input, and give lines that say how well it does on sets that were left out."""
    entries = pd.read_csv(results / ENTRIES_FILE)
    entries = entries[entries.dataset.map(lambda name: DATASETS[name].kind != "masks")]
    with_spectrograms = set(entries.dataset[entries.recipe.str.endswith("on spectrograms")])
    kinds = entries.dataset.map(lambda name: portfolio.kind_of_input(DATASETS[name].dims, name in with_spectrograms))
    orders, lines = {}, []
    for inputs, own in entries.groupby(kinds):
        excess = excess_losses(own)
        orders[inputs] = [{"arm": arm, "design": design} for arm, design in greedy_order(excess)]
        if len(excess) > 1:
            ratios = ", ".join(f"{left_out_excess(excess, steps):.2f}" for steps in (1, 2, 3, 4))
            lines.append(f"On {inputs} that were left out, the first steps' loss over the best recipe's is {ratios}.")
    out.write_text(json.dumps(orders, indent=2) + "\n")
    return [*lines, f"The drift between rungs is {drift_between_rungs(entries):.2f}."]
