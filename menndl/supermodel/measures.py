"""Accuracy, cost and latency of a finished Supermodel and its members. Only here are the test labels used."""

import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ensemble.combination import mean_softmax
from ensemble.metrics import accuracy
from ensemble.pool import Split
from menndl.nn.network import Network
from menndl.store.data_file import map_images, read_description
from menndl.store.run import Run
from menndl.supermodel.members import Base
from menndl.supermodel.request import Measures
from menndl.training.examples import ImageSource, predict_logits
from menndl.training.trainer import TrainingData

_TIMED_IMAGES = 128
Revision = Callable[[Network, np.ndarray, Callable[[np.ndarray], torch.Tensor]], np.ndarray]


class Examiner:
    def __init__(self, run: Run, data: TrainingData, validation_is_unseen: bool) -> None:
        description, self._data = read_description(run), data
        self._splits: dict[Split, tuple[ImageSource, np.ndarray, np.ndarray]] = {}
        if validation_is_unseen:
            self._splits["validation"] = data.source, data.validation, data.labels[data.validation]
        if description.test_labels is not None:
            source = ImageSource(map_images(run, "test"), description.preprocessing, data.source.device)
            self._splits["test"] = source, np.arange(len(source)), description.test_labels

    def logits(self, model: Base, revise: Revision | None = None) -> dict[Split, np.ndarray]:
        if model.stored_logits:
            return {split: model.stored_logits(split) for split in self._splits}
        return {split: self._predict(model.network, *self._splits[split][:2], revise) for split in self._splits}

    def measure(self, models: Sequence[Base], logits: Sequence[dict[Split, np.ndarray]]) -> Measures:
        accuracies = {
            split: accuracy(mean_softmax(np.stack([each[split] for each in logits]), [1] * len(logits)), labels)
            for split, (_, _, labels) in self._splits.items()
        }
        costs = [model.network.description.cost() for model in models]
        return Measures(
            accuracies.get("validation"),
            accuracies.get("test"),
            sum(cost.macs for cost in costs),
            sum(cost.parameters for cost in costs),
            sum(self._seconds_per_image(model.network) for model in models),
        )

    def _predict(
        self, network: Network, source: ImageSource, positions: np.ndarray, revise: Revision | None
    ) -> np.ndarray:
        logits = predict_logits(network, source, positions)
        return revise(network, logits, lambda rows: source.read(positions[rows])) if revise else logits

    def _seconds_per_image(self, network: Network) -> float:
        positions = self._data.train[:_TIMED_IMAGES]
        timings = timeit.repeat(lambda: predict_logits(network, self._data.source, positions), number=1, repeat=4)
        return min(timings) / len(positions)
