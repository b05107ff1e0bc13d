"""A stored model, ready to predict."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ensemble.calibration import tempered
from ensemble.combination import COMBINERS
from menndl.data.arrays import as_images
from menndl.errors import MenndlError, look_up
from menndl.runtime.slots import one_device
from menndl.store.model_file import StoredModel, read_model


class Model:
    """Made by `load_model`. Its methods take a stack of images with the size and value range of the training data."""

    def __init__(self, stored: StoredModel, device: str) -> None:
        # Imported here so that `import menndl` does not wait for torch.
        import torch

        from ensemble.supermodel.selection import Selection
        from menndl.training.network import Network

        self._device = torch.device(device)
        self._preprocessing, self._mixture = stored.preprocessing, stored.mixture
        self._combine = look_up(COMBINERS, stored.mixture.combine, "way to combine")
        self._networks = [Network(member.graph).tuned_for(self._device).eval() for member in stored.members]
        self._selection = Selection(**stored.selection) if stored.selection else None
        for network, member in zip(self._networks, stored.members, strict=True):
            network.load_weights(member.weights)
        self.members: list[str] = [member.id for member in stored.members]
        self.classes: np.ndarray = np.array(stored.preprocessing.class_names)

    def predict(self, images: ArrayLike) -> np.ndarray:
        """Each image's class, by the training data's own labels."""
        return self.classes[self.predict_proba(images).argmax(axis=1)]

    def predict_proba(self, images: ArrayLike) -> np.ndarray:
        """Calibrated probabilities, shaped (images, classes), in the order of `classes`."""
        return tempered(self._combine(self.member_logits(images), self._mixture.weights), self._mixture.temperature)

    def member_logits(self, images: ArrayLike) -> np.ndarray:
        """Shaped (members, images, classes)."""
        from menndl.training.images import ImageSource
        from menndl.training.inference import predict_logits

        try:
            array = np.asarray(images)
        except ValueError:
            raise MenndlError(
                "The images differ in size. Give a stack of images of the training data's size."
            ) from None
        stack = as_images(array, "The input", self._preprocessing.image_shape)
        source = ImageSource(stack, self._preprocessing, self._device)
        logits = np.stack([predict_logits(network, source, np.arange(len(stack))) for network in self._networks])
        if self._selection:
            logits[0] = self._selection.revise(self._networks[0], logits[0], source.read)
        return logits


def load_model(path: str | os.PathLike[str], *, device: str = "auto") -> Model:
    """Load a model file, one network's file, or the model in a run's folder. Needs neither the run nor the data."""
    file = Path(path).expanduser()
    return Model(read_model(file / "model.h5" if file.is_dir() else file), one_device(device))
