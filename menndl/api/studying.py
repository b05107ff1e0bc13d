"""Study stored runs, and write the tables and plots."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from ensemble.draws import Draw
from ensemble.pool import Pool
from ensemble.study import Study, run_study
from menndl.api.spreadsheets import require_replaceable, write_csv
from menndl.errors import MenndlError
from menndl.pages.study import plots
from menndl.store.files import replacing
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run

MOST_REPEATS = 1000
_SUMMARY_COLUMNS = ["runs", "ensemble", "pools", "ensembles", "mean", "std"]
_TABLES = {
    "accuracy": _SUMMARY_COLUMNS,
    "diversity": _SUMMARY_COLUMNS,
    "draws": [field.name for field in fields(Draw)],
}


def study_runs(runs: Sequence[Run], repeats: int, seed: int, out: Path | None) -> Study:
    if repeats > MOST_REPEATS:
        raise MenndlError(f"--repeats is {repeats:,}, and the limit is {MOST_REPEATS:,}.")
    if out:
        _require_replaceable(out)
    study = skipping_damaged(load_pool(runs), lambda pool: study_pool(runs, pool, repeats, seed))
    if out:
        _write(study, out)
    return study


def study_pool(runs: Sequence[Run], pool: Pool, repeats: int, seed: int) -> Study:
    own = [_networks_of(run, pool) for run in runs]
    for position, (run, networks) in enumerate(zip(runs, own, strict=True)):
        if not networks.ranking() or any(run.folder.samefile(earlier.folder) for earlier in runs[:position]):
            raise MenndlError(
                f"{run.folder} has no trained network that an earlier run lacks. Give each run once, and no copies."
            )
    study = run_study(own, repeats, seed)
    if len({run.read_settings().seed for run in runs}) < len(runs):
        return replace(study, notes=[*study.notes, "Some runs share a seed, so they are not independent."])
    return study


def _networks_of(run: Run, pool: Pool) -> Pool:
    folder = f"{run.networks}{os.sep}"
    return pool.only(lambda entry: entry.source.startswith(folder))


def _require_replaceable(out: Path) -> None:
    if out.is_file():
        raise MenndlError(f"--out is the file {out}. Give a folder.")
    for name, columns in _TABLES.items():
        require_replaceable(table := out / f"{name}.csv", columns, "a study's table")
        if table.with_suffix(".png").exists() and not table.exists():
            raise MenndlError(f"{table.with_suffix('.png')} exists, and is not a study's. Give another --out.")


def _write(study: Study, out: Path) -> None:
    lists = {name: study.draws[name].map(lambda items: " ".join(map(str, items))) for name in ("pool", "members")}
    for name, frame in zip(_TABLES, (study.accuracy, study.diversity, study.draws.assign(**lists)), strict=True):
        write_csv(frame, out / f"{name}.csv")
    for name, png in plots(study).items():
        with replacing(out / f"{name}.png") as path:
            path.write_bytes(png)
