"""The search as scikit-learn estimators."""

import math
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from menndl.api import commands
from menndl.errors import MenndlError, listing
from menndl.model import load_model
from menndl.settings import Augment, Protocol
from menndl.support.units import Duration


class _Search(BaseEstimator):  # type: ignore[misc]
    """What the estimators share. Flat rows are signals if `dims` is 1, or are folded by `image_shape` or into squares.

    Each `fit` is a new run. It is kept in a new folder inside `out` if that is given, and `run_` then names it.
    The other arguments are those of `menndl.fit`.
    """

    def __init__(
        self,
        *,
        time: Duration | None = None,
        networks: int | None = None,
        workers: int | None = None,
        seed: int | None = None,
        protocol: Protocol | None = None,
        augment: Augment | None = None,
        device: str = "auto",
        config: str | os.PathLike[str] | None = None,
        debug: bool = False,
        quiet: bool = True,
        image_shape: tuple[int, ...] | None = None,
        out: str | os.PathLike[str] | None = None,
        pretrained: str | os.PathLike[str] | None = None,
        metric: str | None = None,
        dims: int | None = None,
    ) -> None:
        self.pretrained, self.metric, self.dims = pretrained, metric, dims
        self.time, self.networks, self.workers, self.seed = time, networks, workers, seed
        self.protocol, self.augment, self.device, self.config = protocol, augment, device, config
        self.debug, self.quiet, self.image_shape, self.out = debug, quiet, image_shape, out

    def _fit(self, X: ArrayLike, targets: np.ndarray, groups: ArrayLike | None, task: str) -> None:
        self._columns = list(map(str, getattr(X, "columns", ())))
        arrays = {"x_train": self._images(X), "y_train": targets}
        if groups is not None:
            arrays["groups_train"] = np.unique(np.asarray(groups), return_inverse=True)[1]
        options: dict[str, Any] = self.get_params()
        del options["image_shape"], options["out"]
        with ExitStack() as cleanup:
            data = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="menndl-")))
            for name, array in arrays.items():
                np.save(data / name, array, allow_pickle=False)
            run = self._new_run() or data / "run"
            self.report_ = commands.fit(data, run, task=task, **options)
            self.model_ = load_model(run, device=self.device)
        self.run_ = run if self.out else None

    def _new_run(self) -> Path | None:
        if not self.out:
            return None
        (parent := Path(self.out).expanduser()).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="run-", dir=parent))

    def _images(self, X: ArrayLike) -> np.ndarray:
        images, columns = np.asarray(X), list(map(str, getattr(X, "columns", ())))
        if columns and self._columns and columns != self._columns:
            if missing := [name for name in self._columns if name not in columns]:
                raise MenndlError(f"X lacks the columns {listing(missing, 5)}, which the training data had.")
            images = images[:, [columns.index(name) for name in self._columns]]
        if images.dtype.hasobject:
            raise MenndlError("X must be an array of numbers, with all images of one size.")
        if images.ndim != 2 or (self.dims == 1 and not self.image_shape):
            return images
        shape = self.image_shape or (math.isqrt(images.shape[1]),) * 2
        if math.prod(shape) != images.shape[1]:
            raise MenndlError(
                f"X has rows of {images.shape[1]} values, which are not images of {shape}. "
                "Set image_shape, or dims=1 for signals."
            )
        return images.reshape(len(images), *shape)


class Classifier(ClassifierMixin, _Search):  # type: ignore[misc]
    """A scikit-learn classifier, of one class or of a 0/1 row of labels. It takes the arguments of `menndl.fit`."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run a search. `groups` keeps each group on one side of the validation split."""
        if type_of_target(y) == "multilabel-indicator":
            self._fit(X, labels := np.asarray(y), groups, "multilabel")
            self.classes_ = np.arange(labels.shape[1])
            return self
        check_classification_targets(labels := column_or_1d(y))
        classes, numbers = np.unique(labels, return_inverse=True)
        self._fit(X, numbers, groups, "classification")
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_proba(self._images(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        decisions = self.model_.predict(self._images(X))
        return decisions if decisions.ndim == 2 else self.classes_[decisions]


class Regressor(RegressorMixin, _Search):  # type: ignore[misc]
    """A scikit-learn regressor, of one target or several. It takes the arguments of `menndl.fit`."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run a search. NaN in `y` is a missing target, and `groups` keeps each group on one side of the split."""
        self._fit(X, np.asarray(y, float), groups, "regression")
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(self._images(X))

    def predict_interval(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Predict the low and the high end of each target's 95% interval."""
        check_is_fitted(self)
        return self.model_.predict_interval(self._images(X))
