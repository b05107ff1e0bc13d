"""Run frozen trunks: compute their features once for a run, fit heads on them, and try a backbone on a sample."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np

from menndl.data.dataset import Manifest
from menndl.data.decoding.spool import spool
from menndl.data.folds import linked_examples
from menndl.genome.backbones import shared_readouts, trunk_graph
from menndl.genome.genes import Trunk
from menndl.genome.random_filters import has_random_filters
from menndl.genome.transfer import MOST_OUT_OF_FOLD
from menndl.nn.pretrained import feature_network, input_weights
from menndl.nn.random_filters import draw_filters
from menndl.store.backbone_file import Pretrained, backbone_path, read_backbone
from menndl.store.feature_cache import FeatureCache, Part, readout_name
from menndl.store.files import Arrays
from menndl.store.image_cache import map_images
from menndl.store.run import Run
from menndl.store.trial import BackboneScores
from menndl.task.classification import Classification
from menndl.training.examples import Examples
from menndl.training.kernel_head import HeadProblem

# A sample of many classes would hold too few images of each to learn from.
_IMAGES_PER_SAMPLED_CLASS = 6
_SIGNALS_FOR_THRESHOLDS = 32


class OutOfTimeError(Exception):
    pass


class FrozenTrunks:
    """`splits` holds all the labelled images as `train`, and perhaps the `test` images."""

    def __init__(self, run: Run, data: Manifest, splits: Mapping[str, Examples], importance: np.ndarray) -> None:
        self._run, self._data, self._splits = run, data, splits
        self._importance, self._device = importance, splits["train"].source.device

    @cached_property
    def problem(self) -> HeadProblem:
        data, units = self._data, None
        if len(data.train_targets) <= MOST_OUT_OF_FOLD:
            units = linked_examples(map_images(self._run, "train"), data.groups, None)
        # If all the images are one unit, a fit without it would have nothing to learn from.
        units = units if units is not None and units.any() else None
        return HeadProblem(
            data.train_targets, data.task, self._importance, data.validation_indices, units, self._device
        )

    def features(
        self, trunk: Trunk, seed: int, deadline: float | None, pausing: Callable[[], bool]
    ) -> dict[str, np.ndarray] | None:
        """Give a trunk's features for each split, or None if it paused. What was computed until then is kept."""
        stored = FeatureCache(self._run, trunk, self._data)
        readouts = shared_readouts(trunk, self._data.preprocessing.image_shape, len(self._splits["train"]))
        extractor = cache(partial(self._extractor, readouts))

        def compute(part: Part) -> Arrays:
            return extractor()(self._splits[part.split].only(part.rows))

        for part in stored.missing(seed):
            if pausing():
                return None
            if deadline is not None and time.time() > deadline:
                raise OutOfTimeError(f"the time ran out while {trunk.source} computed its features")
            stored.write(part, compute(part))
        return {split: stored.read(split, compute) for split in self._splits}

    def pretrained(self, trunk: Trunk) -> Pretrained:
        return read_backbone(backbone_path(self._run.folder, trunk.source))

    def own_weights(self, trunk: Trunk) -> Arrays:
        """Give the weights of a frozen trunk that are not in a backbone's file."""
        preprocessing = self._data.preprocessing
        if not has_random_filters(trunk):
            return input_weights(preprocessing, self.pretrained(trunk).backbone)
        sample = self._splits["train"].draw(_SIGNALS_FOR_THRESHOLDS, np.random.default_rng(0))
        return draw_filters(trunk_graph(trunk, preprocessing.image_shape), sample.read())

    def try_on_sample(self, trunk: Trunk, images: int) -> BackboneScores:
        """Time a backbone, and score a head on each of its readouts, by leaving out one sampled unit at a time."""
        rows, data = self._sample(images), self._data
        readouts = shared_readouts(trunk, data.preprocessing.image_shape, len(self._splits["train"]))
        extract, sample = self._extractor(readouts), self._splits["train"].only(rows)
        extract(sample.only(slice(1)))
        began = time.perf_counter()
        features = extract(sample)
        seconds = (time.perf_counter() - began) / len(sample)
        task, targets = data.task, sample.targets
        if isinstance(task, Classification):
            classes, targets = np.unique(targets, return_inverse=True)
            task = Classification(tuple(classes.tolist()))
        units = units_among(self._run, data, rows)
        problem = HeadProblem(targets, task, self._importance[rows], rows[:0], units, self._device)
        losses = {}
        for readout in readouts:
            logits = problem.fit(features[readout_name(readout)], 1.0, 0).out_of_fold
            assert logits is not None
            losses[readout] = tuple((problem.importance * task.losses(task.link(logits), targets)).tolist())
        return BackboneScores(trunk, seconds, losses)

    def _sample(self, count: int) -> np.ndarray:
        """Draw training images, the same for every backbone."""
        rng, targets = np.random.default_rng(0), self._data.train_targets
        training = rng.permutation(np.delete(np.arange(len(targets)), self._data.validation_indices))
        if targets.ndim > 1:
            return training[:count]
        in_order_met = targets[training][np.sort(np.unique(targets[training], return_index=True)[1])]
        classes = in_order_met[: max(2, count // _IMAGES_PER_SAMPLED_CLASS)]
        return training[np.isin(targets[training], classes)][:count]

    def _extractor(self, readouts: Sequence[Trunk]) -> Callable[[Examples], Arrays]:
        weights = self.own_weights(trunk := readouts[0])
        if not has_random_filters(trunk):
            weights = {**self.pretrained(trunk).weights, **weights}
        network, widths = feature_network(readouts, weights, self._data.preprocessing.image_shape)
        network.tuned_for(self._device)

        def extract(examples: Examples) -> Arrays:
            parts = np.split(examples.logits(network), np.cumsum(widths)[:-1], axis=1)
            return dict(zip(map(readout_name, readouts), parts, strict=True))

        return extract


def units_among(run: Run, data: Manifest, rows: np.ndarray) -> np.ndarray:
    """Number a sample of the labelled images by their units. If it is all one unit, each image counts as its own."""
    images = map_images(run, "train")
    if len(images) <= MOST_OUT_OF_FOLD:
        units = linked_examples(images, data.groups, None)[rows]
    else:
        sample = spool((images[row] for row in rows), (len(rows), *images.shape[1:]), images.dtype, None)
        units = linked_examples(sample, None if data.groups is None else data.groups[rows], None)
    return units if np.ptp(units) else np.arange(len(rows))
