"""Measure how often the 95% intervals and sets hold the truth, on samples of populations whose scores are known."""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from populations import Population, choice_trial, covers, sample_trial

POPULATIONS = {
    "no signal": {"signal": 0},
    "some signal": {"signal": 1.2},
    "rare class": {"signal": 1.5, "rare": 0.1},
    "five classes": {"signal": 1.5, "outputs": 5},
    "nearly perfect": {"signal": 4.5},
    "three labels": {"kind": "multilabel", "signal": 1.5, "outputs": 3},
    "number, no signal": {"kind": "regression", "signal": 0, "outputs": 1},
    "number": {"kind": "regression", "signal": 1.5, "outputs": 1},
}


def on_a_test_set(population: Population, count: int, draws: int, rng: np.random.Generator) -> dict[str, float]:
    inside, differing = zip(*(sample_trial(population, count, rng) for _ in range(draws)), strict=True)
    alarms = pd.DataFrame(differing).astype(float).mean().add_prefix("differ_")
    return pd.concat([pd.DataFrame(inside).astype(float).mean(), alarms]).to_dict()


def after_a_choice(population: Population, count: int, draws: int, rng: np.random.Generator) -> dict[str, float]:
    estimates, truths, held, chosen_by = zip(*(choice_trial(population, count, rng) for _ in range(draws)), strict=True)
    pairs = list(zip(estimates, truths, strict=True))
    inside = pd.DataFrame({name: covers(each, truth[name]) for name, each in own.items()} for own, truth in pairs)
    headline = population.task.score_name
    means = {
        "set_or_interval": pd.Series(held, dtype=float).mean(),
        "score_that_chose": np.mean(chosen_by),
        "score_estimated": np.mean([each[headline].value for each in estimates if headline in each]),
        "score_true": np.mean([each[headline] for each in truths]),
        "auc_estimated": pd.Series([each["auc"].value for each in estimates if "auc" in each], dtype=float).mean(),
    }
    return inside.astype(float).mean().to_dict() | means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("test", "choice"), help="a test set, or the examples that choose the model")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--counts", nargs="+", type=int, default=[30, 300, 3000])
    parser.add_argument("--populations", nargs="+", choices=POPULATIONS, default=list(POPULATIONS))
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--table", type=Path)
    arguments, rows = parser.parse_args(), []
    measure = on_a_test_set if arguments.mode == "test" else after_a_choice
    for count, name, grouped in product(arguments.counts, arguments.populations, (False, True)):
        rng = np.random.default_rng([arguments.seed, len(rows)])
        found = measure(Population(grouped=grouped, **POPULATIONS[name]), count, arguments.draws, rng)
        rows.append({"population": name, "grouped": grouped, "examples": count, "draws": arguments.draws} | found)
        print(name, "in groups" * grouped, count, *(f"{key} {value:.3f}" for key, value in found.items()), flush=True)
        if arguments.table:
            pd.DataFrame(rows).round(4).to_csv(arguments.table, index=False)


if __name__ == "__main__":
    main()
