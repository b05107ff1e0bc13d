"""A stored model, ready to predict."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ensemble.combination import COMBINERS, spread_of
from ensemble.diversity import disagreement_by_image
from menndl.data.decoding.formats import Format, scale_to_training
from menndl.data.decoding.stacks import Source, Stack, kept, left_out
from menndl.data.notes import decoding_notes, value_doubts
from menndl.data.readers.raw import FileFilter
from menndl.data.readers.unlabelled import in_batches, open_input
from menndl.data.values import ValueTally
from menndl.errors import DamagedFileError, MenndlError, look_up, printable, user_errors, warn
from menndl.runtime.slots import one_device
from menndl.store.checksums import file_matches
from menndl.store.model_file import StoredModel, read_model
from menndl.task.inputs import readable_shape
from menndl.task.multilabel import MultiLabel
from menndl.task.regression import Regression


class Model:
    """A loaded model. Its methods take a stack of images with the size and value range of the training data."""

    def __init__(self, stored: StoredModel, device: str) -> None:
        # Imported here so that `import menndl` does not wait for torch.
        import torch

        from ensemble.supermodel.paper.selection import Selection
        from menndl.nn.network import sharing_trunks

        self._stored, self._task, self._device = stored, stored.task, torch.device(device)
        self._combine = look_up(COMBINERS, stored.mixture.combine, "way to combine")
        networks, self._places = sharing_trunks(stored)
        self._networks = [network.tuned_for(self._device) for network in networks]
        self._selection = Selection(**stored.selection) if stored.selection else None
        self.members: list[str] = [member.id for member in stored.members]
        self.classes: np.ndarray = np.array(stored.task.names)
        self.task: str = stored.task.kind

    def __reduce__(self) -> tuple[type["Model"], tuple[StoredModel, str]]:
        """Support pickling, with which scikit-learn copies fitted estimators between processes."""
        return Model, (self._stored, str(self._device))

    def predict(self, images: ArrayLike) -> np.ndarray:
        """Predict each image's class by its own name, its numbers in their own units, or a 0/1 row of labels."""
        decisions = self._decisions(self._predictions(self.member_logits(images)))
        return _squeezed(decisions) if self.task == "regression" else decisions

    def predict_interval(self, images: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Predict the low and the high end of each number's 95% interval. They are NaN if none was calibrated."""
        if self.task != "regression":
            raise MenndlError("Only a model of numbers has intervals. Use predict_proba.")
        _, low, high, _ = self._numbers(self.member_logits(images))
        return _squeezed(low), _squeezed(high)

    def predict_proba(self, images: ArrayLike) -> np.ndarray:
        """Predict calibrated probabilities, shaped (images, classes), in the order of `classes`."""
        if self.task == "regression":
            raise MenndlError("A model of numbers has no probabilities. Use predict or predict_interval.")
        return self._predictions(self.member_logits(images))

    @user_errors()
    def member_logits(self, images: ArrayLike) -> np.ndarray:
        """Compute every member's logits, shaped (members, images, classes)."""
        try:
            array = np.asarray(images)
        except ValueError:
            raise MenndlError(
                "The images differ in size. Give a stack of images of the training data's size."
            ) from None
        source = open_input(array, self._stored.preprocessing)
        logits = np.concatenate([self._no_logits(), *self._logits_in_batches(source)], axis=1)
        if bad := left_out(source):
            raise MenndlError(f"{bad[0].name} {bad[0].why}, as do {len(bad) - 1} more. Fill or remove them.")
        return logits

    def _no_logits(self) -> np.ndarray:
        return np.empty((len(self.members), 0, len(self.classes)), np.float32)

    def _decisions(self, predictions: np.ndarray) -> np.ndarray:
        if isinstance(task := self._task, MultiLabel):
            return task.decide(predictions, self._stored.mixture.cutoffs)
        return task.decode(task.decide(predictions))

    def _numbers(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Give the values, the ends of their intervals and the members' spread, in the user's units."""
        task, mixture = self._task, self._stored.mixture
        assert isinstance(task, Regression)
        values, spread = self._predictions(logits), spread_of(logits, mixture.weights)
        margins = task.margins(spread, mixture.cutoffs)
        return task.decode(values), task.decode(values - margins), task.decode(values + margins), spread * task.scale

    def _columns(self, logits: np.ndarray, with_probabilities: bool) -> dict[str, np.ndarray]:
        task, names = self._task, self._task.names
        if isinstance(task, Regression):
            arrays = dict(zip(("value", "low", "high", "spread"), self._numbers(logits), strict=True))
            endings = [f"_{name}" for name in names] if names[1:] else [""]
            return {key + end: each[:, place] for place, end in enumerate(endings) for key, each in arrays.items()}
        probabilities = self._predictions(logits)
        labels, confidence = self._decisions(probabilities), probabilities.max(axis=1)
        if several := isinstance(task, MultiLabel):
            confidence = np.where(labels, probabilities, 1 - probabilities).min(axis=1)
            labels = np.array([";".join(self.classes[row == 1]) for row in labels], str)
        disagreement = disagreement_by_image(task.decide(task.link(logits)))
        columns = {"label": labels, "confidence": confidence, "disagreement": disagreement}
        shown = names if with_probabilities or several else ()
        return columns | {f"p_{name}": probabilities[:, place] for place, name in enumerate(shown)}

    def _predictions(self, logits: np.ndarray) -> np.ndarray:
        mixture = self._stored.mixture
        return self._task.calibrate(self._combine(self._task, logits, mixture.weights), mixture.temperature)

    def _logits_in_batches(self, source: Source) -> Iterator[np.ndarray]:
        from menndl.training.examples import Examples, ImageSource

        preprocessing = self._stored.preprocessing
        target, tally = Format.of_model(preprocessing), ValueTally(preprocessing)
        scale = scale_to_training(source.images, preprocessing) if isinstance(source, Stack) else 1
        if scale != 1:
            warn(f"The input's values are scaled by {scale:.4g}, to the training images' range.")
        for pixels in in_batches(source.chunks(target)):
            tally.add(batch := pixels if scale == 1 else pixels * np.float32(scale))
            images = Examples.all_of(ImageSource(batch, preprocessing, self._device))
            outputs = np.concatenate([images.logits(network) for network in self._networks], axis=1)
            logits = np.stack(np.split(outputs, len(self.members), axis=1))[self._places]
            if self._selection:
                logits[0] = self._selection.revise(self._networks[0], logits[0], images.read)
            if not (finite := np.isfinite(logits).all(axis=(0, 2))).all():
                name = source.name(kept(source)[tally.count - len(batch) + finite.argmin()])
                raise MenndlError(
                    f"The model's output for {name} is not a number. Check the model with `menndl verify`."
                )
            yield logits
        _say_what_is_doubtful(source, target, tally)


def _say_what_is_doubtful(source: Source, target: Format, tally: ValueTally) -> None:
    positions, size = kept(source), target.size
    lines = [*decoding_notes([source]), *value_doubts(tally, "input", lambda each: source.name(positions[each]))]
    if not tally.training.resized and (
        resized := sum(n for header, n in source.headers().items() if header.size != size)
    ):
        lines.append(
            f"{resized:,} image(s) are resized to {readable_shape(size)}, the size of all the training images."
        )
    lines += [
        f"The input's values {each}, so the predictions are likely wrong. Rescale them." for each in tally.other_scale()
    ]
    for line in lines:
        warn(printable(line))


def _squeezed(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values


def prediction_columns(
    model: Model, images: Path | np.ndarray, files: FileFilter, with_probabilities: bool
) -> tuple[Source, dict[str, np.ndarray]]:
    """Open the input, and give the columns of its usable images' predictions, by their headings."""
    source = open_input(images, model._stored.preprocessing, files)
    batches = [
        model._columns(each, with_probabilities)
        for each in chain([model._no_logits()], model._logits_in_batches(source))
    ]
    return source, {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


def model_path(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    return file / "model.h5" if file.is_dir() else file


@user_errors()
def load_model(path: str | os.PathLike[str], *, device: str = "auto") -> Model:
    """Load a model file, one network's file, or the model in a run's folder. Needs neither the run nor the data."""
    file, chosen = model_path(path), one_device(device)
    stored = read_model(file)
    try:
        return Model(stored, chosen)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        if file_matches(file) is not None:
            raise
        # Without a checksum, damage may show only when the network is built.
        raise DamagedFileError(f"{file} seems to be damaged: {error}", file) from None
