"""Time `study` on eight runs of 600 networks, with 5,000 validation and 10,000 test images in 10 classes.

Each run trains one network. The rest are copies of its file; the fittest of those get made-up logits of their own.
"""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from large_run import seconds_of
from machine import processor

import menndl
from menndl.store.checksums import checksum_of, write_checksummed
from menndl.store.data_file import read_manifest
from menndl.store.history import load_history
from menndl.store.journal import Dispatched, Journal, Reported
from menndl.store.run import Run, network_id

RUNS, NETWORKS, DISTINCT = 8, 600, 40


def grow(run: Run, rng: np.random.Generator) -> None:
    history, settings, data = load_history(run), run.read_settings(), read_manifest(run)
    [(original, success)] = history.trained()
    with closing(Journal(run.journal)) as journal:
        for number in range(history.next_number(), NETWORKS):
            name = network_id(settings, number)
            if number > DISTINCT:
                os.link(run.network(original.id), run.network(name))
            else:
                path = shutil.copy(run.network(original.id), run.network(name))
                with h5py.File(path, "r+") as file:
                    for split, labels in (("validation", data.validation_targets), ("test", data.test_targets)):
                        # All the networks find the same images hard.
                        shared = np.random.default_rng(0).normal(size=(len(labels), 10))
                        noise = rng.uniform(0.5, 1) * rng.normal(size=shared.shape)
                        file["logits"][split][:] = 3 * np.eye(10)[labels] + shared + noise
                        file["logits"][split].attrs["crc32"] = checksum_of(file["logits"][split][:])
                write_checksummed(path, memoryview(path.read_bytes()))
            fitness = rng.uniform(0.7, 0.8) - 0.2 * (number > DISTINCT)
            trial = replace(
                history.trials[original.id], id=name, outcome=replace(success, fitness=fitness, digest=name)
            )
            journal.append(Dispatched(time.time(), replace(original, id=name, training_id=name)))
            journal.append(Reported(time.time(), trial))


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, images = Path(scratch), rng.integers(256, size=(60_000, 4, 4), dtype=np.uint8)
        labels, data, config = np.arange(60_000) % 10, folder / "data.npz", folder / "settings.toml"
        np.savez(data, x_train=images[:50_000], y_train=labels[:50_000], x_test=images[50_000:], y_test=labels[50_000:])
        config.write_text("epochs = 0.01\n[space]\nmax_macs = 20_000")
        runs = [folder / str(seed) for seed in range(RUNS)]
        for seed, run in enumerate(runs):
            menndl.search(data, run, networks=1, seed=seed, config=config, debug=True, quiet=True)
            grow(Run(run), rng)
        times = [seconds_of("study", *map(str, runs), "--out", str(folder / "study")) for _ in range(3)]
    print(f"{processor()}; study: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
