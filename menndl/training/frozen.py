"""Run frozen trunks: compute their features once for a run, fit heads on them, and try a backbone on a sample."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from menndl.data.dataset import Manifest
from menndl.genome.backbones import shared_readouts, trunk_graph
from menndl.genome.genes import Trunk
from menndl.genome.random_filters import has_random_filters
from menndl.nn.pretrained import feature_network, input_weights
from menndl.nn.random_filters import draw_filters
from menndl.store.backbone_file import Pretrained, backbone_path, read_backbone
from menndl.store.feature_cache import FeatureCache, Part
from menndl.store.files import Arrays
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
        self._device = splits["train"].source.device
        self.problem = HeadProblem(
            data.train_targets, data.task, importance, data.validation_indices, data.groups, self._device
        )

    def features(
        self, trunk: Trunk, seed: int, deadline: float | None, pausing: Callable[[], bool]
    ) -> dict[str, np.ndarray] | None:
        """Give a trunk's features for each split, or None if it paused. What was computed until then is kept."""
        stored = FeatureCache(self._run, trunk, {name: len(each) for name, each in self._splits.items()})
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
        return {split: stored.read(split, _name(trunk), compute) for split in self._splits}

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
        """Time a backbone, and score a head on each of its readouts, by leaving out one sampled image at a time."""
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
        groups = None if data.groups is None else data.groups[rows]
        problem = HeadProblem(targets, task, self.problem.importance[rows], rows[:0], groups, self._device)
        losses = {}
        for readout in readouts:
            logits = problem.fit(features[_name(readout)], len(rows), 1.0, 0).held_out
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
            return dict(zip(map(_name, readouts), parts, strict=True))

        return extract


def _name(trunk: Trunk) -> str:
    return f"stage{trunk.cut}-grid{trunk.grid}"
