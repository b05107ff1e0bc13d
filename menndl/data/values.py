"""Measure the training images' values, and notice other images whose values are on another scale."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from menndl.task.inputs import Preprocessing

_VALUES_FOR_STATISTICS, _VALUES_TALLIED_AT_ONCE = 16_000_000, 1_000_000
# A value marks missing data if its gap to the rest is this many times their range. Real peaks are mostly upwards.
_GAP_BELOW, _GAP_ABOVE, _GAP_FROM_FEW_LEVELS, _FEW_LEVELS = 20, 1000, 1e6, 16
_CUSTOMARY_MARKS, _MOST_MARKS, _HUGE = (-999, -9999, -32767, -32768, -99999), 3, 1e15
# In the training images' standard deviations.
_FAR_OUT, _LARGEST_SHIFT, _LARGEST_SPREAD, _SMALLEST_SPREAD = 1000, 6, 8, 0.1
_MOST_OUTSIDE = 0.05


def measure_values(images: np.ndarray, canonical: np.ndarray) -> Preprocessing:
    """Measure each channel, on a sample that does not depend on the images' order, with no-data values clipped."""
    sample = images[canonical[: max(1, _VALUES_FOR_STATISTICS // images[0].size)]]
    channels = np.ascontiguousarray(sample.reshape(-1, images.shape[-1]).T, dtype=np.float64)
    low, high = extremes = float(channels.min()), float(channels.max())
    if images.dtype.itemsize > 1 and images.dtype != np.uint16:
        low, high = _without_marks(np.unique(sample).astype(np.float64))
    clip = None if (low, high) == extremes else (2 * low - high, 2 * high - low)
    if clip:
        channels.clip(*clip, out=channels)
    std = channels.std(axis=1)
    return Preprocessing(
        (images.shape[-1], *images.shape[1:-1]),
        tuple(channels.mean(axis=1).tolist()),
        tuple(np.where(std > 0, std, 1).tolist()),
        images.dtype.name,
        value_range=(low, high),
        clip=clip,
    )


def _without_marks(levels: np.ndarray) -> tuple[float, float]:
    """Give the range of some sorted, distinct values, without those that mark missing data."""
    ordinary = levels[np.abs(levels) < _HUGE]
    # Resizing blends a huge mark with its neighbours, into many values.
    if len(ordinary) > 1 and np.abs(levels).max() > _GAP_FROM_FEW_LEVELS * np.median(np.abs(levels)):
        levels = ordinary
    for above in range(_MOST_MARKS, -1, -1):
        for below in range(_MOST_MARKS, -1, -1):
            if len(rest := levels[below : len(levels) - above]) < 2:
                continue
            width, few = rest[-1] - rest[0], _GAP_FROM_FEW_LEVELS * (len(rest) < _FEW_LEVELS)
            least_below = 1 if below and levels[below - 1] in _CUSTOMARY_MARKS else max(_GAP_BELOW, few)
            if (not below or rest[0] - levels[below - 1] > least_below * width) and (
                not above or levels[-above] - rest[-1] > max(_GAP_ABOVE, few) * width
            ):
                return float(rest[0]), float(rest[-1])
    return float(levels[0]), float(levels[-1])


@dataclass
class ValueTally:
    """Follow images that come in batches, and compare their values with the training images'.

    `blank` and `extreme` are the positions of images that have one colour, and that have values far out of range.
    """

    training: Preprocessing
    blank: list[int] = field(default_factory=list)
    extreme: list[int] = field(default_factory=list)
    count: int = 0
    _low: float = np.inf
    _high: float = -np.inf
    _sums: np.ndarray = field(default_factory=lambda: np.zeros(4))

    def add(self, images: np.ndarray) -> None:
        mean, std = np.array(self.training.mean), np.array(self.training.std)
        rows = images.reshape(len(images), -1)
        lows, highs = rows.min(axis=1).astype(float), rows.max(axis=1).astype(float)
        floor, ceiling = self.training.clip or ((mean - _FAR_OUT * std).min(), (mean + _FAR_OUT * std).max())
        extreme, channels = (lows < floor) | (highs > ceiling), images.shape[-1]
        blank = (rows[:, channels:] == rows[:, :-channels]).all(axis=1)
        self.extreme += (self.count + np.flatnonzero(extreme)).tolist()
        self.blank += (self.count + np.flatnonzero(blank)).tolist()
        self.count += len(images)
        # A few wild images are named on their own, and say nothing of the scale.
        typical = np.flatnonzero(~extreme) if extreme.mean() < 0.5 else np.arange(len(images))
        self._low, self._high = min(self._low, lows[typical].min()), max(self._high, highs[typical].max())
        values = images[typical[:: 1 + images.size // _VALUES_TALLIED_AT_ONCE]].astype(float)
        values = values.clip(*self.training.clip) if self.training.clip else values
        low, high = self.training.clip or self.training.value_range or (-np.inf, np.inf)
        outside = (values < low - (high - low) / 4) | (values > high + (high - low) / 4)
        scores = (values - mean) / std
        self._sums += (scores.size, scores.sum(), np.square(scores).sum(), outside.sum())

    def other_scale(self) -> Iterator[str]:
        """Describe the two ranges, if the images seem not to be on the training images' scale."""
        if not self.count:
            return
        shift, squares, outside = self._sums[1:] / self._sums[0]
        spread = max(0, squares - shift**2) ** 0.5
        faint = spread < _SMALLEST_SPREAD and len(self.blank) < self.count
        if abs(shift) > _LARGEST_SHIFT or spread > _LARGEST_SPREAD or outside > _MOST_OUTSIDE or faint:
            known, mean, std = self.training.value_range, np.mean(self.training.mean), np.mean(self.training.std)
            theirs = f"lie in {known[0]:g}..{known[1]:g}" if known else f"are about {mean:.3g} ± {std:.3g}"
            yield f"lie in {self._low:g}..{self._high:g}, but the training images' {theirs}"
