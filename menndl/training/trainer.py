"""Train one network to the end of its schedule."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ensemble.metrics import accuracy
from menndl.nn.network import Network, to_arrays
from menndl.store.checkpoint_file import Checkpoint, PartEpoch, Position
from menndl.store.trial import Candidate
from menndl.training.augmentation import augmented, flips_are_harmless, resized
from menndl.training.examples import ImageSource, predict_logits
from menndl.training.step import Pace, Stepper, learning_rate

CHECKPOINT_SECONDS = 60.0
_RUNG_IMAGES = 1000
_LATEST_FLIP_CHECK = 0.7


class DivergedError(Exception):
    pass


def require_finite(validation_logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(validation_logits).all():
        raise DivergedError("its validation logits are not finite")
    return validation_logits


@dataclass(frozen=True)
class TrainingData:
    """`labels` cover the whole source; `train` and `validation` are positions in it."""

    source: ImageSource
    labels: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    fitness: Callable[[np.ndarray, np.ndarray], float] = accuracy


class Trainer:
    def __init__(self, network: Network, candidate: Candidate, data: TrainingData) -> None:
        self._network, self._candidate, self._data = network, candidate, data
        self._training = candidate.genome.training
        self._stepper = Stepper(network, self._training, data.source.device)
        self.position = Position(0, 0.0, None if self._training.flip else False, [], [])

    def train(
        self, seconds: float | None, save: Callable[[Checkpoint], None], pausing: Callable[[], bool] = lambda: False
    ) -> bool:
        """False if it paused at a checkpoint.

        Takes at least one step, however little time there is. Progress ends below one if a rung stops it.
        """
        pace = Pace(self._candidate.schedule.steps, self.position.progress, seconds)
        saved = time.monotonic()

        def checkpoint_is_due() -> bool:
            return pausing() or time.monotonic() - saved > CHECKPOINT_SECONDS

        while self.position.progress < 1:
            rung = next(iter(self._candidate.schedule.rungs[len(self.position.rung_scores) :]), None)
            if not self._train_epoch(pace, rung.progress if rung else 1, checkpoint_is_due):
                paused = pausing()
                save(self.checkpoint())
                if paused:
                    return False
                saved = time.monotonic()
                continue
            if rung and rung.progress <= self.position.progress < 1:
                self.position.rung_scores.append(score := self._score())
                if rung.bar is not None and score < rung.bar:
                    break
            if self.position.flip is None and self.position.progress < _LATEST_FLIP_CHECK:
                data = self._data
                self.position.flip = flips_are_harmless(self._network, data.source, data.validation, data.labels)
        return True

    def _score(self) -> float:
        data = self._data
        positions = data.validation[:: math.ceil(len(data.validation) / _RUNG_IMAGES)]
        logits = require_finite(predict_logits(self._network, data.source, positions, self._at_present_size))
        return data.fitness(logits, data.labels[positions])

    def _at_present_size(self, images: torch.Tensor) -> torch.Tensor:
        return resized(images, self.position.progress) if self._training.resize else images

    def _train_epoch(self, pace: Pace, until: float, break_off: Callable[[], bool]) -> bool:
        """False if it broke off. The next call goes on with the batches and random numbers that would have come."""
        position, data = self.position, self._data
        rng = np.random.default_rng([self._candidate.seed, len(position.learning_curve)])
        size = min(self._training.batch_size, len(data.train))
        order = rng.permutation(data.train)[: len(data.train) // size * size].reshape(-1, size)
        part = position.part_epoch or PartEpoch(0, 0.0, dict(rng.bit_generator.state))
        rng.bit_generator.state, order = part.generator, order[part.steps :]
        all_labels = torch.from_numpy(data.labels[order]).to(data.source.device)
        first_step, total_loss = position.step - part.steps, torch.tensor(part.loss, device=data.source.device)
        broke_off = False
        for indices, labels in zip(data.source.indices(order), all_labels, strict=True):
            images = augmented(data.source.batch(indices), self._training.shift, bool(position.flip), rng)
            total_loss += self._stepper(self._at_present_size(images), labels, learning_rate(position.progress))
            position.step += 1
            position.progress = pace.progress(position.step)
            if position.progress >= until or (broke_off := break_off()):
                break
        # The only wait for the device.
        loss, steps = total_loss.item(), position.step - first_step
        if not math.isfinite(loss):
            raise DivergedError(f"the loss was {loss} by step {position.step}")
        position.part_epoch = PartEpoch(steps, loss, dict(rng.bit_generator.state)) if broke_off else None
        if not broke_off:
            position.learning_curve.append((position.step, loss / steps))
        return not broke_off

    def checkpoint(self) -> Checkpoint:
        device = self._data.source.device
        random = {"cpu": torch.get_rng_state()} | (
            {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        )
        return Checkpoint(self.position, self._network.weights(), self._stepper.state(), to_arrays(random))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.position = checkpoint.position
        self._network.load_weights(checkpoint.weights)
        self._stepper.load_state(checkpoint.optimiser)
        torch.set_rng_state(torch.tensor(checkpoint.random["cpu"]))
        if self._data.source.device.type == "cuda" and "cuda" in checkpoint.random:
            torch.cuda.set_rng_state(torch.tensor(checkpoint.random["cuda"]), self._data.source.device)
