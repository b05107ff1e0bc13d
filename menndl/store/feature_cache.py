"""What a frozen trunk makes of a run's images, in parts that workers compute between them, once."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from menndl.data.dataset import Manifest
from menndl.errors import DamagedFileError, MenndlError, needing_room
from menndl.genome.genes import Trunk
from menndl.genome.random_filters import has_random_filters
from menndl.store.backbone_file import file_name_for
from menndl.store.files import Arrays, reading_hdf5, writing_hdf5
from menndl.store.run import Run

_FEWEST_IMAGES_IN_A_PART, _MOST_PARTS = 32, 128


@dataclass(frozen=True)
class Part:
    split: str
    rows: slice
    path: Path


class FeatureCache:
    """The features of a frozen trunk, stored with the other readouts of its backbone at its input size."""

    def __init__(self, run: Run, trunk: Trunk, data: Manifest) -> None:
        # Released runs drew other thresholds for their filters, so their features must not be found.
        draw = "-2" if has_random_filters(trunk) else ""
        self._folder = run.features / f"{file_name_for(trunk.source)}-{trunk.side}{draw}"
        self._name, counts = readout_name(trunk), {"train": len(data.train_targets), "test": data.test_images}
        size = max(_FEWEST_IMAGES_IN_A_PART, math.ceil(sum(counts.values()) / _MOST_PARTS))
        self._parts = [
            Part(split, slice(start, start + size), self._folder / f"{split}-{start}.h5")
            for split, count in counts.items()
            for start in range(0, count, size)
        ]

    def missing(self, seed: int) -> Iterator[Part]:
        """Yield the parts that no other worker has begun, and then those that are still not there.

        Nobody waits for anybody, so a worker that has died holds up no other.
        """
        with needing_room(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for part in self._parts:
            if not part.path.exists() and _claim(part):
                yield part
        yield from (part for part in Random(seed).sample(self._parts, len(self._parts)) if not part.path.exists())

    def write(self, part: Part, features: Arrays) -> None:
        with writing_hdf5(part.path) as file:
            file.update(features)
        part.path.with_suffix(".begun").unlink(missing_ok=True)

    def read(self, split: str, compute: Callable[[Part], Arrays]) -> np.ndarray:
        """Read a whole split's features. A damaged part is computed again."""

        def of(part: Part) -> np.ndarray:
            with suppress(DamagedFileError):
                return self._read(part)
            self.write(part, features := compute(part))
            return features[self._name]

        return np.concatenate([of(part) for part in self._parts if part.split == split])

    def of_labelled(self) -> np.ndarray | None:
        """Read the labelled images' features if they are all there and sound. It writes nothing."""
        with suppress(MenndlError):
            return np.concatenate([self._read(part) for part in self._parts if part.split == "train"])
        return None

    def _read(self, part: Part) -> np.ndarray:
        with reading_hdf5(part.path, "file of features") as file:
            return file[self._name][:]


def readout_name(trunk: Trunk) -> str:
    return f"stage{trunk.cut}-grid{trunk.grid}"


def _claim(part: Part) -> bool:
    with needing_room(part.path), suppress(FileExistsError):
        part.path.with_suffix(".begun").touch(exist_ok=False)
        return True
    return False
