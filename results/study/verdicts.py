"""Test the slides' four claims on eight runs, with 95% intervals from a jackknife over the runs.

Pools overlap, so the run is the unit of evidence. The intervals hold for this test set, and leave out its own sampling.
"""

import argparse
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats

import menndl

Contrast = Callable[[pd.DataFrame], float]


def mean(draws: pd.DataFrame, runs: int, ensemble: str, measure: str = "accuracy") -> float:
    return draws.loc[(draws["runs"] == runs) & (draws["ensemble"] == ensemble), measure].mean()


def step(draws: pd.DataFrame, k: int) -> float:
    return mean(draws, 1, f"top-{k}") - mean(draws, 1, f"top-{k // 2}")


def over_copies(runs: int, measure: str) -> Contrast:
    return lambda draws: mean(draws, runs, "top-8", measure) - mean(draws, runs, "top-1x8", measure)


CONTRASTS: dict[str, Contrast] = {
    "Top 2 less top 1, one run": lambda draws: step(draws, 2),
    "Top 4 less top 2, one run": lambda draws: step(draws, 4),
    "Top 8 less top 4, one run": lambda draws: step(draws, 8),
    "The first of those steps less the second": lambda draws: step(draws, 2) - step(draws, 4),
    "The first less the third": lambda draws: step(draws, 2) - step(draws, 8),
    "Top 8 less top 1, four runs": lambda draws: mean(draws, 4, "top-8") - mean(draws, 4, "top-1"),
    "Top 8: four runs less one": lambda draws: mean(draws, 4, "top-8") - mean(draws, 1, "top-8"),
    "Diversity: top 8 less copies, one run": over_copies(1, "diversity"),
    "Diversity: top 8 less copies, four runs": over_copies(4, "diversity"),
    "Accuracy: top 8 less copies, one run": over_copies(1, "accuracy"),
    "Accuracy: top 8 less copies, four runs": over_copies(4, "accuracy"),
}


def half_width(contrast: Contrast, draws: pd.DataFrame, runs: int) -> float:
    without = [contrast(draws[[left not in pool for pool in draws["pool"]]]) for left in range(1, runs + 1)]
    return stats.t.ppf(0.975, runs - 1) * math.sqrt((runs - 1) * np.var(without))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=8)
    runs = parser.parse_args().runs
    draws = menndl.study(runs, repeats=math.comb(8, 4)).draws
    print("| Difference | Points | 95% interval |\n|---|---|---|")
    for name, contrast in CONTRASTS.items():
        value, half = 100 * contrast(draws), 100 * half_width(contrast, draws, len(runs))
        print(f"| {name} | {value:+.2f} | {value - half:+.2f} to {value + half:+.2f} |")
    statuses = [menndl.status(run) for run in runs]
    for name, values in {
        "Networks": [each.trained for each in statuses],
        "Generations": [each.generations for each in statuses],
        "Best fitness, %": [100 * each.best.fitness for each in statuses],
    }.items():
        print(f"{name}: {np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}")


if __name__ == "__main__":
    main()
