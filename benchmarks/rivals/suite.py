"""Write a small data set with its fixed split.  usage: suite.py NAME SOURCE OUT.npz

SOURCE is a checkout from GitHub: ardamavi/Sign-Language-Digits-Dataset for `signs`, CharlesXin/Leaf for `leaves`, and
zae-bayern/elpv-dataset for `solar`.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.model_selection import train_test_split


def write(out: str, files: list[Path], labels: list, mode: str, side: int, train: int) -> None:
    """`train` images for training, stratified, and the rest for testing."""
    x = np.stack(
        [np.asarray(ImageOps.pad(Image.open(file).convert(mode), (side, side), Image.LANCZOS)) for file in files]
    )
    y = np.unique(labels, return_inverse=True)[1]
    a, b = train_test_split(np.arange(len(y)), train_size=train, stratify=y, random_state=0)
    np.savez(out, x_train=x[a], y_train=y[a], x_test=x[b], y_test=y[b])


def signs(source: Path, out: str) -> None:
    files = sorted(source.glob("Dataset/*/*.JPG"))
    write(out, files, [file.parent.name for file in files], "RGB", 100, 400)


def leaves(source: Path, out: str) -> None:
    rows = [line.split(",") for line in (source / "train.csv").read_text().splitlines()[1:]]
    write(out, [source / "images" / f"{row[0]}.jpg" for row in rows], [row[1] for row in rows], "L", 128, 594)


def solar(source: Path, out: str) -> None:
    table = next(source.rglob("labels.csv"))
    rows = [line.split() for line in table.read_text().splitlines()]
    write(out, [table.parent / row[0] for row in rows], [float(row[1]) for row in rows], "L", 128, 1800)


def cifar2k(source: Path, out: str) -> None:
    """`source` is the cifar.npz that to_npz.py writes."""
    whole, rng = np.load(source), np.random.default_rng(0)
    picks = {"train": rng.permutation(50000)[:2000], "test": rng.permutation(10000)[:2000]}
    np.savez(out, **{f"{a}_{split}": whole[f"{a}_{split}"][rows] for split, rows in picks.items() for a in "xy"})


if __name__ == "__main__":
    {"signs": signs, "leaves": leaves, "solar": solar, "cifar2k": cifar2k}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
