"""Plot error against time, for a commit, its rivals and the best replays of the table."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.suite.datasets import DATASETS, SUBSETS
from benchmarks.suite.score import BEST_RIVAL
from benchmarks.suite.summary import BEST_REPLAY

_IMAGES = [name for name in SUBSETS["all"] if DATASETS[name].kind == "images"]
_OTHERS = [name for name in SUBSETS["all"] if name not in _IMAGES]
# Each contender's label, colour and line.
_LINES = {
    "convnext": ("A fine-tuned ConvNeXt", "C1", "s-"),
    "autogluon": ("AutoGluon", "C2", "^-"),
    BEST_RIVAL: ("The best rival on each set", "C3", "v-"),
    BEST_REPLAY: ("The best replay of the table", "grey", "D--"),
}


def draw(by_budget: dict[int, pd.DataFrame], commit: str, out: Path) -> None:
    """Draw a panel for images, one for the other sets, and one for the sets that have longer runs, if any do.

    `by_budget` holds the rows of `at_budget` for each budget.
    """
    panels = [(f"{len(_IMAGES)} sets of images", _IMAGES, ["convnext", "autogluon"])]
    panels.append((f"{len(_OTHERS)} sets of signals, volumes and masks", _OTHERS, [BEST_RIVAL]))
    long = list(SUBSETS["long"])
    if len(_points(by_budget, commit, long)) > len(_points(by_budget, commit, list(SUBSETS["all"]))):
        panels.append((f"{len(long)} sets with longer runs", long, [BEST_RIVAL]))
    figure = Figure(figsize=(4.5 * len(panels), 4.4), layout="constrained")
    lines = {commit: (f"menndl at {commit}", "C0", "o-")} | _LINES
    legend = {}
    for axes, (title, names, rivals) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        _draw_panel(axes, by_budget, names, {each: lines[each] for each in (commit, *rivals, BEST_REPLAY)})
        axes.set(title=title, xlabel="Seconds to a finished model", ylabel="Test error, where menndl's first is 1")
        legend |= {line.get_label(): line for line in axes.lines}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out, dpi=110)


def _points(by_budget: dict[int, pd.DataFrame], contender: str, names: list[str]) -> pd.DataFrame:
    """Average a contender's seconds and log errors, at each budget at which it was run on all these data sets."""
    points = {}
    for budget, rows in by_budget.items():
        own = rows[(rows["contender"] == contender) & rows["dataset"].isin(names)]
        means = own.groupby("dataset")[["fit_seconds", "log_error"]].mean()
        if len(means) == len(names):
            points[budget] = means.mean()
    return pd.DataFrame(points, index=["fit_seconds", "log_error"]).T


def _draw_panel(
    axes: Axes, by_budget: dict[int, pd.DataFrame], names: list[str], lines: dict[str, tuple[str, str, str]]
) -> None:
    """Draw each line at the budgets of the first, relative to the first point of the first."""
    reference = _points(by_budget, next(iter(lines)), names)
    if reference.empty:
        return
    shown = {budget: by_budget[budget] for budget in reference.index}
    for contender, (label, colour, style) in lines.items():
        points = _points(shown, contender, names)
        if points.empty:
            continue
        relative = np.exp(points["log_error"] - reference["log_error"].iloc[0])
        axes.plot(points["fit_seconds"], relative, style, color=colour, label=label)
    axes.set(xscale="log", ylim=(0, 1.1 * axes.dataLim.y1))
    axes.set_xticks(list(shown), [str(budget) for budget in shown])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
