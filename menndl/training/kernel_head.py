"""Fit a head on fixed features by kernel ridge regression, which takes no steps and gives out-of-fold predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from menndl.nn.backbone_modules import RadialBasis
from menndl.nn.network import to_arrays
from menndl.store.files import Arrays
from menndl.task import Task

_RIDGES = (0.005, 0.03, 0.2)
# Numbers and rare labels are often noisier than classes.
_FURTHER_RIDGES = (1.0,)
# The scores at which a label may be as likely as not.
_MIDPOINTS = tuple(0.1 * step for step in range(1, 10))
# The weight of an example whose target is missing.
_NEGLIGIBLE = 1e-9
# Scores estimate probabilities. One of these factors turns them into logits.
_LOGIT_SCALES = tuple(2 * 1.2**power for power in range(18))
# Features that hardly vary are not blown up: this share of the mean deviation is added to each one's.
_DEVIATION_FLOOR = 0.1
# The kernel's constant part, which stands in for an intercept.
_CONSTANT, _JITTER, _ROWS_AT_ONCE = 0.5, 1e-5, 4096


@dataclass(frozen=True)
class KernelHead:
    """A fitted head. `held_out` has logits from fits that saw neither the image nor any of its group.

    They are for every labelled image if the head has learnt from all, and else for the validation images alone.
    """

    basis: RadialBasis
    weight: Tensor
    bias: Tensor
    held_out: np.ndarray

    @torch.no_grad()
    def logits(self, features: np.ndarray) -> np.ndarray:
        batches = torch.from_numpy(features).split(_ROWS_AT_ONCE)
        logits = [functional.linear(self.basis(each.to(self.bias.device)), self.weight, self.bias) for each in batches]
        return torch.cat(logits).cpu().numpy()

    def weights(self) -> Arrays:
        basis = {f"basis.{name}": value for name, value in self.basis.state_dict().items()}
        return to_arrays(basis | {"classifier.weight": self.weight, "classifier.bias": self.bias})


@dataclass(frozen=True)
class HeadProblem:
    """The labelled images, as a head sees them. `importance` weighs each, and `validation` lists the held-out ones."""

    targets: np.ndarray
    task: Task
    importance: np.ndarray
    validation: np.ndarray
    groups: np.ndarray | None
    device: torch.device

    @torch.no_grad()
    def fit(self, features: np.ndarray, centres: int, bandwidth: float, seed: int, dropped: float = 0.0) -> KernelHead:
        """Fit with every image as a centre if there are that many, or else with a sample of the training images.

        `dropped` is a random share of the features to do without.
        """
        rng, values = np.random.default_rng(seed), torch.from_numpy(features).to(self.device)
        training = np.delete(np.arange(len(values)), self.validation)
        rows = np.arange(centres) if centres == len(values) else rng.permutation(training)[:centres]
        basis, deviation = RadialBasis(values.shape[1:], centres).to(self.device), values.std(0)
        scale = torch.from_numpy(rng.random(len(deviation)) >= dropped).to(self.device) / (
            deviation + _DEVIATION_FLOOR * deviation.mean()
        ).clamp(min=1e-12)
        basis.mean.copy_(values.mean(0))
        basis.scale.copy_(scale / (2 * bandwidth * (scale * deviation).norm().clamp(min=1e-12)))
        basis.centres.copy_((values[rows] - basis.mean) * basis.scale)
        exact, wanted = centres == len(values), self._wanted()
        judged = training if exact else self.validation
        parts, order = list[tuple[Tensor, Tensor, Tensor]](), list[int]()
        for outputs, importance in self._outputs_known_together():
            if exact:
                fits = self._exact_fits(basis, values, wanted[:, outputs], importance)
            else:
                fits = self._fits_on_centres(basis, values, wanted[:, outputs], importance, training, rows)
            scores = [held_out[judged] if exact else held_out for _, held_out in fits]
            fit, factor, offset = self._best(scores, wanted[judged][:, outputs], importance[judged], judged)
            coefficients, held_out = (factor * each for each in fits[fit])
            parts.append((coefficients, _CONSTANT * coefficients.sum(0) + offset, held_out + offset))
            order += outputs.tolist()
        weight, bias, held_out = (
            torch.cat(each, -1)[..., np.argsort(order)].float() for each in zip(*parts, strict=True)
        )
        return KernelHead(basis, weight.T.contiguous(), bias, held_out.cpu().numpy())

    @property
    def _ridges(self) -> tuple[float, ...]:
        return _RIDGES + _FURTHER_RIDGES * (self.task.kind != "classification")

    def _wanted(self) -> Tensor:
        targets = torch.from_numpy(self.targets).to(self.device)
        return (
            functional.one_hot(targets, self.task.output_size) if targets.ndim == 1 else targets.nan_to_num()
        ).double()

    def _outputs_known_together(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each set of outputs whose targets are missing in the same examples, and the examples' weights in it."""
        if self.targets.ndim == 1:
            yield np.arange(self.task.output_size), self.importance
            return
        patterns, numbers = np.unique(np.isnan(self.targets), axis=1, return_inverse=True)
        for number, missing in enumerate(patterns.T):
            yield np.flatnonzero(numbers == number), np.where(missing, _NEGLIGIBLE, self.importance)

    def _exact_fits(
        self, basis: RadialBasis, values: Tensor, wanted: Tensor, importance: np.ndarray
    ) -> list[tuple[Tensor, Tensor]]:
        """Give each ridge's coefficients and out-of-fold scores. Both follow from one inverse."""
        kernel, fits = basis(values).double() + _CONSTANT, []
        lightness, folds = torch.from_numpy(1 / importance).to(self.device), self._larger_folds()
        for ridge in self._ridges:
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + torch.diag(ridge * lightness)))
            coefficients = inverse @ wanted
            residuals = coefficients / inverse.diagonal()[:, None]
            for fold in folds:
                residuals[fold] = torch.linalg.solve(inverse[fold][:, fold], coefficients[fold])
            fits.append((coefficients, wanted - residuals))
        return fits

    def _larger_folds(self) -> list[np.ndarray]:
        """List the images that are left out together: all of validation, and each group. The rest go one by one."""
        numbers = np.arange(len(self.targets)) if self.groups is None else self.groups.astype(np.int64)
        numbers[self.validation] = -1
        return [np.flatnonzero(numbers == each) for each in np.flatnonzero(np.bincount(numbers + 1) > 1) - 1]

    def _fits_on_centres(
        self,
        basis: RadialBasis,
        values: Tensor,
        wanted: Tensor,
        importance: np.ndarray,
        training: np.ndarray,
        centres: np.ndarray,
    ) -> list[tuple[Tensor, Tensor]]:
        """Give each ridge's coefficients and validation scores, by Nyström's approximation, in linear time."""
        among_centres = basis(values[centres]).double() + _CONSTANT
        among_centres.diagonal().add_(_JITTER * len(centres))
        gram, moments = torch.zeros_like(among_centres), among_centres.new_zeros(len(centres), wanted.shape[1])
        for rows in np.array_split(training, 1 + len(training) // _ROWS_AT_ONCE):
            root = torch.from_numpy(np.sqrt(importance[rows])).to(self.device)[:, None]
            kernel = (basis(values[rows]).double() + _CONSTANT) * root
            gram.addmm_(kernel.T, kernel)
            moments.addmm_(kernel.T, wanted[rows] * root)
        validation = basis(values[self.validation]).double() + _CONSTANT
        solutions = (torch.linalg.solve(gram + ridge * among_centres, moments) for ridge in self._ridges)
        return [(coefficients, validation @ coefficients) for coefficients in solutions]

    def _best(
        self, scores: Sequence[Tensor], wanted: Tensor, importance: np.ndarray, rows: np.ndarray
    ) -> tuple[int, Tensor | float, Tensor | float]:
        """Find the scores with the least loss on these images, and the factor and offset that make them outputs."""
        # One unseen mistake is allowed for, lest a small set give certainty.
        weights, doubt = torch.from_numpy(importance).to(self.device), 1 / (len(rows) + 2)
        if self.task.kind == "regression":
            return int(torch.stack([(weights @ (each - wanted).square()).sum() for each in scores]).argmin()), 1.0, 0.0
        if self.task.kind == "multilabel":
            return _best_for_labels(scores, wanted + doubt * (0.5 - wanted), weights)
        targets = torch.from_numpy(self.targets[rows]).to(self.device)

        def loss(option: tuple[int, float]) -> float:
            logits = scores[option[0]] * option[1]
            return float(weights @ functional.cross_entropy(logits, targets, reduction="none", label_smoothing=doubt))

        return *min(product(range(len(scores)), _LOGIT_SCALES), key=loss), 0.0


def _best_for_labels(scores: Sequence[Tensor], wanted: Tensor, weights: Tensor) -> tuple[int, Tensor, Tensor]:
    """Scale each label's scores by itself, as Platt did, and find the scores that then have the least log loss."""
    options = wanted.new_tensor([(factor, -factor * midpoint) for factor in _LOGIT_SCALES for midpoint in _MIDPOINTS])

    def losses(logits: Tensor) -> Tensor:
        return weights @ functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")

    least = [torch.stack([losses(factor * each + offset) for factor, offset in options]).min(0) for each in scores]
    best = min(range(len(scores)), key=lambda number: float(least[number].values.sum()))
    factors, offsets = options[least[best].indices].T
    return best, factors, offsets
