"""What a user should know about data that is usable."""

import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np

from menndl.data.dataset import Description
from menndl.data.decoding.files import Header
from menndl.data.decoding.formats import Format
from menndl.errors import listing
from menndl.task.classification import ClassName

_STRONG_IMBALANCE = 10
_MISSING_MARKS = {"na", "n/a", "nan", "null", "?", "-"}


def format_notes(headers: Counter[Header], target: Format) -> Iterator[str]:
    if resized := sum(count for header, count in headers.items() if header[:2] != (target.height, target.width)):
        yield f"{resized:,} training image(s) are resized to {target.height}×{target.width}; see --size."
    if len(types := sorted({header.dtype.name for header in headers})) > 1 and target.white:
        yield f"The images mix {' and '.join(types)}. Each type's full brightness is taken as {target.white:g}."


def class_notes(description: Description, duplicates: int) -> Iterator[str]:
    names, counts = description.task.class_names, np.bincount(description.train_targets)
    if unscored := sorted(set(range(len(names))) - set(description.validation_targets.tolist())):
        yield f"These classes have no validation image: {listing([names[each] for each in unscored])}."
    if counts.max() >= _STRONG_IMBALANCE * counts.min():
        yield (
            f"Classes have from {counts.min():,} to {counts.max():,} images. "
            'If the rare ones matter as much, set metric = "balanced_accuracy" in a --config file.'
        )
    folded = Counter(map(_folded, names))
    if alike := [repr(name) for name in names if folded[_folded(name)] > 1]:
        yield f"These are separate classes, though their names are nearly the same: {listing(alike)}."
    if blank := [repr(name) for name in names if _folded(name) in _MISSING_MARKS]:
        yield f"These count as classes; if they mean that a label is missing, empty those cells: {listing(blank)}."
    if description.groups is not None:
        yield f"Each of the {description.groups.max() + 1:,} groups stays on one side of the validation split."
    if duplicates:
        yield f"{duplicates:,} test image(s) are also training images, which flatters the test accuracy."


def _folded(name: ClassName) -> str:
    return unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".")
