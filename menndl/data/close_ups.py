"""Check pairs of images that show one small object, whose thumbnails agree whenever the objects lie at one place."""

import numpy as np

from menndl.data.details import (
    SMALLEST_SIDE,
    THUMBNAIL_SIDE,
    TURNS,
    averaging,
    batches,
    distance_at_rank,
    of_length_one,
    room_to_stand_out,
)

# An object is where the detail has this share of its peak. It is alone if that box holds this share of the detail's
# energy, and small if its sides are at most this share of the image's.
_OBJECT_LEVEL, _LEAST_ENERGY_IN_OBJECT, _LARGEST_OBJECT = 0.25, 0.7, 0.75
# The sides of close-ups grow by this factor, so that few sizes need a sample of their own.
_CLOSE_UP_STEP = 1.5
# The background begins this many cells from the object, beyond its halo. It is evidence if this many of its cells have
# detail, and a pair is within this share of the distance to the others there.
_HALO, _FEWEST_BACKGROUND_CELLS, _SHARE_IN_BACKGROUND = 5, 100, 0.6


class CloseUps:
    """Compare small objects at the images' own resolution. `sampled` are the positions of a sample of the others."""

    def __init__(
        self, stacks: list[np.ndarray], details: np.ndarray, turns: np.ndarray | None, sampled: np.ndarray
    ) -> None:
        self._stacks, self._details, self._turns, self._sampled = stacks, details, turns, sampled
        self._size = np.array(stacks[0].shape[1:3])
        self._cells = np.minimum(self._size, THUMBNAIL_SIDE)
        self._common = of_length_one(np.median(details[sampled], axis=0, keepdims=True).astype(np.float32))
        self._centres: dict[int, np.ndarray] = {}
        self._samples: dict[int, np.ndarray] = {}

    def confirm(self, pairs: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Mark the pairs that are not of a small object, or are within their share of the distance to the others."""
        confirmed = np.ones(len(pairs), bool)
        sides = np.concatenate([self._sides(rows) for rows in batches(pairs[:, 0])])
        for rows in batches(np.flatnonzero(sides)):
            sides[rows[self._share_a_background(pairs[rows])]] = 0
        for side in np.unique(sides[sides > 0]).tolist():
            for rows in batches(np.flatnonzero(sides == side)):
                first, second = (self._views(each, pairs[rows, 0], side) for each in pairs[rows].T)
                others = distance_at_rank(first @ self._sample(side).T)
                distances = 1 - np.einsum("ij,ij->i", first, second)
                confirmed[rows] = distances < shares[rows] * room_to_stand_out(others) * others
        return confirmed

    def _share_a_background(self, pairs: np.ndarray) -> np.ndarray:
        """Mark the pairs whose noise or texture away from the object is the same, unlike that of other images."""
        # Imported here so that `status` does not wait for it.
        from scipy.ndimage import maximum_filter

        near = maximum_filter(self._boxes(pairs[:, 0]), (1, 2 * _HALO + 1, 2 * _HALO + 1))
        away = ~near.reshape(len(pairs), self._details.shape[1])
        first, second = (of_length_one(self._details[each].astype(np.float32) * away) for each in pairs.T)
        sample = self._details[self._sampled].astype(np.float32)
        lengths = np.sqrt(away.astype(np.float32) @ np.square(sample).T).clip(min=1)
        others = distance_at_rank(first @ sample.T / lengths)
        is_near = 1 - np.einsum("ij,ij->i", first, second) < _SHARE_IN_BACKGROUND * others * room_to_stand_out(others)
        return is_near & (np.count_nonzero(first, axis=1) >= _FEWEST_BACKGROUND_CELLS)

    def _boxes(self, positions: np.ndarray) -> np.ndarray:
        """Mark the cells of each thumbnail that lie in the box around its object."""
        details = self._details[positions].astype(np.float32)
        boxes = _object_boxes(details.reshape(-1, *self._cells))
        # The object may lie on a background that most images have, as with a fixed camera.
        own = (details - (details @ self._common.T) * self._common).reshape(boxes.shape)
        return np.where(_are_small(boxes)[:, None, None], boxes, _object_boxes(own))

    def _sides(self, positions: np.ndarray) -> np.ndarray:
        """Give the side in pixels of each image's close-up, or 0 if it is not of one small object."""
        boxes = self._boxes(positions)
        longest = (_spans(boxes) * self._size).max(axis=1).clip(min=SMALLEST_SIDE)
        sides = np.ceil(_CLOSE_UP_STEP ** np.ceil(np.log(longest) / np.log(_CLOSE_UP_STEP))).astype(int)
        return np.where(_are_small(boxes), sides, 0)

    def _image(self, position: int) -> np.ndarray:
        """View an image as its detail was taken: as it is, or upright."""
        train = self._stacks[0]
        image = train[position] if position < len(train) else self._stacks[-1][position - len(train)]
        image = np.moveaxis(np.asarray(image), -1, 0)
        for turn, is_taken in zip(TURNS, () if self._turns is None else self._turns[position], strict=False):
            image = turn(image) if is_taken else image
        return image

    def _centre(self, position: int) -> np.ndarray:
        """Find the pixel at the centre of an image's object."""
        if position not in self._centres:
            cells = np.argwhere(self._boxes(np.array([position]))[0])
            start = (cells.min(axis=0) - 1).clip(min=0) * self._size // self._cells
            end = (cells.max(axis=0) + 2) * self._size // self._cells
            grey = self._image(position)[:, start[0] : end[0], start[1] : end[1]].sum(axis=0, dtype=float)
            background = np.median(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
            weights = np.square(grey - background) + np.finfo(float).tiny
            middle = [np.average(np.arange(len(each)), weights=each) for each in (weights.sum(1), weights.sum(0))]
            self._centres[position] = start + np.rint(middle).astype(int)
        return self._centres[position]

    def _views(self, positions: np.ndarray, around: np.ndarray, side: int) -> np.ndarray:
        """Give the close-up of each image, at the place of the object of another. Edges are repeated."""
        shrink, views = averaging(side), []
        for position, other in zip(positions.tolist(), around.tolist(), strict=True):
            places = (self._centre(other)[:, None] + np.arange(side) - side // 2).clip(0, self._size[:, None] - 1)
            grey = self._image(position)[:, places[0][:, None], places[1]].sum(axis=0, dtype=float)
            views.append((shrink @ (grey - grey.mean()) @ shrink.T).ravel())
        return of_length_one(np.stack(views))

    def _sample(self, side: int) -> np.ndarray:
        if side not in self._samples:
            self._samples[side] = self._views(self._sampled, self._sampled, side)
        return self._samples[side]


def _object_boxes(details: np.ndarray) -> np.ndarray:
    """Mark the box around each thumbnail's strong detail, or every cell if much of the detail lies outside that."""
    strong = np.abs(details) >= _OBJECT_LEVEL * np.abs(details).max(axis=(1, 2), keepdims=True)
    rows, columns = (_from_first_to_last(strong.any(axis=axis)) for axis in (2, 1))
    boxes, energy = rows[:, :, None] & columns[:, None, :], np.square(details)
    is_alone = (energy * boxes).sum(axis=(1, 2)) >= _LEAST_ENERGY_IN_OBJECT * energy.sum(axis=(1, 2))
    return boxes | ~is_alone[:, None, None]


def _spans(boxes: np.ndarray) -> np.ndarray:
    """Give each box's height and width, as shares of the image's."""
    return np.stack([boxes.any(axis=2).mean(axis=1), boxes.any(axis=1).mean(axis=1)], axis=1)


def _are_small(boxes: np.ndarray) -> np.ndarray:
    return _spans(boxes).max(axis=1) <= _LARGEST_OBJECT


def _from_first_to_last(marks: np.ndarray) -> np.ndarray:
    """Mark, in each row, everything between its first mark and its last."""
    return np.logical_or.accumulate(marks, axis=1) & np.logical_or.accumulate(marks[:, ::-1], axis=1)[:, ::-1]
