"""Choose an ensemble from stored runs, measure it, and save it as a model."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from ensemble.combination import COMBINERS
from ensemble.errors import EnsembleError
from ensemble.evaluation import EnsembleReport, evaluate
from ensemble.pool import Ensemble, Entry, Pool
from ensemble.resampling import Choice
from ensemble.selection import SELECTORS
from ensemble.study import Study, run_study
from menndl.analysis.held_out import HeldOut, hold_out
from menndl.analysis.scoring_test_set import load_testable_pool
from menndl.analysis.verification import require_reproducible
from menndl.errors import DamagedFileError, MenndlError, look_up, require_positive, warn
from menndl.runtime.slots import one_device
from menndl.store.data_file import read_manifest
from menndl.store.image_cache import map_images
from menndl.store.migrations import manifest_with_copies
from menndl.store.model_file import Familiarity, member_ids, read_mixture, read_model, require_replaceable, write_model
from menndl.store.network_file import read_record, read_validation_indices, was_refitted
from menndl.store.pooling import load_pool, skipping_damaged
from menndl.store.run import Run, run_holding
from menndl.store.seen import training_filter
from menndl.store.trial import Success
from menndl.task import TASKS
from menndl.task.answers import Mixture

DEFAULT_MEMBERS = 8


@dataclass(frozen=True)
class Built:
    """An ensemble's report, and its choice repeated without each example, if there is a shared validation set.

    `baseline` is the pool's simple model, measured on the same examples.
    """

    report: EnsembleReport
    held_out: HeldOut | None
    baseline: "Built | None" = None


def build_ensemble(
    runs: Sequence[Run], method: str | None, k: int | None, combine: str, out: Path | None, network: str | None = None
) -> Built:
    """Choose, measure and perhaps save an ensemble. With no `method`, use the best that the pool allows."""
    require_positive(k, "-k")
    look_up(COMBINERS, combine, "way to combine")
    if out:
        # Imported here so that choosing an ensemble does not wait for torch.
        from menndl.training.renewal import renew_heads

        require_replaceable(out)
        renew_heads(runs)
    whole = load_testable_pool(runs)
    if network is not None:
        whole = whole.only(lambda entry: entry.id == network and entry.copy_of is None)
        if not whole.entries:
            raise MenndlError(
                f"--network is {network!r}, which no search here has trained. `menndl status` lists the front."
            )
        if out and not whole.entries[0].has_weights:
            raise MenndlError(f"The weights of {network} were dropped to keep within --disk. Use another.")
    return skipping_damaged(whole, lambda pool: _build(runs, pool, method, k, combine, out))


def choose(pool: Pool, method: str | None, k: int | None, quietly: bool = False) -> Ensemble:
    usual = "top-k" if pool.validation_targets is None else "greedy"
    if method is None and pool.max_macs:
        return _within_limit(pool, usual, pool.max_macs)
    method = method or usual
    ranking = pool.ranking()
    if (
        method == "top-k"
        and k
        and k > len(ranking)
        and k <= len((wider := pool.with_relatives(k - len(ranking))).ranking())
    ):
        if not quietly:
            warn(
                f"Only {len(ranking)} networks were trained independently. "
                f"The rest of the {k} share weights with those."
            )
        pool = wider
    available = len(pool.copies_of(ranking[0]) if method == "top1x" else ranking)
    return look_up(SELECTORS, method, "method")(pool, k or min(DEFAULT_MEMBERS, available) or DEFAULT_MEMBERS)


def members_so_far(run: Run) -> list[str]:
    """Name the networks whose test scores `fit` would now report: the model's members, and the fittest."""
    # Whatever is wrong with the run is reported when its model is chosen.
    with suppress(MenndlError, EnsembleError):
        pool = load_pool([run])
        return [each.id for each in (*choose(pool, None, None, quietly=True).members, pool.ranking()[0])]
    return []


