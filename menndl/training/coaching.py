"""A run's data and a genome's way of training, in the form that the Supermodel package takes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ensemble.supermodel.training import Coach, Examples
from menndl.genome.genes import Training
from menndl.training.augmentation import augmented
from menndl.training.step import Stepper, autocast, training_dtype
from menndl.training.trainer import TrainingData

_FINE_TUNING_RATE = 0.3


def examples_of(data: TrainingData) -> tuple[Examples, Examples]:
    """For training, and for validation."""
    training = Examples(data.source.read, data.labels, data.train)
    return training, replace(training, positions=data.validation)


def coach_for(
    training: Training, flip: bool, device: torch.device, seed: int, on_step: Callable[[int, int], None]
) -> Coach:
    gentler = replace(training, learning_rate=_FINE_TUNING_RATE * training.learning_rate)
    return Coach(
        np.random.default_rng(seed),
        training.batch_size,
        lambda network, trained: Stepper(network, gentler if trained else training, device, trained),
        lambda images, rng: augmented(images, training.shift, flip, rng),
        on_step,
    )


def quick_logits(network: nn.Module, images: Tensor) -> Tensor:
    with autocast(images.device, training_dtype(images.device)):
        return network(images)
