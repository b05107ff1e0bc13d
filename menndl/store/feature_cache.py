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
from menndl.store.backbone_file import file_name_for
from menndl.store.files import Arrays, reading_hdf5, writing_hdf5
from menndl.store.run import Run

_FEWEST_IMAGES_IN_A_PART, _MOST_PARTS = 32, 128


@dataclass(frozen=True)
class Part:
    """Some rows of a split. A network's stored logits come from those that are `scored`."""

    split: str
    rows: np.ndarray
    scored: bool
    path: Path


class FeatureCache:
    """The features of a frozen trunk, stored with the other readouts of its backbone at its input size.

    The parts to be scored come first, and the rest in random order, so that a head can learn from an unfinished pass.
    """

    def __init__(self, run: Run, trunk: Trunk, data: Manifest, with_test_set: bool = True) -> None:
        self._folder = run.features / f"{file_name_for(trunk.source)}-{trunk.side}-shuffled"
        self._name, labelled = readout_name(trunk), np.arange(len(data.train_targets))
        size = max(_FEWEST_IMAGES_IN_A_PART, math.ceil((len(labelled) + data.test_images) / _MOST_PARTS))
        sets = {
            "test": np.arange(data.test_images if with_test_set else 0),
            "validation": data.validation_indices,
            "training": np.random.default_rng(0).permutation(np.delete(labelled, data.validation_indices)),
        }
        self.parts = [
            Part(
                "test" if name == "test" else "train",
                rows[start : start + size],
                name != "training",
                self._folder / f"{name}-{start}.h5",
            )
            for name, rows in sets.items()
            for start in range(0, len(rows), size)
        ]

    def missing(self, seed: int) -> Iterator[Part]:
        """Yield the parts that no other worker has begun, and then those that are still not there.

        Nobody waits for anybody, so a worker that has died holds up no other.
        """
        with needing_room(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        for part in self.parts:
            if not part.path.exists() and _claim(part):
                yield part
        shuffled = sorted(Random(seed).sample(self.parts, len(self.parts)), key=lambda part: not part.scored)
        yield from (part for part in shuffled if not part.path.exists())

    def write(self, part: Part, features: Arrays) -> None:
        with writing_hdf5(part.path) as file:
            file.update(features)
        part.path.with_suffix(".begun").unlink(missing_ok=True)

    def read(self, split: str, compute: Callable[[Part], Arrays]) -> tuple[np.ndarray, np.ndarray]:
        """Give the rows of a split that have features, in order, and those. A damaged part is computed again."""

        def of(part: Part) -> np.ndarray:
            with suppress(DamagedFileError):
                return self._read(part)
            self.write(part, features := compute(part))
            return features[self._name]

        return _in_order([part for part in self.parts if part.split == split and part.path.exists()], of)

    def of_labelled(self) -> np.ndarray | None:
        """Read the labelled images' features if they are all there and sound. It writes nothing."""
        with suppress(MenndlError):
            return _in_order([part for part in self.parts if part.split == "train"], self._read)[1]
        return None

    def _read(self, part: Part) -> np.ndarray:
        with reading_hdf5(part.path, "file of features") as file:
            return file[self._name][:]


def readout_name(trunk: Trunk) -> str:
    return f"stage{trunk.cut}-grid{trunk.grid}" + "-every-stage" * trunk.every_stage


def _in_order(parts: list[Part], read: Callable[[Part], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(rows := np.concatenate([part.rows for part in parts]))
    return rows[order], np.concatenate([read(part) for part in parts])[order]


def _claim(part: Part) -> bool:
    with needing_room(part.path), suppress(FileExistsError):
        part.path.with_suffix(".begun").touch(exist_ok=False)
        return True
    return False