def _within_limit(pool: Pool, method: str, limit: int) -> Ensemble:
    """Choose as many members as the limit has room for."""
    # A student and its parent are one lineage, and the loss tells them apart better than their fitnesses do.
    pool = pool.only(lambda entry: entry.macs <= limit).with_relatives(DEFAULT_MEMBERS)
    leaders = pool.ranking()[:DEFAULT_MEMBERS]
    most = min(len(leaders), limit // max(1, min(each.macs for each in leaders)))
    return next(each for k in range(most, 0, -1) if (each := choose(pool, method, k)).macs <= limit)


def _build(runs: Sequence[Run], pool: Pool, method: str | None, k: int | None, combine: str, out: Path | None) -> Built:
    chosen = choose(pool, method, k)
    if out and (dropped := [member.id for member in chosen.members if not member.has_weights]):
        warn(f"--disk has dropped the weights of {', '.join(dropped)}. The model is chosen from the others.")
        return _build(runs, pool.only(lambda entry: entry.has_weights), method, k, combine, out)
    built = beside_baseline(runs[0], pool, measure(runs[0], pool, chosen, choice_like(chosen, method, k), combine))
    if out:
        files = [Path(member.source) for member in chosen.members]
        require_reproducible(files, runs)
        write_model(
            out,
            files,
            mixture_of(built.report),
            None if TASKS[built.report.task].gives_masks else _familiarity(files, runs),
            training_filter(run_holding(files[0], runs)),
        )
    return built


def choice_like(chosen: Ensemble, method: str | None, k: int | None) -> Choice:
    """Give the choice to repeat on other examples. Another winner has no retrained copies, and stands for them."""
    if method == "top1x":
        return lambda pool: (
            choose(pool, method, len(chosen.members))
            if pool.ranking()[0].id == chosen.members[0].copy_of
            else choose(pool, "top-k", 1)
        )
    return lambda pool: choose(
        pool, method, k and min(k, max(1, sum(not (each.copy_of or each.baseline) for each in pool.entries))), True
    )


def model_of(runs: Sequence[Run], pool: Pool) -> tuple[Ensemble, Choice, str]:
    """Give a run's own model, if that is made of its networks, or else `fit`'s, with the choice that leads to it."""
    entries, usual = {entry.id: entry for entry in pool.entries}, choose(pool, None, None)
    with suppress(MenndlError, KeyError):
        if len(runs) == 1:
            mixture = read_mixture(runs[0].model)
            saved = Ensemble(tuple(entries[name] for name in member_ids(runs[0].model)), mixture.weights)
            method = None if len(set(saved.weights)) > 1 else "top1x" if saved.members[0].copy_of else "top-k"
            same = saved.members == usual.members
            return saved, choice_like(saved, *((None, None) if same else (method, len(saved.members)))), mixture.combine
    return usual, choice_like(usual, None, None), "softmax"


def measure(run: Run, pool: Pool, chosen: Ensemble, choice: Choice, combine: str) -> Built:
    """Measure an ensemble. Its thresholds and intervals come from examples that played no part in its `choice`."""
    if pool.validation_targets is None:
        return Built(evaluate(pool, chosen, combine), None)
    on_all = pool.out_of_fold_targets is not None and all(member.out_of_fold for member in chosen.members)
    held_out = hold_out(pool, manifest_with_copies(run), run.read_settings().metric, choice, combine, on_all)
    return Built(evaluate(pool, chosen, combine, held_out.cutoffs), held_out)


def beside_baseline(run: Run, pool: Pool, model: Built) -> Built:
    if not (baselines := pool.baselines()) or not model.held_out:
        return model
    alone, members = replace(pool, entries=tuple(baselines)), pool.only(lambda each: each.id in model.report.members)
    if model.report.measured_on != "test" and not all(each.out_of_fold for each in members.entries):
        alone = replace(alone, out_of_fold_targets=None)
    chosen = Ensemble.uniform(baselines)
    return replace(model, baseline=measure(run, alone, chosen, choice_like(chosen, "top-k", 1), "softmax"))


def mixture_of(report: EnsembleReport) -> Mixture:
    return Mixture(tuple(report.weights), report.combine, report.temperature, report.cutoffs)


def _familiarity(files: Sequence[Path], runs: Sequence[Run]) -> Familiarity | None:
    """Sample the features of a frozen head, which has them already, or else of the cheapest member."""
    # Imported here so that choosing an ensemble does not wait for torch.
    import torch

    from menndl.training.examples import Examples, ImageSource
    from menndl.training.familiarity import fit_familiarity

    def effort(position: int) -> float:
        candidate, trial = read_record(files[position])
        return {"head": 0, "simple": math.inf}.get(candidate.genome.family, cast(Success, trial.outcome).cost.macs)

    file = files[position := min(range(len(files)), key=effort)]
    run, unseen = run_holding(file, runs), read_validation_indices(file)[: 0 if was_refitted(file) else None]
    try:
        source = ImageSource(map_images(run, "train"), read_manifest(run).preprocessing, torch.device("cpu"))
    except DamagedFileError as error:
        warn(f"The model will not tell unfamiliar input. {error}")
        return None
    trunk = genome.trunk if (genome := read_record(file)[0].genome).family == "head" else None
    return fit_familiarity(read_model(file).members[0], position, run, Examples.all_of(source), unseen, trunk)


def study_pool(runs: Sequence[Run], pool: Pool, repeats: int, seed: int) -> Study:
    pool = _with_test_logits(runs[0], pool)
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


def _with_test_logits(run: Run, pool: Pool) -> Pool:
    """Have networks that give masks run on the test set when their logits for it are asked for, as they store none."""
    data = read_manifest(run)
    if not (data.task.gives_masks and data.test_targets is not None and data.fresh_test_rows.any()):
        return pool
    # Imported here so that choosing an ensemble does not wait for torch.
    from menndl.nn.network import stored_networks
    from menndl.training.patches import masked_examples

    test = masked_examples(run, "test", one_device("auto")).only(data.fresh_test_rows)

    @cache
    def tested(file: str) -> np.ndarray:
        return test.logits(stored_networks(read_model(Path(file)))[0].tuned_for(test.source.device))

    def running(entry: Entry) -> Entry:
        return replace(entry, logits=lambda split: tested(entry.source) if split == "test" else entry.logits(split))

    entries = tuple(running(each) for each in pool.entries if each.has_weights)
    return replace(pool, entries=entries, test_targets=data.test_targets[data.fresh_test_rows])


def _networks_of(run: Run, pool: Pool) -> Pool:
    folder = f"{run.networks}{os.sep}"
    return pool.only(lambda entry: entry.source.startswith(folder))
