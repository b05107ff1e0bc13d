"""Write a study as tables and plots."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ensemble.draws import SIZES
from ensemble.study import Study
from menndl.analysis.ensembles import study_pool
from menndl.analysis.scoring_test_set import load_testable_pool
from menndl.errors import MenndlError
from menndl.report.charts import axis_title, format_scores, new_chart, rendered
from menndl.report.tables import write_csv
from menndl.store.outputs import require_replaceable_output, writing_output
from menndl.store.pooling import skipping_damaged
from menndl.store.run import Run

LEGEND = "Mean ± standard deviation over the pools. In brackets: different ensembles / pools that gave one."
MOST_REPEATS = 1000
_TABLES, _PLOTS, _KIND = ("accuracy", "diversity", "draws"), ("accuracy", "diversity"), "part of a study"


def study_runs(runs: Sequence[Run], repeats: int, seed: int, out: Path | None) -> Study:
    if repeats > MOST_REPEATS:
        raise MenndlError(f"--repeats is {repeats:,}, and the limit is {MOST_REPEATS:,}.")
    if out:
        _require_replaceable(out)
    study = skipping_damaged(load_testable_pool(runs), lambda pool: study_pool(runs, pool, repeats, seed))
    if out:
        _write(study, out)
    return study


def _require_replaceable(out: Path) -> None:
    if out.is_file():
        raise MenndlError(f"--out is the file {out}. Give a folder.")
    for name in (*(f"{each}.csv" for each in _TABLES), *(f"{each}.png" for each in _PLOTS)):
        require_replaceable_output(out / name, _KIND)


def _write(study: Study, out: Path) -> None:
    lists = {name: study.draws[name].map(lambda items: " ".join(map(str, items))) for name in ("pool", "members")}
    for name, frame in zip(_TABLES, (study.accuracy, study.diversity, study.draws.assign(**lists)), strict=True):
        write_csv(frame, out / f"{name}.csv", _KIND)
    for name, png in plots(study).items():
        with writing_output(out / f"{name}.png", _KIND) as path:
            path.write_bytes(png)


def text_tables(study: Study) -> dict[str, list[list[str]]]:
    """Format the tables, by title. The first row of each is its heading."""
    differing = study.diversity[study.diversity["ensemble"] != "top-1"]
    unit, scale, digits = (", %", 100, 2) if study.score_name == "accuracy" else ("", 1, 4)
    return {
        f"{axis_title(study.score_name)} on the {study.measured_on} images{unit}": _cells(
            study.accuracy, scale, digits
        ),
        f"Diversity on the {study.measured_on} images": _cells(differing, 1, 4),
    }


def _cells(table: pd.DataFrame, scale: int, digits: int) -> list[list[str]]:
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
    """Draw PNG files, by the name of their measure."""
    figure, axes = _chart("Top networks in the ensemble", axis_title(study.score_name))
    tops = study.accuracy[study.accuracy["ensemble"].str.fullmatch(r"top-\d")]
    for runs, rows in tops.groupby("runs"):
        _line(axes, rows["ensemble"].str.removeprefix("top-").astype(int), rows, f"{runs} run(s)")
    format_scores(axes, study.score_name)
    accuracy = rendered(figure)

    figure, axes = _chart("Runs in the pool", "Diversity")
    for name, rows in study.diversity[study.diversity["ensemble"] != "top-1"].groupby("ensemble", sort=False):
        _line(axes, rows["runs"], rows, name)
    return {"accuracy": accuracy, "diversity": rendered(figure)}


def _chart(x: str, y: str) -> tuple[Figure, Axes]:
    figure, axes = new_chart(x, y)
    # The legend goes on the right, clear of the bars.
    axes.set_position(axes.get_position().shrunk(0.72, 1))
    return figure, axes


def _line(axes: Axes, sizes: pd.Series, rows: pd.DataFrame, label: str) -> None:
    # Shifted a little, so that the bars of different lines do not hide each other.
    places = sizes.map(math.log2) + 0.04 * (len(axes.containers) - 1.5)
    axes.errorbar(places, rows["mean"], rows["std"].fillna(0), fmt="o-", ms=4, lw=1.2, elinewidth=0.8, label=label)
    axes.set_xticks(range(len(SIZES)), map(str, SIZES))
    axes.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
