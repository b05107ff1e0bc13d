"""Build the table: train each recipe on each data set with this checkout's trainer, in pieces that resume.

It is built in three rungs, and every set gets one before any gets the next, so that a part of it is of use too.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

import menndl
from benchmarks.suite.datasets import Dataset
from benchmarks.suite.entries import START_UP_FILE, TARGETS_FILE, Cost, Entry, entry_file, table_folder, write_entry
from benchmarks.suite.lanes import claim
from benchmarks.suite.recipes import Recipe, recipes_for, recipes_for_masks
from benchmarks.suite.replay import Table
from menndl.data.loading import load_dataset
from menndl.data.readers.raw import DataOptions
from menndl.genome.space import Problem
from menndl.settings import resolve_settings
from menndl.store.backbone_file import backbone_path, write_backbone
from menndl.store.data_file import store_dataset
from menndl.store.hub import load_pretrained
from menndl.store.network_file import read_logits
from menndl.store.run import Run
from menndl.store.trial import Candidate, Schedule
from menndl.training.segmenting import runner_for

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rung:
    """The seconds of each training, and the most multiply-adds of a frozen pass over all the examples.

    With `winners_only`, only the best fine-tune and the best network from scratch of the rung below are trained.
    """

    length: int
    most_pass_macs: float
    winners_only: bool = False


RUNGS = (Rung(5, 4e11), Rung(15, 1e12), Rung(60, 2e12, winners_only=True))
# More is held out than in a search, since a replay is chosen from many entries.
_FEWEST_FOLDS, _MOST_VALIDATED = 4, 1000
_MOST_EPOCHS = 300
# A head on many examples is approximated so as to be fitted in about this time.
_HEAD_SECONDS = 3.0
_SHORTEST_FOR_SPECTROGRAM, _SPECTROGRAM_SIDE = 512, 64


def with_validation(dataset: Dataset, arrays: Arrays) -> Arrays:
    """Move a quarter of the training examples, and at most about 1,000, to a validation set. Groups stay whole."""
    targets, groups = arrays["y_train"], arrays.get("groups_train")
    count = max(_FEWEST_FOLDS, len(targets) // _MOST_VALIDATED)
    if groups is not None:
        folds = GroupKFold(min(count, len(set(groups))), shuffle=True, random_state=0)
    else:
        folds = (StratifiedKFold if dataset.task == "classification" else KFold)(count, shuffle=True, random_state=0)
    kept, held_out = next(folds.split(targets, targets, groups))
    parts = dict(arrays)
    for name in (each for each in arrays if each.endswith("_train")):
        parts[name] = arrays[name][kept]
        parts[name.replace("_train", "_val")] = arrays[name][held_out]
    return parts


def spectrograms(signals: np.ndarray) -> np.ndarray:
    """Turn signals of one channel into square images of log power, in bands that widen with the frequency."""
    side = _SPECTROGRAM_SIDE
    hop = signals.shape[1] // (2 * side)
    window = torch.hann_window(max(4 * side, 2 * hop))
    bins = len(window) // 2 + 1
    edges = np.round(np.geomspace(bins / 4, bins / 4 + bins, side + 1) - bins / 4).astype(int)
    frames = torch.stft(torch.from_numpy(signals), len(window), hop, window=window, return_complex=True)
    power = frames[..., : 2 * side].abs().square().reshape(-1, bins, side, 2).mean(dim=3).numpy()
    floor = 1e-6 * power.mean(axis=(1, 2), keepdims=True) + 1e-30
    return np.log(np.add.reduceat(power, edges[:-1], axis=1) + floor)


class Workshop:
    """A run in which single recipes are trained, on a data set as it is or on its spectrograms."""

    def __init__(self, dataset: Dataset, arrays: Arrays, as_spectrograms: bool, scratch: Path) -> None:
        self._arrays, self._task = dict(arrays), dataset.task
        self._suffix = ""
        self._shared: dict[str, Cost] = {}
        self._passes: dict[str, Cost] = {}
        if as_spectrograms:
            started = time.time()
            self._arrays |= {name: spectrograms(each) for name, each in arrays.items() if name.startswith("x_")}
            self._suffix = " on spectrograms"
            self._shared["spectrograms"] = self._divided(time.time() - started)
        scratch.mkdir()
        np.savez(scratch / "data.npz", **self._arrays)
        started = time.time()
        options = DataOptions(task=dataset.task, dims=2 if as_spectrograms else dataset.dims)
        settings = resolve_settings(None, {"task": dataset.task, "seed": 0}, None)
        self._run = Run(scratch / "run")
        self._run.create(settings)
        store_dataset(self._run, load_dataset(scratch / "data.npz", options))
        self._runner = runner_for(self._run)(self._run, torch.device("cpu"))
        self.loading_seconds = time.time() - started
        # A training is timed apart from its test.
        self._runner.test = None
        self._data = self._runner.data
        self._problem = Problem(self._data.preprocessing.image_shape, self._data.task.output_size, settings.space)

    def _divided(self, seconds: float) -> Cost:
        """Share out the time of a pass over all the examples."""
        counts = {split: len(self._arrays[f"x_{split}"]) for split in ("train", "val", "test")}
        testing = seconds * counts["test"] / sum(counts.values())
        return Cost(seconds - testing, testing)

    def name_of(self, recipe: Recipe) -> str:
        return recipe.name + self._suffix

    def recipes(self, rung: Rung) -> Iterator[Recipe]:
        """List the recipes but the heads whose pass is too large for this rung."""
        if self._task == "segmentation":
            yield from recipes_for_masks(self._problem, self._patches())
            return
        labelled = len(self._data.train_targets)
        for recipe in recipes_for(self._problem, labelled, self._task == "classification"):
            # A spectrogram has a top and a bottom.
            is_senseless = self._suffix and recipe.genome.training.rotate
            if not is_senseless and recipe.pass_macs * (labelled + self._data.test_images) <= rung.most_pass_macs:
                yield recipe

    def _patches(self) -> int:
        return self._data.layouts["train"].patches_in_an_epoch(self._problem.image_shape[1:])

    def train(self, recipe: Recipe, length: int, most_steps: int | None = None) -> Entry:
        """Train a recipe for this many seconds or steps, or fit it in closed form, and predict both held-out sets."""
        genome, shared = recipe.genome, dict(self._shared)
        trunk = genome.trunk
        if trunk and trunk.is_pretrained and not backbone_path(self._run.folder, trunk.source).exists():
            write_backbone(self._run.folder, load_pretrained(trunk.source))
        if recipe.frozen_pass:
            shared[recipe.frozen_pass + self._suffix] = self._pass_cost(recipe)
        examples = self._patches() if self._task == "segmentation" else len(self._data.train_targets)
        most_steps = most_steps or math.ceil(_MOST_EPOCHS * examples / max(1, genome.training.batch_size))
        name = f"network-{time.time_ns()}"
        candidate = Candidate(name, "search", genome, 0, Schedule(most_steps, length or _HEAD_SECONDS), name)
        started = time.time()
        self._runner.train_and_store(candidate, started, deadline=started + 3600)
        training_seconds = time.time() - started
        validation, test, testing_seconds = self._predictions(self._run.network(name), genome.is_frozen)
        self._run.network(name).unlink()
        own = Cost(training_seconds, testing_seconds)
        return Entry(self.name_of(recipe), length, own, shared, self._data.validation_indices, validation, test)

    def _pass_cost(self, recipe: Recipe) -> Cost:
        if recipe.frozen_pass not in self._passes:
            started = time.time()
            self._runner.frozen.run_pass(recipe.genome.trunk, 0, deadline=started + 3600)
            self._passes[recipe.frozen_pass] = self._divided(time.time() - started)
        return self._passes[recipe.frozen_pass]

    def _predictions(self, file: Path, has_test_logits: bool) -> tuple[np.ndarray, np.ndarray, float]:
        """Give a network's predictions for validation and for test, and the further seconds that the latter took."""
        model = None if has_test_logits else menndl.load_model(file, device="cpu")
        started = time.time()
        if self._task == "segmentation":
            test = model.predict_proba(self._arrays["x_test"])
            seconds = time.time() - started
            labelled = np.concatenate([self._arrays["x_train"], self._arrays["x_val"]])
            validation = model.predict_proba(labelled[self._data.validation_indices])
            return np.moveaxis(validation, 1, -1).astype("f2"), np.moveaxis(test, 1, -1).astype("f2"), seconds
        test = read_logits(file, "test") if model is None else model.member_logits(self._arrays["x_test"])[0]
        seconds = time.time() - started
        task, validation = self._data.task, read_logits(file, "validation")
        if self._task == "regression":
            return task.in_own_units(validation)[:, 0], task.in_own_units(test)[:, 0], seconds
        temperature = task.fit_temperature(task.link(validation), self._data.validation_targets)
        validation, test = (softmax(each / temperature, axis=1).astype("f4") for each in (validation, test))
        return validation, test, seconds


