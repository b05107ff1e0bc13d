"""Run a worker's trials: train a candidate and store it, or measure the speed of training."""

import hashlib
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ensemble.metrics import FITNESS_METRICS, accuracy
from menndl.data.splits import random_split
from menndl.errors import PLUGIN_HINT, MenndlError, look_up, warn
from menndl.genome.expression import to_graph
from menndl.genome.genes import Genome
from menndl.nn.inheritance import inherit
from menndl.nn.network import Network
from menndl.store.checkpoint_file import Position, read_checkpoint, write_checkpoint
from menndl.store.data_file import map_images, read_description
from menndl.store.network_file import Trained, read_weights, was_flipped, write_network
from menndl.store.run import Run
from menndl.store.trial import Candidate, Speed, Success, Trial
from menndl.training.examples import ImageSource, batch_size, predict_logits
from menndl.training.step import Stepper
from menndl.training.trainer import Trainer, TrainingData, require_finite

_WHITENING_SAMPLE_VALUES = 1_500_000


class TrialRunner:
    """Keeps the test images, and not their labels."""

    def __init__(self, run: Run, device: torch.device, on_batch: Callable[[], None] = lambda: None) -> None:
        self.run, self._device = run, device
        self._settings = run.read_settings()
        description = read_description(run)
        self._preprocessing = description.preprocessing
        self._labels, self._shared_validation = description.train_labels, description.validation_indices
        self._groups = description.groups
        splits = ("train",) if description.test_labels is None else ("train", "test")
        self._sources = {
            split: ImageSource(map_images(run, split), self._preprocessing, device, on_batch) for split in splits
        }

    def data(self, seed: int) -> TrainingData:
        count = len(self._labels)
        validation = (
            self._shared_validation
            if self._settings.shares_validation
            else random_split(self._labels, seed, self._groups)
        )
        train, fitness = (
            np.delete(np.arange(count), validation),
            look_up(FITNESS_METRICS, self._settings.metric, "metric", PLUGIN_HINT),
        )
        return TrainingData(self._sources["train"], self._labels, train, validation, fitness)

    def fresh_network(self, genome: Genome, seed: int, data: TrainingData, as_identity: bool = True) -> Network:
        torch.manual_seed(seed)
        shape = self._preprocessing.image_shape
        network = Network(to_graph(genome, shape, len(self._preprocessing.class_names))).tuned_for(self._device)
        sample = np.random.default_rng(seed).permutation(data.train)[: 1 + _WHITENING_SAMPLE_VALUES // np.prod(shape)]
        network.initialise(data.source.read(sample[:1000]), as_identity)
        return network

    def train_and_store(
        self, candidate: Candidate, began: float, deadline: float | None, pausing: Callable[[], bool] = lambda: False
    ) -> Trial | None:
        """None if it paused at a checkpoint. `began` and `deadline` are on this host's `time.time`."""
        data = self.data(candidate.seed)
        network = self.fresh_network(candidate.genome, candidate.seed, data)
        trainer = Trainer(network, candidate, data)
        inherited_steps = self._inherit(network, trainer.position, candidate)
        checkpoint_path = self.run.checkpoint(candidate.id)
        if checkpoint := read_checkpoint(checkpoint_path, candidate):
            trainer.restore(checkpoint)

        ends = [] if deadline is None else [deadline]
        if ends and candidate.schedule.seconds is not None:
            ends.append(began + candidate.schedule.seconds * (1 - trainer.position.progress))
        seconds = min(ends) - self._scoring_seconds(network, data) - time.time() if ends else None
        if not trainer.train(seconds, partial(write_checkpoint, checkpoint_path, candidate), pausing):
            return None

        trained = Trained(
            network.description,
            network.weights(),
            self._logits(network, data),
            data.validation,
            np.array(trainer.position.learning_curve),
            bool(trainer.position.flip),
        )
        success = self._score(trained, data, trainer.position, inherited_steps)
        trial = Trial(candidate.id, socket.gethostname(), str(self._device), time.time() - began, success)
        path = self.run.network(candidate.id)
        write_network(path, candidate, trial, trained, self._preprocessing)
        return replace(trial, file_bytes=path.stat().st_size)

    def _inherit(self, network: Network, position: Position, candidate: Candidate) -> int:
        """Returns the steps that the inherited weights have been trained for."""
        if not (start := candidate.start):
            return 0
        parent = self.run.network(start.network)
        try:
            weights, flipped = read_weights(parent), was_flipped(parent)
        except MenndlError as error:
            warn(f"{error} {candidate.id} starts without its parent's weights.")
            return 0
        inherit(network, weights, start.layer_map)
        if flipped:
            position.flip = candidate.genome.training.flip
        return start.steps

    def _logits(self, network: Network, data: TrainingData) -> dict[str, np.ndarray]:
        logits = {"validation": require_finite(predict_logits(network, data.source, data.validation))}
        if test := self._sources.get("test"):
            logits["test"] = predict_logits(network, test, np.arange(len(test)))
        return logits

    def _score(self, trained: Trained, data: TrainingData, position: Position, inherited_steps: int) -> Success:
        logits, labels = trained.logits["validation"], self._labels[trained.validation_indices]
        return Success(
            data.fitness(logits, labels),
            accuracy(logits, labels),
            inherited_steps + position.step,
            trained.graph.cost(),
            hashlib.sha256(logits.tobytes()).hexdigest()[:16],
            tuple(position.rung_scores),
            stopped_early=position.progress < 1,
        )

    def _scoring_seconds(self, network: Network, data: TrainingData) -> float:
        """How long the logits will take, from the quickest of a few batches."""
        sample, timings = data.validation[: batch_size(network, self._device)], []
        for _ in range(3):
            began = time.perf_counter()
            predict_logits(network, data.source, sample)
            timings.append(time.perf_counter() - began)
        return 1.1 * min(timings) / len(sample) * (len(data.validation) + len(self._sources.get("test", ())))


_WARM_UP_STEPS = 2
_SECONDS_EACH = 0.2


def measure_speed(bench: TrialRunner, small: Genome, large: Genome) -> Speed:
    """A straight line through the cost of an image in two networks."""
    (small_macs, small_seconds), (large_macs, large_seconds) = (_time(bench, genome) for genome in (small, large))
    proportional = large_seconds / large_macs
    slope = (large_seconds - small_seconds) / (large_macs - small_macs) if large_macs > small_macs else proportional
    # Noise, or a GPU that waits on kernel launches, can flatten the line to nothing.
    slope = min(max(slope, proportional / 10), proportional)
    return Speed(large_seconds - slope * large_macs, slope)


def _time(bench: TrialRunner, genome: Genome) -> tuple[int, float]:
    data = bench.data(seed=0)
    network = bench.fresh_network(genome, 0, data)
    stepper = Stepper(network, genome.training, data.source.device)
    positions = data.train[: genome.training.batch_size]
    indices, labels = data.source.indices(positions), torch.from_numpy(data.labels[positions]).to(data.source.device)
    timings: list[float] = []
    while sum(timings[_WARM_UP_STEPS:]) < _SECONDS_EACH:
        began = time.perf_counter()
        stepper(data.source.batch(indices), labels, 0.01).item()
        timings.append(time.perf_counter() - began)
    return network.description.cost().macs, statistics.median(timings[_WARM_UP_STEPS:]) / len(positions)
