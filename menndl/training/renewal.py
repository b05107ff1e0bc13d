"""Fit a released run's heads and simple model again, so that no model is written that shows a training example."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from menndl.errors import DamagedFileError, MenndlError, warn
from menndl.store.data_file import read_manifest
from menndl.store.history import load_history
from menndl.store.image_cache import require_sound_cache
from menndl.store.migrations import may_show_an_example
from menndl.store.run import Run
from menndl.store.trial import Candidate
from menndl.training.rare_outputs import has_rare_outputs
from menndl.training.trials import TrialRunner


def renew_heads(runs: Sequence[Run]) -> None:
    """Replace the file of each one that may show an example. A run's history takes the new scores from the files."""
    for run in runs:
        if not (heads := list(_released_heads(run))):
            continue
        warn(f"{len(heads)} head(s) or simple model(s) of {run.folder} may show examples, and are fitted again.")
        runner = TrialRunner(run, torch.device("cpu"))
        require_sound_cache(run, runner.data)
        try:
            for candidate, seconds in heads:
                # The first fit's time stays on the books, since a resumed search shares out its budget by it.
                runner.train_and_store(candidate, time.time() - seconds, None)
        except OSError as error:
            raise MenndlError(
                f"Cannot fit the heads of {run.folder} again: {error.strerror}. Use a copy that you may write to."
            ) from None


def _released_heads(run: Run) -> Iterator[tuple[Candidate, float]]:
    """Yield each one that has its weights, with the seconds that it took."""
    history = load_history(run, skim=True)
    for each, success in history.trained_in_outline():
        # A damaged file is reported, and skipped, when it is chosen.
        with suppress(DamagedFileError):
            if not success.pretrained or each.id in history.weightless or not may_show_an_example(run.network(each.id)):
                continue
            if each.role != "baseline" or has_rare_outputs(read_manifest(run)):
                yield history.candidates[each.id], history.trials[each.id].seconds
