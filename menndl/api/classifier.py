"""The search as a scikit-learn classifier."""

import math
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from menndl.api import commands
from menndl.errors import MenndlError
from menndl.model import load_model
from menndl.settings import Augment, Protocol
from menndl.support.units import Duration


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier of images. Flat rows are folded by `image_shape`, or into grey squares.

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
    ) -> None:
        self.pretrained, self.metric = pretrained, metric
        self.time, self.networks, self.workers, self.seed = time, networks, workers, seed
        self.protocol, self.augment, self.device, self.config = protocol, augment, device, config
        self.debug, self.quiet, self.image_shape, self.out = debug, quiet, image_shape, out

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run a search. `groups` keeps each group on one side of the validation split."""
        check_classification_targets(labels := column_or_1d(y))
        classes, numbers = np.unique(labels, return_inverse=True)
        arrays = {"x_train": self._images(X), "y_train": numbers}
        if groups is not None:
            arrays["groups_train"] = np.unique(np.asarray(groups), return_inverse=True)[1]
        options: dict[str, Any] = self.get_params()
        del options["image_shape"], options["out"]
        with ExitStack() as cleanup:
            data = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="menndl-")))
            for name, array in arrays.items():
                np.save(data / name, array, allow_pickle=False)
            run = self._new_run() or data / "run"
            self.report_ = commands.fit(data, run, **options)
            self.model_ = load_model(run, device=self.device)
        self.classes_, self.run_ = classes, run if self.out else None
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_proba(self._images(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[self.model_.predict(self._images(X))]

    def _new_run(self) -> Path | None:
        if not self.out:
            return None
        (parent := Path(self.out).expanduser()).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="run-", dir=parent))

    def _images(self, X: ArrayLike) -> np.ndarray:
        images = np.asarray(X)
        if images.dtype.hasobject:
            raise MenndlError("X must be an array of numbers, with all images of one size.")
        if images.ndim != 2:
            return images
        shape = self.image_shape or (math.isqrt(images.shape[1]),) * 2
        if math.prod(shape) != images.shape[1]:
            raise MenndlError(
                f"X has rows of {images.shape[1]} values, which are not images of {shape}. Set image_shape."
            )
        return images.reshape(len(images), *shape)
