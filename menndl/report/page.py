"""Write the HTML report of one or more runs."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.draws import REPEATS
from ensemble.errors import EnsembleError
from ensemble.evaluation import EnsembleReport, evaluate
from ensemble.pool import Ensemble, Pool, Split
from ensemble.study import Study
from menndl.analysis.ensembles import choose, study_pool
from menndl.analysis.status import read_status
from menndl.errors import DamagedFileError, MenndlError, printable, warn
from menndl.evaluation.scores import Evaluation, score
from menndl.evaluation.testing import from_logits, pictures_in
from menndl.report import charts
from menndl.report.evidence import evidence, thumbnails
from menndl.report.members import MemberView, member_view
from menndl.report.rendering import require_replaceable_page, write_page
from menndl.report.study import LEGEND, plots, text_tables
from menndl.report.timeline import Timeline, utilisation_over_time
from menndl.report.wording import search_methods
from menndl.store.backbone_file import Origin
from menndl.store.data_file import read_manifest, read_versions
from menndl.store.files import reading_hdf5
from menndl.store.history import History, load_history
from menndl.store.model_file import member_ids, read_mixture
from menndl.store.network_file import origins_in
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run
from menndl.task.inputs import INPUT_NOUNS

_LARGEST_TOP = 16


def write_report(runs: Sequence[Run], out: Path | None) -> tuple[Path, Evaluation | None]:
    """Write the page, and give its path and the scores at its top."""
    whole, page = load_pool(runs), out or (runs[0].report if len(runs) == 1 else Path("report.html"))
    require_replaceable_page(page)

    def write(pool: Pool) -> Evaluation | None:
        chosen, combine = (len(runs) == 1 and _saved(runs[0], pool)) or (choose(pool, None, None), "softmax")
        summary = evaluate(pool, chosen, combine)
        context: dict[str, Any] = _search(runs, pool, summary) | {"evaluation": None, "suspects": _suspects(runs[0])}
        if summary.measured_on:
            context |= _measured(runs[0], pool, summary, summary.measured_on)
        study = _study(runs, pool) if runs[1:] else None
        write_page(page, "run.html", context | {"study": study and _studied(study)})
        return context["evaluation"]

    return page, skipping_damaged(whole, write)


def methods_of(runs: Sequence[Run], summary: EnsembleReport) -> str:
    origins = list[Origin]()
    for member in summary.member_details:
        with reading_hdf5(Path(member.file), "network file", check=False) as file:
            origins += origins_in(file)
    settings, statuses = [run.read_settings() for run in runs], list(map(read_status, runs))
    return search_methods(
        read_manifest(runs[0]), settings, statuses, read_versions(runs[0]), len(summary.members), origins
    )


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


def _search(runs: Sequence[Run], pool: Pool, summary: EnsembleReport) -> dict[str, Any]:
    manifest, histories = read_manifest(runs[0]), [load_history(run) for run in runs]

    def view_of(source: str) -> MemberView:
        file = Path(source)
        history = next(each for run, each in zip(runs, histories, strict=True) if run.network(file.stem) == file)
        return member_view(file.stem, history, manifest)

    members = [view_of(member.file) for member in summary.member_details]
    timelines = [Timeline(*pair) for pair in zip(runs, histories, strict=True)]
    points = [point for each in timelines for point in each.points({member.file for member in summary.member_details})]
    macs, busy = sum(each.success.cost.macs for each in members), utilisation_over_time(timelines)
    model = None if summary.validation_score is None else (macs, summary.validation_score)
    return {
        "runs": [(printable(run.folder.resolve().name), read_status(run)) for run in runs],
        "data": manifest,
        "summary": summary,
        "noun": INPUT_NOUNS[manifest.preprocessing.dims],
        "members": members,
        "macs": macs,
        "single": view_of(summary.best_single.file).success,
        "gains": _gains(runs, histories, pool, summary),
        "fitness_chart": charts.fitness_over_time(points),
        "cost_chart": charts.score_against_cost(points, model, summary.score_name),
        "utilisation_chart": busy and charts.utilisation(*busy),
        "methods": methods_of(runs, summary),
    }


def _gains(
    runs: Sequence[Run], histories: Sequence[History], pool: Pool, summary: EnsembleReport
) -> list[tuple[Any, ...]]:
    """Give the validation and test scores of the best founder, of the best descendant and of the model."""
    trained = [
        (run, *pair)
        for run, history in zip(runs, histories, strict=True)
        for pair in history.trained_in_outline("search")
    ]
    entries, rows = {entry.source: entry for entry in pool.entries}, list[tuple[Any, ...]]()
    for title, bred in (("The best founder", False), ("The best descendant", True)):
        if own := [
            (entries[path], success)
            for run, each, success in trained
            if bool(each.parents) == bred and (path := str(run.network(each.id))) in entries
        ]:
            entry, success = max(own, key=lambda pair: pair[1].fitness)
            test = (
                None
                if pool.test_targets is None
                else pool.task.score(pool.task.link(entry.logits("test")), pool.test_targets)
            )
            rows.append((f"{title}, of {len(own):,}", success.score, test))
    return [*rows, ("The model", summary.validation_score, summary.test_score)]


def _studied(study: Study) -> dict[str, Any]:
    pictures = {name: charts.data_uri(png) for name, png in plots(study).items()}
    return {"tables": text_tables(study), "notes": [LEGEND, *study.notes], **pictures}


def _measured(run: Run, pool: Pool, summary: EnsembleReport, split: Split) -> dict[str, Any]:
    data, tested, ranking = read_manifest(run), from_logits(run, summary, split), pool.ranking()
    single = None
    if summary.members != [ranking[0].id]:
        # Calibrated as the model is, or the comparison would credit the ensemble with the calibration.
        single = from_logits(run, evaluate(pool, Ensemble.uniform(ranking[:1]), summary.combine), split)
    pictures = pictures_in(
        run, *(("test", np.arange(data.test_images)) if split == "test" else ("train", data.validation_indices))
    )
    total, scores, targets = np.zeros_like(tested.answers.predictions), [], pool.targets(split)
    assert targets is not None
    for size, entry in enumerate(ranking[:_LARGEST_TOP], start=1):
        total += pool.task.link(entry.logits(split))
        scores.append(pool.task.score(total / size, targets))
    model = len(summary.members), getattr(summary, f"{split}_score")
    found = evidence(tested, score(tested, single), pictures, f"the {split} set")
    return found | {
        "size_chart": charts.score_by_size(scores, model, summary.score_name),
        "rival": "the best single network",
    }


def _suspects(run: Run) -> list[dict[str, Any]]:
    """Give the pictures of the labels that the latest audit doubted most."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        rows = json.loads(run.audit.read_bytes())
        pictures = pictures_in(run, "train", np.array([row["position"] for row in rows]))
        return thumbnails(pictures, range(len(rows)), [row["caption"] for row in rows])
    return []
