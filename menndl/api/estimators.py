"""The search as scikit-learn estimators."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from menndl.api.arguments import SearchArguments
from menndl.api.commands import fit_as_requested
from menndl.data.readers.memory import InMemory, headings_of
from menndl.model import load_model
from menndl.settings import Augment, Protocol
from menndl.support.units import Duration
from menndl.task.classification import Classification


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

    def _fit(self, X: ArrayLike, y: ArrayLike, targets: np.ndarray, groups: ArrayLike | None, task: str) -> None:
        """Fit on `targets`, which are the user's `y` as an array of numbers or of text."""
        data = InMemory(X, targets, headings_of(y), groups, self.image_shape)
        options: dict[str, Any] = self.get_params()
        del options["image_shape"], options["out"]
        with tempfile.TemporaryDirectory(prefix="menndl-") as scratch:
            run = self._new_run() or Path(scratch, "run")
            request = SearchArguments(scratch, run, task=task, **options).parsed()
            self.report_ = fit_as_requested(replace(request, data=data), self.quiet)
            self.model_ = load_model(run, device=self.device)
        self.run_ = run if self.out else None

    def _new_run(self) -> Path | None:
        if not self.out:
            return None
        (parent := Path(self.out).expanduser()).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="run-", dir=parent))


class Classifier(ClassifierMixin, _Search):  # type: ignore[misc]
    """A scikit-learn classifier, of one class or of a 0/1 row of labels. It takes the arguments of `menndl.fit`."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run a search. `groups` keeps each group on one side of the validation split."""
        if type_of_target(y) == "multilabel-indicator":
            self._fit(X, y, labels := np.asarray(y), groups, "multilabel")
            self.classes_ = np.arange(labels.shape[1])
            self._outputs = self.classes_
            return self
        check_classification_targets(labels := column_or_1d(y))
        classes = np.unique(labels)
        self._fit(X, y, _as_stored(labels), groups, "classification")
        self.classes_ = classes
        # scikit-learn sorts "10" before "2", and the model does not.
        self._outputs = Classification(tuple(self.model_.classes.tolist())).encode(_as_stored(classes))
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_proba(X)[:, self._outputs]

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        if self.model_.task == "multilabel":
            return self.model_.predict(X)
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


def _as_stored(labels: np.ndarray) -> np.ndarray:
    """Convert class labels to the text or the whole numbers by which a model file names them."""
    return labels.astype(str if labels.dtype.kind in "OSU" else np.int64)


class Regressor(RegressorMixin, _Search):  # type: ignore[misc]
    """A scikit-learn regressor, of one target or several. It takes the arguments of `menndl.fit`."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run a search. NaN in `y` is a missing target, and `groups` keeps each group on one side of the split."""
        self._fit(X, y, np.asarray(y, float), groups, "regression")
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(X)

    def predict_interval(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Predict the low and the high end of each target's 95% interval."""
        check_is_fitted(self)
        return self.model_.predict_interval(X)
