"""Fit a released run's heads again, so that no model is written with a row for each training example."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from menndl.errors import DamagedFileError, MenndlError, warn
from menndl.store.history import load_history
from menndl.store.image_cache import require_sound_cache
from menndl.store.migrations import is_released_head
from menndl.store.run import Run
from menndl.store.trial import Candidate
from menndl.training.trials import TrialRunner


def renew_heads(runs: Sequence[Run]) -> None:
    """Replace the file of each released head. A run's history takes the new scores from the files."""
    for run in runs:
        if not (heads := list(_released_heads(run))):
            continue
        warn(f"{len(heads)} head(s) of {run.folder} hold their training examples, and are fitted again without them.")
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
            if success.pretrained and each.id not in history.weightless and is_released_head(run.network(each.id)):
                yield history.candidates[each.id], history.trials[each.id].seconds
