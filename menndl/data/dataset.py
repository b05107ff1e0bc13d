"""Labelled images in the one form that the rest of the package sees."""

from dataclasses import dataclass

import numpy as np

from menndl.graph.operations import Shape

ClassName = int | str


@dataclass(frozen=True)
class Labelled:
    """As a reader finds them: any layout, and the user's own labels."""

    images: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Found:
    train: Labelled
    test: Labelled | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Preprocessing:
    """What a model needs to know of its data. `image_shape` is (channels, height, width)."""

    image_shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: tuple[ClassName, ...]


@dataclass(frozen=True)
class Description:
    """Everything but the pixels. Labels index `class_names`.

    `fingerprint` ignores the order of the training images; `order` does not.
    """

    preprocessing: Preprocessing
    train_labels: np.ndarray
    test_labels: np.ndarray | None
    validation_indices: np.ndarray
    fingerprint: str
    order: str

    @property
    def validation_labels(self) -> np.ndarray:
        return self.train_labels[self.validation_indices]


@dataclass(frozen=True)
class Dataset:
    """Images are (count, height, width, channels), in their own dtype."""

    description: Description
    train_images: np.ndarray
    test_images: np.ndarray | None
    notes: tuple[str, ...] = ()
