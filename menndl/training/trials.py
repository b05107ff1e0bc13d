"""Run a worker's trials: train a candidate and store it, or measure the speed of training."""

import math
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from menndl.data.splits import random_split
from menndl.errors import MenndlError, warn
from menndl.genome.backbones import frozen_nodes
from menndl.genome.expression import head_graph, to_graph
from menndl.genome.genes import Genome, Training
from menndl.genome.layers import CUSTOM_LAYERS
from menndl.graph.joining import with_views
from menndl.graph.operations import tensor_shape
from menndl.nn.inheritance import inherit
from menndl.nn.network import Network, built, load_weights
from menndl.nn.pretrained import load_trunk
from menndl.store.checkpoint_file import TrainingState, read_checkpoint, write_checkpoint
from menndl.store.data_file import read_manifest
from menndl.store.image_cache import map_images
from menndl.store.network_file import TrainedNetwork, read_weights, was_flipped
from menndl.store.run import Run
from menndl.store.staging import map_staged_images
from menndl.store.trial import Candidate, Speed, Trial
from menndl.training.examples import Examples, ImageSource
from menndl.training.frozen import FrozenTrunks
from menndl.training.hooks import Checkpointing, require_finite, stop_at_rungs
from menndl.training.invariance import decide_for_each_output, decide_on_flips, decide_on_symmetries, possible_views
from menndl.training.losses import EXAMPLE_LOSSES, Loss, supervised_loss, weighted_loss
from menndl.training.recording import Recorder
from menndl.training.speed import training_seconds
from menndl.training.step import Acceleration, TrainingStep
from menndl.training.trainer import Trainer

_WHITENING_SAMPLE_VALUES, _WHITENING_SAMPLE_IMAGES = 1_500_000, 1000
# The share of a training's time, and of its learning rate, for learning from the validation images too.
_REFIT_SHARE, _REFIT_RATE = 0.2, 0.3
# With fewer validation images, counting the answers that a flip spoils lets harmful flips through.
_FEWEST_TO_COUNT_FLIPPED = 500
# A frozen pass is worth nothing until it is whole, so it may run over by this share of its time.
_GRACE_OF_A_PASS = 0.15
_CHECKED_IMAGES, _FEATURES_DROPPED_BY_COPIES = 16, 0.3


