"""The suite's one score: the geometric mean, over data sets, of the ratio of two contenders' errors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.suite.contenders import RIVALS
from benchmarks.suite.datasets import DATASETS

BEST_RIVAL = "best-rival"
_RESAMPLES = 10_000
# Fewer sets than this have too few different resamples for an interval.
_FEWEST_SETS = 5


@dataclass(frozen=True)
class Score:
    """How one contender's errors compare with another's. A ratio below 1 means that the first errs less.

    Attributes:
        ratio: The geometric mean of the ratios.
        interval: Its 95% interval, or None with too few data sets.
        ratios: The ratio on each data set that both were run on.
        seeds: The fewest seeds that the first contender has on one of those.
    """

    ratio: float
    interval: tuple[float, float] | None
    ratios: dict[str, float]
    seeds: int

    @property
    def wins(self) -> int:
        return sum(each < 1 for each in self.ratios.values())

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.ratio:.2f}"
        return f"{self.ratio:.2f} ({self.interval[0]:.2f} to {self.interval[1]:.2f})"


def at_budget(runs: pd.DataFrame, budget: int) -> pd.DataFrame:
    """Select one machine's runs that stand for a budget, and add their `log_error`.

    The rival with the least error on each set appears a second time, as `best-rival`. That choice is made with
    hindsight, which favours the rivals.
    """
    rows = runs[runs["budget"].isin([budget, 0])].copy()
    rows["log_error"] = np.log(np.maximum(rows["error"].astype(float), rows["dataset"].map(_least_error)))
    means = rows[rows["contender"].isin(RIVALS)].groupby(["dataset", "contender"])["log_error"].mean()
    winners = list(means.groupby("dataset").idxmin())
    is_winner = pd.MultiIndex.from_frame(rows[["dataset", "contender"]]).isin(winners)
    best = rows[is_winner].assign(contender=BEST_RIVAL)
    return pd.concat([rows, best], ignore_index=True)


def _least_error(name: str) -> float:
    """Count a faultless run as half of one test example, since no ratio can be taken with zero."""
    dataset = DATASETS[name]
    return 0.0 if dataset.task == "regression" else 0.5 / dataset.test


def compare(rows: pd.DataFrame, contender: str, other: str) -> Score | None:
    """Score a contender against another in the rows of `at_budget`, or give None if they share no data set."""
    ours, theirs = _log_errors(rows, contender), _log_errors(rows, other)
    names = [name for name in DATASETS if name in ours and name in theirs]
    if not names:
        return None
    log_ratios = {name: ours[name].mean() - theirs[name].mean() for name in names}
    interval = None
    if len(names) >= _FEWEST_SETS:
        interval = _bootstrap_interval([ours[name] for name in names], [theirs[name] for name in names])
    ratios = {name: float(np.exp(each)) for name, each in log_ratios.items()}
    seeds = min(len(ours[name]) for name in names)
    return Score(float(np.exp(np.mean(list(log_ratios.values())))), interval, ratios, seeds)


def _log_errors(rows: pd.DataFrame, contender: str) -> dict[str, np.ndarray]:
    own = rows[rows["contender"] == contender]
    return {name: each.to_numpy() for name, each in own.groupby("dataset")["log_error"]}


def _bootstrap_interval(ours: list[np.ndarray], theirs: list[np.ndarray]) -> tuple[float, float]:
    """Resample the data sets, and each contender's seeds within every set that is drawn."""
    rng, count = np.random.default_rng(0), len(ours)
    drawn = rng.integers(count, size=(_RESAMPLES, count))
    log_ratios = np.zeros(drawn.shape)
    for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        is_this_set = drawn == position
        times = is_this_set.sum()
        own_means = rng.choice(own, (times, len(own))).mean(axis=1)
        other_means = rng.choice(other, (times, len(other))).mean(axis=1)
        log_ratios[is_this_set] = own_means - other_means
    # Plain percentiles are too narrow with so few sets. This is the expanded interval of Hesterberg (2015).
    tail = stats.norm.cdf(np.sqrt(count / (count - 1)) * stats.t.ppf(0.025, count - 1))
    low, high = np.exp(np.quantile(log_ratios.mean(axis=1), [tail, 1 - tail]))
    return float(low), float(high)
