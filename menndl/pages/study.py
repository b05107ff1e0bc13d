"""A study's tables as text, and its plots."""

import math
from typing import TYPE_CHECKING

from ensemble.draws import SIZES
from ensemble.study import Study
from menndl.pages.charts import new_chart, percent, rendered

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEGEND = "Mean ± standard deviation over the pools. In brackets: different ensembles / pools that gave one."


def text_tables(study: Study) -> dict[str, list[list[str]]]:
    """By title. The first row is the heading."""
    differing = study.diversity[study.diversity["ensemble"] != "top-1"]
    return {
        f"Accuracy on the {study.measured_on} images, %": _cells(study.accuracy, 100, 2),
        f"Diversity on the {study.measured_on} images": _cells(differing, 1, 4),
    }


def _cells(table: "pd.DataFrame", scale: int, digits: int) -> list[list[str]]:
    def text(mean: float, std: float, ensembles: int, pools: int) -> str:
        spread = "" if math.isnan(std) else f" ± {scale * std:.{digits}f}"
        return f"{scale * mean:.{digits}f}{spread} ({ensembles}/{pools})"

    cells = {(row.runs, row.ensemble): text(row.mean, row.std, row.ensembles, row.pools) for row in table.itertuples()}
    # The largest pools can fill the most columns.
    names = [name for runs, name in cells if runs == table["runs"].max()]
    names += [name for name in table["ensemble"].unique() if name not in names]
    rows = [[str(runs), *(cells.get((runs, name), "-") for name in names)] for runs in table["runs"].unique()]
    return [["Runs", *names], *rows]


def plots(study: Study) -> dict[str, bytes]:
    """PNG files, by the name of their measure."""
    figure, axes = _chart("Top networks in the ensemble", "Accuracy")
    tops = study.accuracy[study.accuracy["ensemble"].str.fullmatch(r"top-\d")]
    for runs, rows in tops.groupby("runs"):
        _line(axes, rows["ensemble"].str.removeprefix("top-").astype(int), rows, f"{runs} run(s)")
    axes.yaxis.set_major_formatter(percent)
    accuracy = rendered(figure)

    figure, axes = _chart("Runs in the pool", "Diversity")
    for name, rows in study.diversity[study.diversity["ensemble"] != "top-1"].groupby("ensemble", sort=False):
        _line(axes, rows["runs"], rows, name)
    return {"accuracy": accuracy, "diversity": rendered(figure)}


def _chart(x: str, y: str) -> tuple["Figure", "Axes"]:
    figure, axes = new_chart(x, y)
    # The legend goes on the right, clear of the bars.
    axes.set_position(axes.get_position().shrunk(0.72, 1))
    return figure, axes


def _line(axes: "Axes", sizes: "pd.Series", rows: "pd.DataFrame", label: str) -> None:
    # Shifted a little, so that the bars of different lines do not hide each other.
    places = sizes.map(math.log2) + 0.04 * (len(axes.containers) - 1.5)
    axes.errorbar(places, rows["mean"], rows["std"].fillna(0), fmt="o-", ms=4, lw=1.2, elinewidth=0.8, label=label)
    axes.set_xticks(range(len(SIZES)), map(str, SIZES))
    axes.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