class TrialRunner:
    """Hold one run's images on a device, and train networks on them. It never looks at the test labels."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        on_batch: Callable[[], None] = lambda: None,
        acceleration: Acceleration = Acceleration.PLAIN,
        staging: bool = False,
    ) -> None:
        self.run, self.device, self._settings, self._acceleration = run, device, run.read_settings(), acceleration
        self.data = data = read_manifest(run)

        def source(split: str) -> ImageSource:
            images = map_staged_images(run, split, on_batch) if staging else map_images(run, split)
            return ImageSource(images, data.preprocessing, device, on_batch)

        self._labelled = Examples.all_of(source("train"), data.train_targets)
        self.test = None if data.test_targets is None else Examples.all_of(source("test"))
        balanced = self._settings.balances_classes
        self._importance = data.task.importance(data.train_targets) if balanced else np.ones(len(self._labelled))
        splits = {"train": self._labelled} | ({"test": self.test} if self.test else {})
        self._recorder = Recorder(run, data, self._settings, self._importance, device)
        self.frozen = FrozenTrunks(run, data, splits, self._importance)

    @property
    def checks_shifts(self) -> bool:
        """Whether shifts must prove harmless. They are known to keep only the class of an image or a volume."""
        return self.data.task.kind != "classification" or self.data.preprocessing.dims == 1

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
        if genome.trunk:
            load_trunk(network, self.frozen.pretrained(genome.trunk), self.data.preprocessing)
            network.freeze(frozen_nodes(genome.trunk, shape))
            return network
        count = min(_WHITENING_SAMPLE_IMAGES, 1 + _WHITENING_SAMPLE_VALUES // math.prod(shape))
        network.initialise(examples.draw(count, np.random.default_rng(seed)).read(), as_identity)
        return network

    def train_and_store(
        self, candidate: Candidate, began: float, deadline: float | None, pausing: Callable[[], bool] = lambda: False
    ) -> Trial | None:
        """Train a candidate and write its file, or return None if it paused. Times are this host's `time.time`."""
        if candidate.genome.is_frozen:
            return self._fit_head(candidate, began, deadline, pausing)
        task, schedule, training = self.data.task, candidate.schedule, candidate.training
        examples, validation = self.split(candidate.seed)
        network = self.fresh_network(candidate.genome, candidate.seed, examples)
        inherited_steps, parent_flipped = self._inherit(network, candidate)
        loss, example_losses = self._loss(training), EXAMPLE_LOSSES[task.loss]
        trained_before, acceleration = inherited_steps > 0, self._acceleration_for(network)
        trainer = Trainer(
            network, examples, training, loss, candidate.seed, trained_before, example_losses, acceleration
        )
        if training.flip and not parent_flipped:
            trainer.state.flip = None
        strict = self.checks_shifts
        trainer.state.symmetries = dict.fromkeys(
            [*trainer.state.symmetries, *["shift"] * (strict and training.shift > 0)]
        )
        checkpoint_path, refit_path = self.run.checkpoints(candidate.id)
        if checkpoint := read_checkpoint(checkpoint_path, candidate):
            trainer.restore(checkpoint)

        state, share = trainer.state, 1 - _REFIT_SHARE * candidate.refit
        seconds, end, one_view = math.inf, math.inf, 0.0
        if deadline is not None:
            seconds, end = math.inf if schedule.seconds is None else schedule.seconds, deadline
            one_view = 1.1 * _seconds_per_image(network, validation) * (len(validation) + len(self.test or ()))

        def scoring_seconds() -> float:
            return one_view * min(schedule.most_views, possible_views(state))

        checkpointing = Checkpointing(partial(write_checkpoint, checkpoint_path, candidate), pausing)
        after_step = stop_at_rungs(schedule.rungs, validation, task.metric(self._settings.metric)), checkpointing
        few = len(validation) < _FEWEST_TO_COUNT_FLIPPED and self._settings.space.has("flip_vertical")
        after_epoch = [decide_on_symmetries(task, validation, few)] + [decide_on_flips(task, validation)] * (not few)
        after_epoch = [decide_for_each_output(task, validation, training.shift)] if strict else after_epoch
        was_finished, started = trainer.is_over, time.time()
        if not was_finished:
            trainer.train(
                schedule.steps,
                share * (seconds - scoring_seconds()) * (1 - state.progress),
                most_seconds=share * (end - scoring_seconds() - started),
                after_step=after_step,
                after_epoch=after_epoch,
                reserved=lambda: share * scoring_seconds(),
            )
        if checkpointing.paused:
            return None
        to_come = scoring_seconds() + (time.time() - started) * (1 - share) / share
        saved = was_finished or (state.progress >= 1 and checkpointing.save_finished(trainer, to_come))
        # Its graphs hold memory on the device.
        del trainer
        scoring_began = time.time()
        scoring, logits = self._with_useful_views(network, state, validation, schedule.most_views)
        outputs = {"validation": require_finite(logits)}
        if candidate.refit and state.progress >= 1:
            limits = (1 - share) * (seconds - scoring_seconds()), end - scoring_seconds() - scoring_began
            if not self._refit(network, candidate, state, validation, limits, refit_path if saved else None, pausing):
                return None
            load_weights(scoring, network.weights())
            outputs["check"] = require_finite(validation.only(slice(_CHECKED_IMAGES)).logits(scoring))
        if self.test:
            outputs["test"] = require_finite(self.test.logits(scoring), "test")
        frozen = frozen_nodes(trunk, network.graph.input_shape) if (trunk := candidate.genome.trunk) else ()
        weights = {name: array for name, array in network.weights().items() if name.partition(".")[0] not in frozen}
        curve = np.array(state.learning_curve)
        trained = TrainedNetwork(scoring.graph, weights, outputs, validation.positions, curve, bool(state.flip))
        latency = _seconds_per_image(scoring, validation) if self._settings.trade_off == "latency" else None
        return self._recorder.store(
            candidate, trained, replace(state, step=inherited_steps + state.step), latency, began
        )

    def measure_speed(self, small: Genome, large: Genome, seconds: float) -> Speed:
        """Train each of two networks for this long, and fit a straight line through the time that one image takes."""
        first = self._time_steps(small, seconds)
        return Speed.through(first, first if large == small else self._time_steps(large, seconds))

    def _acceleration_for(self, network: Network) -> Acceleration:
        # A graph would silently freeze whatever a plugin's layer decides in Python.
        has_plugins = any(node.operation in CUSTOM_LAYERS for node in network.graph.nodes)
        return min(self._acceleration, Acceleration.BATCHED) if has_plugins else self._acceleration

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

    def _loss(self, training: Training) -> Loss:
        if not self._settings.balances_classes:
            return supervised_loss(self.data.task, training)
        weights = np.zeros(self.data.task.output_size, np.float32)
        weights[self.data.train_targets] = self._importance
        return weighted_loss(self.data.task, training, torch.from_numpy(weights).to(self.device))

    def _with_useful_views(
        self, network: Network, state: TrainingState, validation: Examples, most_views: int
    ) -> tuple[Network, np.ndarray]:
        """Average over the flips that training used, if that lowers the validation loss. Also give those logits."""
        last = len(tensor_shape(network.graph.input_shape))
        flips = (last,) * bool(state.flip) + (last - 1,) * bool(state.symmetries.get("flip_vertical"))
        options = [(network, validation.logits(network))]
        if not (axes := flips[: most_views.bit_length() - 1]):
            return options[0]
        averaging = built(with_views(network.graph, axes), network.weights()).tuned_for(self.device)
        options.append((averaging, validation.logits(averaging)))
        return min(
            options, key=lambda each: self._recorder.calibrated_loss(require_finite(each[1]), validation.positions)
        )

    def _refit(
        self,
        network: Network,
        candidate: Candidate,
        state: TrainingState,
        validation: Examples,
        limits: tuple[float, float],
        checkpoint_path: Path | None,
        pausing: Callable[[], bool],
    ) -> bool:
        """Go on training briefly on every labelled image, with those that the network has not seen twice as often.

        `limits` are its share of the seconds, and those left. Return False if it paused, which takes a path.
        """
        own, everything = (
            candidate.training,
            self._labelled.only(np.append(self._labelled.positions, validation.positions)),
        )
        training = replace(own, learning_rate=_REFIT_RATE * own.learning_rate, resize=False, flip=bool(state.flip))
        training = replace(training, rotate=0, zoom=0, brightness=0)
        loss, acceleration = self._loss(training), self._acceleration_for(network)
        trainer = Trainer(network, everything, training, loss, candidate.seed + 1, True, acceleration=acceleration)
        trainer.state.symmetries, hooks = state.symmetries, []
        if checkpoint_path:
            hooks.append(Checkpointing(partial(write_checkpoint, checkpoint_path, candidate), pausing))
            if checkpoint := read_checkpoint(checkpoint_path, candidate):
                trainer.restore(checkpoint)
        steps, seconds = math.ceil(_REFIT_SHARE * candidate.schedule.steps), limits[0] * (1 - trainer.state.progress)
        trainer.train(steps, seconds, most_seconds=limits[1], after_step=hooks)
        return trainer.state.progress >= 1

    def _fit_head(
        self, candidate: Candidate, began: float, deadline: float | None, pausing: Callable[[], bool]
    ) -> Trial | None:
        data, trunk, held_out = self.data, candidate.genome.trunk, self.data.validation_indices
        assert trunk
        deadline = deadline and deadline + _GRACE_OF_A_PASS * (deadline - began)
        if (features := self.frozen.features(trunk, candidate.seed, deadline, pausing)) is None:
            return None
        # A fit has little chance in it, so a copy differs from its original by the features that it does without.
        dropped = _FEATURES_DROPPED_BY_COPIES * (candidate.role == "retrain")
        head = self.frozen.problem.fit(features["train"], trunk.bandwidth, candidate.seed, dropped)
        logits = {"validation": require_finite(head.validation)}
        if head.out_of_fold is not None:
            check = head.logits(features["train"][held_out[:_CHECKED_IMAGES]])
            logits |= {"out_of_fold": require_finite(head.out_of_fold), "check": check}
        if self.test:
            logits["test"] = require_finite(head.logits(features["test"]), "test")
        waves, axes = head.basis.frequencies.shape
        graph = head_graph(trunk, data.preprocessing.image_shape, data.task.output_size, axes, waves)
        weights = {**self.frozen.own_weights(trunk), **head.weights()}
        latency = None
        if self._settings.trade_off == "latency":
            latency = _seconds_per_image(Network(graph).tuned_for(self.device), self._labelled)
        trained = TrainedNetwork(graph, weights, logits, held_out, np.empty((0, 2)), False)
        return self._recorder.store(candidate, trained, TrainingState(0, 1.0, False, [], []), latency, began)

    def _time_steps(self, genome: Genome, seconds: float) -> tuple[int, float]:
        """Return a network's multiply-adds, and the seconds that training takes for each image."""
        examples, training = self.split(seed=0)[0], genome.training
        network, batch = self.fresh_network(genome, 0, examples), examples.only(slice(training.batch_size))
        step = TrainingStep(network, training, self.device, acceleration=self._acceleration)
        loss = supervised_loss(self.data.task, training)
        return network.graph.cost().macs, training_seconds(step, batch, loss, seconds)


def _seconds_per_image(network: Network, examples: Examples) -> float:
    """Time prediction by the quickest of a few batches."""
    sample = examples.only(slice(examples.inference_batch_size(network)))
    return min(timeit.repeat(partial(sample.logits, network), number=1, repeat=3)) / len(sample)
