"""A layer and a fitness metric of your own. They live in a module, because the workers import it too."""

import numpy as np
from torch import Tensor, nn

import menndl


class SqueezeAndExcite(nn.Module):
    """Weighs each channel by what the whole image holds."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Linear(channels, channels)

    def forward(self, images: Tensor) -> Tensor:
        return images * 2 * self.gate(images.mean((2, 3))).sigmoid()[..., None, None]


def worst_class_recall(logits: np.ndarray, labels: np.ndarray) -> float:
    right = logits.argmax(axis=1) == labels
    return min(right[labels == each].mean() for each in np.unique(labels))


menndl.register_layer("squeeze", SqueezeAndExcite)
menndl.register_metric("worst_class_recall", worst_class_recall)
