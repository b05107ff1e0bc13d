"""Gather the networks of one or more runs into a pool, without opening their files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ensemble.pool import Entry, Pool
from menndl.errors import DamagedFileError, MenndlError, warn
from menndl.genome.simple import CONSTANT
from menndl.store.data_file import read_manifest
from menndl.store.history import load_history
from menndl.store.migrations import manifest_with_copies
from menndl.store.network_file import read_logits
from menndl.store.run import Run
from menndl.support.collector import collector_paused

Result = TypeVar("Result")


@collector_paused()
def load_pool(runs: Sequence[Run]) -> Pool:
    if not runs:
        raise MenndlError("Give at least one run.")
    settings = [run.read_settings() for run in runs]
    manifests = [manifest_with_copies(runs[0]), *map(read_manifest, runs[1:])]
    data = manifests[0]
    for run, manifest, each in zip(runs, manifests, settings, strict=True):
        if manifest.preprocessing.padded != data.preprocessing.padded:
            raise MenndlError(
                f"Of {runs[0].folder} and {run.folder}, one pads its images and the other stretches them, so they "
                "cannot be pooled. A run that is given --size stretches."
            )
        for differ, how in (
            (manifest.fingerprint != data.fingerprint, "are runs on different data"),
            (manifest.preprocessing.clip != data.preprocessing.clip, "treat no-data values differently"),
            (manifest.task != data.task, "number their classes differently"),
        ):
            if differ:
                raise MenndlError(f"{runs[0].folder} and {run.folder} {how}, and cannot be pooled.")
        if each.metric != settings[0].metric:
            raise MenndlError(
                f"{runs[0].folder} ranks by {settings[0].metric} and {run.folder} by {each.metric}, "
                "so their fitnesses cannot be compared. Pool runs with the same metric."
            )
    entries = _entries(runs, fresh := data.fresh_test_rows)
    if not any(entry.copy_of is None for entry in entries):
        raise MenndlError(f"No network has finished training in {runs[0].folder}. See `menndl status` for why.")
    shared = all(each.shares_validation for each in settings)
    if shared and len({manifest.split for manifest in manifests}) > 1:
        warn("These runs hold out different validation images, so they are pooled by each network's own fitness.")
        shared = False
    # Out-of-fold logits are in the order in which a run read its images.
    all_targets = data.train_targets if shared and len({each.order for each in manifests}) == 1 else None
    balanced = any(each.balances_classes for each in settings)
    test_targets = data.test_targets[fresh] if data.test_targets is not None and fresh.any() else None
    # Networks that give masks store no test logits.
    test_targets = None if data.task.gives_masks else test_targets
    limit = min((each.max_macs for each in settings if each.max_macs), default=None)
    validation_targets = data.validation_targets if shared else None
    return Pool(data.task, entries, validation_targets, test_targets, all_targets, balanced, limit)


def skipping_damaged(pool: Pool, action: Callable[[Pool], Result]) -> Result:
    """Run an action, and again without any network whose file turns out to be damaged when it is read."""
    while True:
        try:
            return action(pool)
        except DamagedFileError as error:
            sound = _without_file(pool, str(error.path))
            if len(sound.entries) == len(pool.entries) or not sound.ranking():
                raise
            warn(f"{error} It is skipped.")
            pool = sound


def _without_file(pool: Pool, source: str) -> Pool:
    return pool.only(lambda entry: entry.source != source)


def _logits(path: Path, fresh_test_rows: np.ndarray, split: str) -> np.ndarray:
    """Read a network's logits, without those for the test examples that are copies of training examples."""
    return read_logits(path, split)[fresh_test_rows if split == "test" else slice(None)]


def _entries(runs: Sequence[Run], fresh_test_rows: np.ndarray) -> tuple[Entry, ...]:
    """List the runs' networks. One in two runs counts once, and two with one id get their run's position."""
    entries: dict[str, Entry] = {}
    earlier_runs: dict[str, str] = {}
    for position, run in enumerate(runs, start=1):
        history = load_history(run, skim=True)
        trained, lineages = list(history.trained_in_outline()), history.inherited_lineages()
        names = {
            candidate.id: earlier_runs.get(success.digest)
            or (f"{position}:{candidate.id}" if candidate.id in entries else candidate.id)
            for candidate, success in trained
        }
        for candidate, success in trained:
            path, original = run.network(candidate.id), candidate.parents[0] if candidate.role == "retrain" else None
            entry = Entry(
                names[candidate.id],
                success.fitness,
                str(path),
                names.get(lineage := lineages.get(candidate.id, candidate.id), lineage),
                partial(_logits, path, fresh_test_rows),
                original and names.get(original, original),
                has_weights=candidate.id not in history.weightless,
                loss=success.loss,
                out_of_fold=success.out_of_fold,
                baseline=candidate.role == "baseline",
                macs=success.cost.macs,
                is_constant=success.method == CONSTANT,
                continues=candidate.finalist and candidate.start is not None,
            )
            entries.setdefault(entry.id, entry)
        earlier_runs |= {success.digest: names[candidate.id] for candidate, success in trained}
    return tuple(entries.values())
