"""Write the sets for numbers, several labels, signals and volumes.  usage: task_suite.py NAME SOURCE OUT.npz

SOURCE is a checkout of zae-bayern/elpv-dataset for `solar-grade`, and of Shenggan/BCCD_Dataset for `red-cells`. It is
mnist.npz for `digit-pairs`, the name of a set for `aeon`, and a seed for `solids`.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image


def solar_grade(source: str, out: str) -> None:
    from suite import solar

    solar(Path(source), out)
    data = dict(np.load(out))
    # The four grades are probabilities of a defect.
    np.savez(out, **data | {name: data[name] / 3 for name in ("y_train", "y_test")})


def red_cells(source: str, out: str) -> None:
    root, arrays = Path(source, "BCCD"), {}
    for split, listed in (("train", "trainval"), ("test", "test")):
        names = (root / f"ImageSets/Main/{listed}.txt").read_text().split()
        images = (Image.open(root / f"JPEGImages/{name}.jpg").resize((160, 120), Image.LANCZOS) for name in names)
        cells = (ElementTree.parse(root / f"Annotations/{name}.xml").findall("object[name='RBC']") for name in names)
        arrays |= {f"x_{split}": np.stack(list(images)), f"y_{split}": np.array(list(map(len, cells)), float)}
    np.savez(out, **arrays)


def digit_pairs(source: str, out: str) -> None:
    digits, rng, arrays = np.load(source), np.random.default_rng(0), {}
    for split, count in (("train", 2000), ("test", 1000)):
        picks = rng.permutation(len(digits[f"y_{split}"]))[: 2 * count].reshape(2, count)
        arrays[f"x_{split}"] = np.concatenate(digits[f"x_{split}"][picks], axis=2)
        arrays[f"y_{split}"] = np.eye(10, dtype=int)[digits[f"y_{split}"][picks]].max(axis=0)
    np.savez(out, **arrays)


def aeon(source: str, out: str) -> None:
    from aeon.datasets import load_classification

    (x, y), (test_x, test_y) = (load_classification(source, split) for split in ("train", "test"))
    np.savez(out, x_train=x[:, 0], y_train=y, x_test=test_x[:, 0], y_test=test_y)


def solids(source: str, out: str) -> None:
    """Six kinds of solid, of any size, direction and place, in noisy volumes of 20×28×28."""
    from scipy.spatial.transform import Rotation

    rng, grid = np.random.default_rng(int(source)), np.moveaxis(np.indices((20, 28, 28)), 0, -1) - (9.5, 13.5, 13.5)

    def solid(kind: int) -> np.ndarray:
        points = (grid - rng.uniform(-1, 1, 3) * (2, 5, 5)) @ Rotation.random(rng=rng).as_matrix() / rng.uniform(4.5, 7)
        height, radius, sides = points[..., 0], np.hypot(points[..., 1], points[..., 2]), np.abs(points)
        inside = (
            np.hypot(height, radius) < 1,
            sides.max(axis=-1) < 0.8,
            np.maximum(sides[..., 0], radius) < 0.87,
            sides.sum(axis=-1) < 1.45,
            np.hypot(height, radius - 0.9) < 0.48,
            (height > -0.8) & (radius < 0.68 * (1.3 - height)),
        )[kind]
        return (100 + rng.uniform(40, 70) * inside + rng.normal(0, 20, inside.shape)).clip(0, 255).astype("u1")

    labels = np.arange(1800) % 6
    volumes = np.stack(list(map(solid, labels)))
    np.savez(out, x_train=volumes[:1200], y_train=labels[:1200], x_test=volumes[1200:], y_test=labels[1200:])


if __name__ == "__main__":
    writers = {each.__name__.replace("_", "-"): each for each in (solar_grade, red_cells, digit_pairs, aeon, solids)}
    writers[sys.argv[1]](*sys.argv[2:])
