"""Gather what the template shows, and write the page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ensemble.evaluation import EnsembleReport
from ensemble.metrics import balanced_accuracy
from ensemble.pool import Ensemble, Pool
from ensemble.study import Study
from menndl.data.dataset import Description
from menndl.data.folders import printable
from menndl.durations import readable
from menndl.errors import MenndlError
from menndl.pages import charts
from menndl.pages.findings import Findings
from menndl.pages.members import Portrait, portrait
from menndl.pages.study import LEGEND, plots, text_tables
from menndl.pages.timeline import Timeline, utilisation_over_time
from menndl.store.data_file import map_images, read_description, read_names
from menndl.store.files import replacing
from menndl.store.history import load_history
from menndl.store.run import Run

_MARK = b'<meta name="generator" content="menndl">'
_MOST_CLASSES_IN_A_TABLE, _MOST_LISTED, _MISTAKES = 20, 15, 24


def require_replaceable(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise MenndlError(f"--out is {out}. Give a file whose name ends in .html.")
    if out.exists():
        with out.open("rb") as file:
            if _MARK not in file.read(1000):
                raise MenndlError(f"{out} exists, and is not a report of menndl's. Move it, or give another --out.")


def write_page(
    out: Path,
    runs: Sequence[Run],
    statuses: Sequence[Any],
    pool: Pool,
    chosen: Ensemble,
    summary: EnsembleReport,
    study: Study | None,
) -> None:
    description, histories = read_description(runs[0]), [load_history(run) for run in runs]

    def portrait_of(source: str) -> Portrait:
        file = Path(source)
        history = next(each for run, each in zip(runs, histories, strict=True) if run.network(file.stem) == file)
        return portrait(file.stem, history, description.preprocessing)

    portraits = [portrait_of(member.source) for member in chosen.members]
    timelines = [Timeline(*pair) for pair in zip(runs, histories, strict=True)]
    points = [point for each in timelines for point in each.points({member.source for member in chosen.members})]
    macs, busy = sum(each.success.cost.macs for each in portraits), utilisation_over_time(timelines)
    model = None if summary.validation_accuracy is None else (macs, summary.validation_accuracy)
    context = {
        "runs": [(printable(run.folder.resolve().name), status) for run, status in zip(runs, statuses, strict=True)],
        "data": description,
        "summary": summary,
        "portraits": portraits,
        "macs": macs,
        "single": portrait_of(summary.best_single.file).success,
        "fitness_chart": charts.fitness_over_time(points),
        "cost_chart": charts.accuracy_against_cost(points, model),
        "utilisation_chart": busy and charts.utilisation(*busy),
        "findings": None,
        "study": study and _studied(study),
    }
    labels = pool.test_labels if summary.measured_on == "test" else pool.validation_labels
    if summary.measured_on and labels is not None:
        context |= _measured(Findings(pool, chosen, summary, summary.measured_on, labels), runs[0], description)
    environment = Environment(
        loader=PackageLoader("menndl.pages", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"percent": "{:.2%}".format, "thousands": "{:,}".format, "duration": readable}
    with replacing(out) as path:
        path.write_text(environment.get_template("page.html").render(context), encoding="utf-8")


def _studied(study: Study) -> dict[str, Any]:
    pictures = {name: charts.data_uri(png) for name, png in plots(study).items()}
    return {"tables": text_tables(study), "notes": [LEGEND, *study.notes], **pictures}


def _measured(findings: Findings, run: Run, description: Description) -> dict[str, Any]:
    names, (pairs, counts) = description.preprocessing.class_names, findings.confusions()
    totals, right = findings.by_class()
    few = len(names) <= _MOST_CLASSES_IN_A_TABLE
    cells = dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True))
    weakest = sorted(np.flatnonzero(totals).tolist(), key=lambda each: right[each] / totals[each])[:_MOST_LISTED]
    return {
        "findings": findings,
        "balanced_accuracy": balanced_accuracy(findings.probabilities, findings.labels),
        "size_chart": charts.accuracy_by_size(
            findings.by_size(), (len(findings.chosen.members), findings.right.mean())
        ),
        "calibration_chart": charts.calibration(findings.reliability()),
        "confusion_chart": None if few else charts.confusion(pairs, counts, len(names)),
        "cells": cells,
        "totals": totals.tolist(),
        "commonest": sorted(((count, *pair) for pair, count in cells.items() if pair[0] != pair[1]), reverse=True)[
            :_MOST_LISTED
        ],
        "weakest": [(each, int(right[each])) for each in weakest],
        "mistakes": list(_mistakes(findings, run, description)),
    }


def _mistakes(findings: Findings, run: Run, description: Description) -> Iterator[dict[str, Any]]:
    """Without pictures if the run's cache has been deleted."""
    split, wrong = "test" if findings.split == "test" else "train", findings.most_confident_mistakes(_MISTAKES)
    positions = (wrong if split == "test" else description.validation_indices[wrong]).tolist()
    images = map_images(run, split) if run.cache(split).exists() else None
    for index, position, name in zip(wrong, positions, read_names(run, split, positions), strict=True):
        yield {
            "picture": None if images is None else charts.thumbnail(images[position]),
            "name": name,
            "actual": findings.labels[index],
            "predicted": findings.predicted[index],
            "confidence": findings.probabilities[index].max(),
        }
