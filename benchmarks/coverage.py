"""Measure how often the 95% intervals and sets hold the truth, on samples of populations whose scores are known."""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mask_populations import MaskPopulation, mask_trial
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
MASK_POPULATIONS = {
    "steady masks": {},
    "uneven masks": {"dice": (0.7,), "spread": 1.5},
    "masks with misses": {"misses": 0.05},
    "five classes of masks": {"shares": (1, 0.8, 0.5, 0.3, 0.2), "dice": (0.95, 0.85, 0.8, 0.6, 0.5), "misses": 0.03},
    "twenty classes of masks": {"shares": (0.3,) * 20, "dice": (0.9,) * 20, "misses": 0.02},
    "a class in 1 of 10": {"shares": (1, 0.1), "dice": (0.95, 0.6), "spread": 1.0},
    "a class in 1 of 30": {"shares": (1, 1 / 30), "dice": (0.95, 0.6), "spread": 1.0},
    "a class in one unit": {"shares": (1, 1), "dice": (0.95, 0.8), "spread": 1.0, "misses": 0.1, "rare_units": 1},
    "a class in two units": {"shares": (1, 1), "dice": (0.95, 0.8), "spread": 1.0, "misses": 0.1, "rare_units": 2},
    "a rare class, often missed": {"shares": (1, 1 / 30), "dice": (0.95, 0.6), "misses": 0.2, "specks": 0.01},
    "a rare class, well found": {"shares": (1, 1 / 30), "dice": (0.95, 0.9)},
    "a rare class, hardly found": {"shares": (1, 1 / 30), "dice": (0.95, 0.1)},
}


def on_a_test_set(
    population: Population | MaskPopulation, count: int, draws: int, rng: np.random.Generator
) -> dict[str, float]:
    trial = mask_trial if isinstance(population, MaskPopulation) else sample_trial
    inside, differing = zip(*(trial(population, count, rng) for _ in range(draws)), strict=True)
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
    parser.add_argument(
        "mode", choices=("test", "choice", "masks"), help="a test set, the examples that choose the model, or masks"
    )
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--counts", nargs="+", type=int, default=[30, 300, 3000])
    parser.add_argument("--populations", nargs="+", choices=[*POPULATIONS, *MASK_POPULATIONS])
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--table", type=Path)
    arguments, rows = parser.parse_args(), []
    measure = after_a_choice if arguments.mode == "choice" else on_a_test_set
    kind, populations = (MaskPopulation, MASK_POPULATIONS) if arguments.mode == "masks" else (Population, POPULATIONS)
    for count, name, grouped in product(arguments.counts, arguments.populations or populations, (False, True)):
        rng = np.random.default_rng([arguments.seed, len(rows)])
        found = measure(kind(grouped=grouped, **populations[name]), count, arguments.draws, rng)
        rows.append({"population": name, "grouped": grouped, "examples": count, "draws": arguments.draws} | found)
        print(name, "in groups" * grouped, count, *(f"{key} {value:.3f}" for key, value in found.items()), flush=True)
        if arguments.table:
            pd.DataFrame(rows).round(4).to_csv(arguments.table, index=False)


if __name__ == "__main__":
    main()