def _import_seconds() -> float:
    started = time.time()
    subprocess.run([sys.executable, "-c", "import menndl.api.jobs, menndl.training.trials"], check=True)
    return time.time() - started


@dataclass(frozen=True)
class TableBuilder:
    """Builds the first few `rungs` of the table for some data sets, on one kind of machine."""

    datasets: list[Dataset]
    rungs: int
    machine: str
    work: Path

    def build_missing(self) -> None:
        """Build each rung of each set that is not finished, and that no other process is building."""
        for rung in RUNGS[: self.rungs]:
            for dataset in self.datasets:
                folder = table_folder(dataset, self.machine, self.work)
                with claim(folder) as is_ours:
                    if is_ours and self._is_next(rung, folder):
                        self._build(dataset, rung, folder)
                        _mark_of(rung, folder).touch()

    def _is_next(self, rung: Rung, folder: Path) -> bool:
        return rung == next((each for each in RUNGS if not _mark_of(each, folder).exists()), None)

    def _winners(self, dataset: Dataset) -> set[str]:
        """Name the recipe of each trained family that has the least validation loss so far."""
        table, best = Table.read(dataset, self.machine, self.work), {}
        shorter = (each for each in table.entries.values() if 0 < each.length < RUNGS[-1].length)
        for entry in sorted(shorter, key=lambda each: table.validation_loss([each.name])):
            best.setdefault(entry.family, entry.recipe)
        return set(best.values())

    def _build(self, dataset: Dataset, rung: Rung, folder: Path) -> None:
        arrays = with_validation(dataset, dict(np.load(dataset.file(self.work))))
        np.save(folder / TARGETS_FILE, np.concatenate([arrays["y_train"], arrays["y_val"]]))
        winners = self._winners(dataset) if rung.winners_only else None
        inputs = arrays["x_train"]
        has_spectrograms = dataset.dims == 1 and inputs.ndim == 2 and inputs.shape[1] >= _SHORTEST_FOR_SPECTROGRAM
        for as_spectrograms in (False, True) if has_spectrograms else (False,):
            with tempfile.TemporaryDirectory(dir=self.work) as scratch:
                workshop = Workshop(dataset, arrays, as_spectrograms, Path(scratch, "workshop"))
                if not (folder / START_UP_FILE).exists():
                    (folder / START_UP_FILE).write_text(json.dumps(_import_seconds() + workshop.loading_seconds))
                for recipe in workshop.recipes(rung):
                    name, length = workshop.name_of(recipe), 0 if recipe.genome.is_frozen else rung.length
                    is_wanted = not length or winners is None or name in winners
                    if is_wanted and not entry_file(folder, name, length).exists():
                        entry = workshop.train(recipe, length)
                        write_entry(folder, entry)
                        print(f"{dataset.name}\t{entry.name}\t{entry.own.training:.1f} s", flush=True)


def _mark_of(rung: Rung, folder: Path) -> Path:
    return folder / f"rung-{rung.length}.finished"
