"""Fit a head on fixed features by kernel ridge regression, which takes no steps and gives out-of-fold predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from menndl.nn.backbone_modules import RadialBasis
from menndl.nn.network import to_arrays
from menndl.store.files import Arrays

_RIDGES = (0.005, 0.03, 0.2)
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
    classes: int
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
        if centres == len(values):
            fits, judged = self._exact_fits(basis, values), training
            fit, factor = self._best([held_out[judged] for _, held_out in fits], judged)
        else:
            fits = self._fits_on_centres(basis, values, training, rows)
            fit, factor = self._best([held_out for _, held_out in fits], self.validation)
        coefficients, held_out = (factor * each for each in fits[fit])
        bias = _CONSTANT * coefficients.sum(0)
        return KernelHead(basis, coefficients.T.float().contiguous(), bias.float(), held_out.float().cpu().numpy())

    def _one_hot(self, rows: np.ndarray | slice) -> Tensor:
        return functional.one_hot(torch.from_numpy(self.targets[rows]), self.classes).double().to(self.device)

    def _exact_fits(self, basis: RadialBasis, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Give each ridge's coefficients and out-of-fold scores. Both follow from one inverse."""
        kernel, wanted, fits = basis(values).double() + _CONSTANT, self._one_hot(slice(None)), []
        lightness, folds = torch.from_numpy(1 / self.importance).to(self.device), self._larger_folds()
        for ridge in _RIDGES:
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
        self, basis: RadialBasis, values: Tensor, training: np.ndarray, centres: np.ndarray
    ) -> list[tuple[Tensor, Tensor]]:
        """Give each ridge's coefficients and validation scores, by Nyström's approximation, in linear time."""
        among_centres = basis(values[centres]).double() + _CONSTANT
        among_centres.diagonal().add_(_JITTER * len(centres))
        gram, moments = torch.zeros_like(among_centres), among_centres.new_zeros(len(centres), self.classes)
        for rows in np.array_split(training, 1 + len(training) // _ROWS_AT_ONCE):
            root = torch.from_numpy(np.sqrt(self.importance[rows])).to(self.device)[:, None]
            kernel = (basis(values[rows]).double() + _CONSTANT) * root
            gram.addmm_(kernel.T, kernel)
            moments.addmm_(kernel.T, self._one_hot(rows) * root)
        validation = basis(values[self.validation]).double() + _CONSTANT
        solutions = (torch.linalg.solve(gram + ridge * among_centres, moments) for ridge in _RIDGES)
        return [(coefficients, validation @ coefficients) for coefficients in solutions]

    def _best(self, scores: Sequence[Tensor], rows: np.ndarray) -> tuple[int, float]:
        """Find the scores, and the factor for them, with the least log loss on these images."""
        targets, importance = (torch.from_numpy(each[rows]).to(self.device) for each in (self.targets, self.importance))

        def loss(option: tuple[int, float]) -> float:
            # One unseen mistake is allowed for, lest a small set give certainty.
            logits, doubt = scores[option[0]] * option[1], 1 / (len(rows) + 2)
            return float(
                importance @ functional.cross_entropy(logits, targets, reduction="none", label_smoothing=doubt)
            )

        return min(((number, factor) for number in range(len(scores)) for factor in _LOGIT_SCALES), key=loss)
