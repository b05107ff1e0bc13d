"""Write the HTML report of one or more runs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ensemble.draws import REPEATS
from ensemble.errors import EnsembleError
from ensemble.evaluation import EnsembleReport, evaluate
from ensemble.pool import Ensemble, Pool
from ensemble.study import Study
from menndl.analysis.ensembles import choose, study_pool
from menndl.analysis.status import read_status
from menndl.data.dataset import Description
from menndl.errors import DamagedFileError, MenndlError, printable, warn
from menndl.report import charts
from menndl.report.error_analysis import Analysis, ErrorAnalysis
from menndl.report.members import MemberView, member_view
from menndl.report.outputs import describe_error, outputs_context
from menndl.report.study import LEGEND, plots, text_tables
from menndl.report.timeline import Timeline, utilisation_over_time
from menndl.store.data_file import read_description, read_names
from menndl.store.files import replacing
from menndl.store.history import load_history
from menndl.store.image_cache import map_images
from menndl.store.model_file import member_ids, read_mixture
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run
from menndl.support.units import readable
from menndl.task.classification import Classification
from menndl.task.inputs import INPUT_NOUNS
from menndl.task.scoring import readable_score

_MARK = b'<meta name="generator" content="menndl">'
_MOST_CLASSES_IN_A_TABLE, _MOST_LISTED, _MISTAKES = 20, 15, 24


def write_report(runs: Sequence[Run], out: Path | None) -> Path:
    whole, page = load_pool(runs), out or (runs[0].report if len(runs) == 1 else Path("report.html"))
    require_replaceable_page(page)

    def write(pool: Pool) -> None:
        chosen, combine = (len(runs) == 1 and _saved(runs[0], pool)) or (choose(pool, None, None), "softmax")
        statuses, summary = [read_status(run) for run in runs], evaluate(pool, chosen, combine)
        write_page(page, runs, statuses, pool, chosen, summary, _study(runs, pool) if runs[1:] else None)

    skipping_damaged(whole, write)
    return page


def _study(runs: Sequence[Run], pool: Pool) -> Study | None:
    try:
        return study_pool(runs, pool, REPEATS, seed=0)
    except DamagedFileError:
        raise
    except (MenndlError, EnsembleError) as error:
        warn(f"The report has no study. {error}")
        return None


def _saved(run: Run, pool: Pool) -> tuple[Ensemble, str] | None:
    """Read the run's model as an ensemble, if it is made of the run's networks."""
    entries = {entry.id: entry for entry in pool.entries}
    with suppress(MenndlError, KeyError):
        mixture = read_mixture(run.model)
        return Ensemble(tuple(entries[name] for name in member_ids(run.model)), mixture.weights), mixture.combine
    return None


def require_replaceable_page(out: Path) -> None:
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

    def view_of(source: str) -> MemberView:
        file = Path(source)
        history = next(each for run, each in zip(runs, histories, strict=True) if run.network(file.stem) == file)
        return member_view(file.stem, history, description)

    members = [view_of(member.source) for member in chosen.members]
    timelines = [Timeline(*pair) for pair in zip(runs, histories, strict=True)]
    points = [point for each in timelines for point in each.points({member.source for member in chosen.members})]
    macs, busy = sum(each.success.cost.macs for each in members), utilisation_over_time(timelines)
    model = None if summary.validation_score is None else (macs, summary.validation_score)
    context = {
        "runs": [(printable(run.folder.resolve().name), status) for run, status in zip(runs, statuses, strict=True)],
        "data": description,
        "summary": summary,
        "noun": INPUT_NOUNS[description.preprocessing.dims],
        "members": members,
        "macs": macs,
        "single": view_of(summary.best_single.file).success,
        "fitness_chart": charts.fitness_over_time(points),
        "cost_chart": charts.score_against_cost(points, model, summary.score_name),
        "utilisation_chart": busy and charts.utilisation(*busy),
        "analysis": None,
        "study": study and _studied(study),
    }
    if summary.measured_on and (labels := pool.targets(summary.measured_on)) is not None:
        kind = ErrorAnalysis if summary.task == "classification" else Analysis
        context |= _measured(kind(pool, chosen, summary, summary.measured_on, labels), runs[0], description)
    environment = Environment(
        loader=PackageLoader("menndl.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"percent": "{:.2%}".format, "thousands": "{:,}".format, "duration": readable}
    environment.filters["score"] = partial(readable_score, summary.score_name)
    with replacing(out, sweep=True) as path:
        path.write_text(environment.get_template("page.html").render(context), encoding="utf-8")


def _studied(study: Study) -> dict[str, Any]:
    pictures = {name: charts.data_uri(png) for name, png in plots(study).items()}
    return {"tables": text_tables(study), "notes": [LEGEND, *study.notes], **pictures}


def _measured(analysis: Analysis, run: Run, description: Description) -> dict[str, Any]:
    task, labels = description.task, analysis.labels
    score, single = task.score(analysis.predictions, labels), analysis.pool.ranking()[0].logits(analysis.split)
    if isinstance(task, Classification):
        assert isinstance(analysis, ErrorAnalysis)
        wrong, own = analysis.most_confident_mistakes(_MISTAKES), _by_class(analysis, task)
        errors = [
            f"{task.names[labels[row]]}, taken for {task.names[analysis.predicted[row]]} "
            f"at {analysis.predictions[row].max():.0%}"
            for row in wrong
        ]
    else:
        losses, own = task.losses(analysis.predictions, labels), outputs_context(analysis, task)
        wrong = np.argsort(-losses, kind="stable")[: min(_MISTAKES, np.count_nonzero(losses))]
        errors = [describe_error(analysis, task, row) for row in wrong]
    return own | {
        "analysis": analysis,
        "score": score,
        "single_score": task.score(task.link(single), labels),
        "size_chart": charts.score_by_size(analysis.by_size(), (len(analysis.chosen.members), score), task.score_name),
        "mistakes": list(_mistakes(analysis, run, description, wrong, errors)),
    }


def _by_class(analysis: ErrorAnalysis, task: Classification) -> dict[str, Any]:
    names, (pairs, counts) = task.class_names, analysis.confusions()
    totals, right = analysis.by_class()
    few = len(names) <= _MOST_CLASSES_IN_A_TABLE
    cells = dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True))
    weakest = sorted(np.flatnonzero(totals).tolist(), key=lambda each: right[each] / totals[each])[:_MOST_LISTED]
    return {
        "balanced_accuracy": task.balanced_accuracy(analysis.predictions, analysis.labels),
        "calibration_chart": charts.calibration(analysis.reliability()),
        "confusion_chart": None if few else charts.confusion(pairs, counts, len(names)),
        "cells": cells,
        "totals": totals.tolist(),
        "commonest": sorted(((count, *pair) for pair, count in cells.items() if pair[0] != pair[1]), reverse=True)[
            :_MOST_LISTED
        ],
        "weakest": [(each, int(right[each])) for each in weakest],
    }


def _mistakes(
    analysis: Analysis, run: Run, description: Description, wrong: np.ndarray, errors: list[str]
) -> Iterator[dict[str, Any]]:
    """List these mistakes, with pictures unless the run's cache is gone or does not open."""
    split = "test" if analysis.split == "test" else "train"
    positions = (wrong if split == "test" else description.validation_indices[wrong]).tolist()
    try:
        images = map_images(run, split)
    except MenndlError:
        images = None
    for error, position, name in zip(errors, positions, read_names(run, split, positions), strict=True):
        yield {"picture": None if images is None else charts.thumbnail(images[position]), "name": name, "error": error}
