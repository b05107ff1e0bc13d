"""Run a stored model on input, a batch at a time, and warn of input that is unlike its training data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ensemble.supermodel.paper.selection import Selection
from menndl.data.decoding.formats import Format, scale_to_training
from menndl.data.decoding.stacks import Source, Stack, kept
from menndl.data.notes import decoding_notes, value_doubts
from menndl.data.readers.unlabelled import in_batches
from menndl.data.values import ValueTally
from menndl.errors import MenndlError, printable, warn
from menndl.nn.network import sharing_trunks
from menndl.store.model_file import StoredModel
from menndl.task.answers import Answers
from menndl.task.inputs import readable_shape
from menndl.training.examples import Examples, ImageSource
from menndl.training.familiarity import recording, unfamiliarity


class Batch(NamedTuple):
    """Decoded images, the members' logits for them, and their unfamiliarity, which is NaN if the model has none."""

    pixels: np.ndarray
    logits: np.ndarray
    unfamiliarity: np.ndarray


class Inference:
    def __init__(self, stored: StoredModel, device: str) -> None:
        self.stored, self.device, self._members = stored, torch.device(device), sharing_trunks(stored)
        self.networks = [network.tuned_for(self.device) for network in self._members.networks]
        self._selection = Selection(**stored.selection) if stored.selection else None

    def answers(self, logits: np.ndarray) -> Answers:
        return Answers.of(self.stored.task, logits, self.stored.mixture)

    def run(self, pixels: np.ndarray) -> Batch:
        """Run decoded images of the model's size, with their channels last."""
        images, known = (
            Examples.all_of(ImageSource(pixels, self.stored.preprocessing, self.device)),
            self.stored.familiarity,
        )
        with recording(self._members.nodes[known.member if known else 0], known.nodes if known else ()) as recorded:
            outputs = np.concatenate([images.logits(network) for network in self.networks], axis=1)
        logits = np.stack(np.split(outputs, len(self.stored.members), axis=1))[self._members.places]
        if self._selection:
            logits[0] = self._selection.revise(self.networks[0], logits[0], images.read)
        return Batch(
            pixels,
            logits,
            unfamiliarity(recorded(len(pixels)), known.arrays) if known else np.full(len(pixels), np.nan),
        )

    def batches(self, source: Source) -> Iterator[Batch]:
        """Decode and run a source's usable images. The first batch is empty, so that there always is one."""
        preprocessing, outputs = self.stored.preprocessing, self.stored.task.output_size
        target, tally = Format.of_model(preprocessing), ValueTally(preprocessing)
        yield Batch(
            np.empty((0, *target.size, target.channels)),
            np.empty((len(self.stored.members), 0, outputs), "f4"),
            np.empty(0),
        )
        scale = scale_to_training(source.images, preprocessing) if isinstance(source, Stack) else 1
        if scale != 1:
            warn(f"The input's values are scaled by {scale:.4g}, to the training images' range.")
        for chunk in in_batches(source.chunks(target)):
            tally.add(pixels := chunk if scale == 1 else chunk * np.float32(scale))
            batch = self.run(pixels)
            if not (finite := np.isfinite(batch.logits).all(axis=(0, 2))).all():
                name = source.name(kept(source)[tally.count - len(pixels) + finite.argmin()])
                raise MenndlError(
                    f"The model's output for {name} is not a number. Check the model with `menndl verify`."
                )
            yield batch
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
