"""Compute a network's logits for the test set when they are first needed, and keep them in its file.

Most networks of a timed search never join a model, so it would be a waste to run them all on the test set.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from ensemble.pool import Entry, Pool, Split
from menndl.errors import DamagedFileError, DiskFullError
from menndl.runtime.slots import one_device
from menndl.store.data_file import read_manifest
from menndl.store.image_cache import map_images, require_sound_cache
from menndl.store.migrations import manifest_with_copies
from menndl.store.model_file import read_model
from menndl.store.network_file import add_test_logits, has_test_logits, has_weights, read_logits
from menndl.store.pooling import load_pool
from menndl.store.run import Run

_REMEMBERED_NETWORKS = 16


def logits_on_test_set(
    run: Run, files: Sequence[Path], device: str = "auto", trusted: bool = False
) -> list[np.ndarray]:
    """Give some networks' logits for the test set of a run, and compute those that their files lack.

    Args:
        run: A run that has the networks' data.
        files: The networks' files.
        device: Where to run them.
        trusted: Whether this command has already checked the run's copy of the data.
    """
    untested = [file for file in dict.fromkeys(files) if not has_test_logits(file)]
    if untested and not trusted:
        require_sound_cache(run, read_manifest(run))
    computed = dict(zip(untested, _computed(run, untested, device), strict=True)) if untested else {}
    for file, logits in computed.items():
        # A run that cannot be written to can still be analysed.
        with suppress(OSError, DiskFullError):
            add_test_logits(file, logits)
    return [computed[file] if file in computed else read_logits(file, "test") for file in files]


def _computed(run: Run, files: Sequence[Path], device: str) -> np.ndarray:
    # Imported here so that choosing an ensemble does not wait for torch.
    from menndl.inference import Inference

    for file in files:
        if not has_weights(file):
            raise DamagedFileError(f"{file} lost its weights to --disk before it was run on the test set.", file)
    models = [read_model(file) for file in files]
    # As one model, networks that share a frozen trunk compute it once.
    together = replace(models[0], members=tuple(each.members[0] for each in models))
    logits = Inference(together, one_device(device)).run(map_images(run, "test")).logits
    for file, own in zip(files, logits, strict=True):
        if not np.isfinite(own).all():
            raise DamagedFileError(f"{file} gives no number for some test examples.", file)
    return logits


def load_testable_pool(runs: Sequence[Run]) -> Pool:
    """Load the networks of some runs, each of which computes its test logits if it is asked for them."""
    pool = load_pool(runs)
    if pool.test_targets is None:
        return pool
    fresh_rows = manifest_with_copies(runs[0]).fresh_test_rows

    check_data_once = cache(lambda: require_sound_cache(runs[0], read_manifest(runs[0])))

    # An ensemble's members are asked several times, and a run that cannot be written to keeps nothing.
    @lru_cache(_REMEMBERED_NETWORKS)
    def tested(file: str) -> np.ndarray:
        if not has_test_logits(Path(file)):
            check_data_once()
        return logits_on_test_set(runs[0], [Path(file)], trusted=True)[0]

    def logits(entry: Entry, split: Split) -> np.ndarray:
        return tested(entry.source)[fresh_rows] if split == "test" else entry.logits(split)

    return replace(pool, entries=tuple(replace(each, logits=partial(logits, each)) for each in pool.entries))


def is_tested(entry: Entry) -> bool:
    """Tell whether a network's test logits can be had without running it."""
    return has_test_logits(Path(entry.source))
