"""Run a worker's trials: train a candidate and store it, or measure the speed of training."""

import hashlib
import math
import socket
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from menndl.data.splits import random_split
from menndl.errors import MenndlError, warn
from menndl.genome.expression import to_graph
from menndl.genome.genes import Genome
from menndl.nn.inheritance import inherit
from menndl.nn.network import Network
from menndl.store.checkpoint_file import TrainingState, read_checkpoint, write_checkpoint
from menndl.store.data_file import read_description
from menndl.store.image_cache import map_images
from menndl.store.network_file import TrainedNetwork, read_weights, was_flipped, write_network
from menndl.store.run import Run
from menndl.store.trial import Candidate, Speed, Success, Trial
from menndl.training.examples import Examples, ImageSource
from menndl.training.hooks import Checkpointing, decide_on_flips, require_finite, stop_at_rungs
from menndl.training.step import EXAMPLE_LOSSES, TrainingStep, supervised_loss
from menndl.training.trainer import Trainer

_WHITENING_SAMPLE_VALUES, _WHITENING_SAMPLE_IMAGES = 1_500_000, 1000
_PROBE_WARM_UP_STEPS, _PROBE_SECONDS = 2, 0.2


class TrialRunner:
    """Hold one run's images on a device, and train networks on them. It never looks at the test labels."""

    def __init__(self, run: Run, device: torch.device, on_batch: Callable[[], None] = lambda: None) -> None:
        self.run, self.device, self._settings = run, device, run.read_settings()
        self.data = data = read_description(run)

        def source(split: str) -> ImageSource:
            return ImageSource(map_images(run, split), data.preprocessing, device, on_batch)

        self._labelled = Examples.all_of(source("train"), data.train_targets)
        self.test = None if data.test_targets is None else Examples.all_of(source("test"))

    def split(self, seed: int) -> tuple[Examples, Examples]:
        """Divide the labelled images into those for training and those for validation."""
        data, held_out = self.data, self.data.validation_indices
        if not self._settings.shares_validation:
            held_out = random_split(data.task.strata(data.train_targets), seed, data.groups)
        return self._labelled.only(np.delete(self._labelled.positions, held_out)), self._labelled.only(held_out)

    def fresh_network(self, genome: Genome, seed: int, examples: Examples, as_identity: bool = True) -> Network:
        torch.manual_seed(seed)
        shape = self.data.preprocessing.image_shape
        network = Network(to_graph(genome, shape, self.data.task.output_size)).tuned_for(self.device)
        count = min(_WHITENING_SAMPLE_IMAGES, 1 + _WHITENING_SAMPLE_VALUES // math.prod(shape))
        network.initialise(examples.draw(count, np.random.default_rng(seed)).read(), as_identity)
        return network

    def train_and_store(
        self, candidate: Candidate, began: float, deadline: float | None, pausing: Callable[[], bool] = lambda: False
    ) -> Trial | None:
        """Train a candidate and write its file, or return None if it paused. Times are this host's `time.time`."""
        task, schedule, training = self.data.task, candidate.schedule, candidate.training
        examples, validation = self.split(candidate.seed)
        network = self.fresh_network(candidate.genome, candidate.seed, examples)
        inherited_steps, parent_flipped = self._inherit(network, candidate)
        loss, example_losses = supervised_loss(task, training), EXAMPLE_LOSSES[task.loss]
        trainer = Trainer(network, examples, training, loss, candidate.seed, inherited_steps > 0, example_losses)
        if training.flip and not parent_flipped:
            trainer.state.flip = None
        checkpoint_path = self.run.checkpoint(candidate.id)
        if checkpoint := read_checkpoint(checkpoint_path, candidate):
            trainer.restore(checkpoint)

        seconds = None
        if deadline is not None:
            if schedule.seconds is not None:
                deadline = min(deadline, began + schedule.seconds * (1 - trainer.state.progress))
            scoring = 1.1 * _seconds_per_image(network, validation) * (len(validation) + len(self.test or ()))
            seconds = deadline - scoring - time.time()
        checkpointing = Checkpointing(partial(write_checkpoint, checkpoint_path, candidate), pausing)
        after_step = stop_at_rungs(schedule.rungs, validation, task.metric(self._settings.metric)), checkpointing
        trainer.train(schedule.steps, seconds, after_step=after_step, after_epoch=[decide_on_flips(task, validation)])
        if checkpointing.paused:
            return None
        return self._store(candidate, network, trainer.state, validation, inherited_steps, began)

    def measure_speed(self, small: Genome, large: Genome) -> Speed:
        """Fit a straight line through the time that one image takes in two networks."""
        (small_macs, small_seconds), (large_macs, large_seconds) = map(self._time_steps, (small, large))
        proportional = large_seconds / large_macs
        slope = (large_seconds - small_seconds) / (large_macs - small_macs) if large_macs > small_macs else proportional
        # Noise, or a GPU that waits on kernel launches, can flatten the line to nothing.
        slope = min(max(slope, proportional / 10), proportional)
        return Speed(large_seconds - slope * large_macs, slope)

    def _inherit(self, network: Network, candidate: Candidate) -> tuple[int, bool]:
        """Copy the parent's weights, if there is a parent. Return its steps, and whether it trained with flips."""
        if not (start := candidate.start):
            return 0, False
        parent = self.run.network(start.network)
        try:
            weights, flipped = read_weights(parent), was_flipped(parent)
        except MenndlError as error:
            warn(f"{error} {candidate.id} starts without its parent's weights.")
            return 0, False
        inherit(network, weights, start.layer_map)
        return start.steps, flipped

    def _store(
        self,
        candidate: Candidate,
        network: Network,
        state: TrainingState,
        validation: Examples,
        inherited_steps: int,
        began: float,
    ) -> Trial:
        task, logits = self.data.task, {"validation": require_finite(validation.logits(network))}
        if self.test:
            logits["test"] = require_finite(self.test.logits(network), "test")
        success = Success(
            task.metric(self._settings.metric)(logits["validation"], validation.targets),
            task.accuracy(logits["validation"], validation.targets),
            inherited_steps + state.step,
            network.graph.cost(),
            hashlib.sha256(logits["validation"].tobytes()).hexdigest()[:16],
            tuple(state.rung_scores),
            stopped_early=state.progress < 1,
            latency=_seconds_per_image(network, validation) if self._settings.trade_off == "latency" else None,
        )
        if self._settings.uses_predictor:
            predictions = task.link(logits["validation"])
            calibrated = task.calibrate(predictions, task.fit_temperature(predictions, validation.targets))
            success = replace(success, loss=float(task.losses(calibrated, validation.targets).mean()))
        curve, path = np.array(state.learning_curve), self.run.network(candidate.id)
        trained = TrainedNetwork(
            network.graph, network.weights(), logits, validation.positions, curve, bool(state.flip)
        )
        trial = Trial(candidate.id, socket.gethostname(), str(self.device), time.time() - began, success)
        write_network(path, candidate, trial, trained, self.data)
        return replace(trial, file_bytes=path.stat().st_size)

    def _time_steps(self, genome: Genome) -> tuple[int, float]:
        """Return a network's multiply-adds, and the seconds that training takes for each image."""
        examples, training = self.split(seed=0)[0], genome.training
        network, batch = self.fresh_network(genome, 0, examples), examples.only(slice(training.batch_size))
        step, targets = TrainingStep(network, training, self.device), torch.from_numpy(batch.targets).to(self.device)
        loss_of = partial(supervised_loss(self.data.task, training), targets=targets, positions=batch.positions)
        timings: list[float] = []
        while sum(timings[_PROBE_WARM_UP_STEPS:]) < _PROBE_SECONDS:
            timings.append(timeit.timeit(lambda: step(batch.read(), loss_of, 0.01).item(), number=1))
        return network.graph.cost().macs, statistics.median(timings[_PROBE_WARM_UP_STEPS:]) / len(batch)


def _seconds_per_image(network: Network, examples: Examples) -> float:
    """Time prediction by the quickest of a few batches."""
    sample = examples.only(slice(examples.inference_batch_size(network)))
    return min(timeit.repeat(partial(sample.logits, network), number=1, repeat=3)) / len(sample)
