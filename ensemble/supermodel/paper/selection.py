"""Skill selection: look again at unsure images, with class masks (static) or by gradient ascent (dynamic)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.func import functional_call

from ensemble.supermodel.paper.examples import LabelledImages
from ensemble.supermodel.paper.masks import (
    GradientStatistics,
    PackedMasks,
    gradient_statistics,
    masked_confidences,
    packed,
    static_decisions,
)

_ALPHAS = (0.5, 0.7, 0.9)
_STEP_SIZES = (1e-3, 1e-2, 1e-1)
_STEPS = (1, 4)
_TUNING_IMAGES = 128
_BATCH = 128
MASK_RULES: dict[str, Callable[[GradientStatistics], Tensor]] = {
    "quorum 1": lambda statistics: statistics.by_quorum(1.0),
    "quorum 0.25": lambda statistics: statistics.by_quorum(0.25),
    "quorum 0.05": lambda statistics: statistics.by_quorum(0.05),
    "worst 1%": lambda statistics: statistics.by_saliency(0.01),
    "worst 0.1%": lambda statistics: statistics.by_saliency(0.001),
}


@dataclass(frozen=True)
class Selection:
    """Settings of skill selection, static if it has `masks`. An image is unsure at a confidence up to `alpha`."""

    alpha: float
    masks: PackedMasks = field(default_factory=dict)
    step_size: float = 0.0
    steps: int = 0

    def revise(
        self, network: nn.Module, logits: np.ndarray, read: Callable[[np.ndarray], Tensor], remember: bool = False
    ) -> np.ndarray:
        """Swap the top logit of each unsure image with that of the class that selection prefers.

        `read` takes rows of `logits`. `remember` is the paper's fallback on the last sure image's class, which makes a
        prediction depend on the order of the images.
        """
        first, sure = logits.argmax(1), softmax(logits, axis=1).max(1) > self.alpha
        fallback, decisions, unsure = first, first.copy(), np.flatnonzero(~sure)
        if remember:
            last_sure = np.maximum.accumulate(np.where(sure, np.arange(len(sure)), -1))
            fallback = np.where(last_sure < 0, first, first[last_sure])
        for start in range(0, len(unsure), _BATCH):
            rows = unsure[start : start + _BATCH]
            if self.masks:
                confidences = masked_confidences(network, self.masks, read(rows))
                decisions[rows] = static_decisions(logits[rows], confidences, self.alpha)
            else:
                for row, image in zip(rows, read(rows), strict=True):
                    path = ascend(network, image, self.step_size, self.steps, self.alpha)
                    decisions[row] = dynamic_decision(path, self.alpha, fallback[row])
        revised, rows = logits.copy(), np.arange(len(logits))
        revised[rows, first], revised[rows, decisions] = logits[rows, decisions], logits[rows, first]
        return revised


class SelectionTuner:
    """Tune selection on unsure validation images. Its methods return None if no setting helps."""

    def __init__(self, network: nn.Module, validation: LabelledImages, rng: np.random.Generator) -> None:
        logits = validation.logits(network)
        rows = rng.permutation(np.flatnonzero(softmax(logits, axis=1).max(1) <= max(_ALPHAS)))[:_TUNING_IMAGES]
        self._network, self._rng = network, rng
        self._unsure, self._logits = validation.only(rows), logits[rows]

    def static(self, training: LabelledImages, literal: bool = False) -> Selection | None:
        """Tune the masks. `literal` holds to the paper's rule, and uses it even where it does harm."""
        rules = [MASK_RULES["quorum 1"]] if literal else list(MASK_RULES.values())
        rows = [
            [packed(self._network, rule(statistics)) for rule in rules]
            for statistics in gradient_statistics(self._network, training, self._logits.shape[1], self._rng)
        ]
        candidates = [
            {name: np.stack([row[name] for row in each]) for name in each[0]} for each in zip(*rows, strict=True)
        ]

        def trials() -> Iterator[tuple[Selection, np.ndarray]]:
            for masks in candidates:
                confidences = masked_confidences(self._network, masks, self._unsure.read())
                for alpha in _ALPHAS:
                    yield Selection(alpha, masks), static_decisions(self._logits, confidences, alpha)

        return self._best(trials(), literal)

    def dynamic(self, literal: bool = False) -> Selection | None:
        def trials() -> Iterator[tuple[Selection, np.ndarray]]:
            for size in _STEP_SIZES:
                paths = [ascend(self._network, each, size, max(_STEPS), max(_ALPHAS)) for each in self._unsure.read()]
                for steps in _STEPS:
                    for alpha in _ALPHAS:
                        pairs = zip(paths, self._logits.argmax(1), strict=True)
                        decisions = [dynamic_decision(path[:steps], alpha, first) for path, first in pairs]
                        yield Selection(alpha, step_size=size, steps=steps), np.array(decisions)

        return self._best(trials(), literal)

    def _best(self, trials: Iterator[tuple[Selection, np.ndarray]], literal: bool) -> Selection | None:
        if not len(self._unsure):
            return None
        first, confidence, truth = self._logits.argmax(1), softmax(self._logits, axis=1).max(1), self._unsure.targets
        best, most_right = None, -1 if literal else (first == truth).sum()
        for selection, decisions in trials:
            if (right := (np.where(confidence > selection.alpha, first, decisions) == truth).sum()) > most_right:
                best, most_right = selection, right
        return best


def smooth_max(confidences: Tensor) -> Tensor:
    return (confidences * confidences.softmax(-1)).sum(-1)


@torch.enable_grad()
def ascend(network: nn.Module, image: Tensor, step_size: float, steps: int, alpha: float) -> np.ndarray:
    """Raise the confidence on a copy of the weights until it passes `alpha`. Return each step's probabilities."""
    weights = {name: weight.detach().requires_grad_() for name, weight in network.named_parameters()}
    probabilities, path = functional_call(network, weights, image[None]).softmax(1)[0], []
    for _ in range(steps):
        gradients = torch.autograd.grad(smooth_max(probabilities), list(weights.values()))
        weights = {
            name: weight.detach().add(gradient, alpha=step_size).requires_grad_()
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        probabilities = functional_call(network, weights, image[None]).softmax(1)[0]
        path.append(probabilities.detach().cpu().numpy())
        if path[-1].max() > alpha:
            break
    return np.stack(path)


def dynamic_decision(path: np.ndarray, alpha: float, fallback: int) -> int:
    return next((int(probabilities.argmax()) for probabilities in path if probabilities.max() > alpha), fallback)
