"""Measure how closely the simple model's weights resemble single examples of a rare class, in a shared model file."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import menndl
from menndl.store.model_file import read_model

COMMON_CLASSES, EXAMPLES_OF_EACH = 5, 40


def likenesses(images: np.ndarray, labels: np.ndarray, folder: Path) -> tuple[float, float]:
    """Give the greatest correlation of a row of weights with an example of the last class, and of the others."""
    np.savez(folder / "data.npz", x=images, y=labels)
    (config := folder / "brief.toml").write_text("epochs = 0.1\n[space]\nmax_macs = 100_000")
    options = {"config": config, "pretrained": "none", "seed": 0, "debug": True, "quiet": True}
    menndl.search(folder / "data.npz", folder / "run", networks=1, **options)
    menndl.ensemble(folder / "run", network="simple-model", out=folder / "model.h5")
    rows = read_model(folder / "model.h5").members[0].weights["classifier.weight"]
    flat = images.reshape(len(images), -1).astype(float)
    correlations = np.abs(np.corrcoef(rows, flat - flat.mean(axis=0))[: len(rows), len(rows) :]).max(axis=0)
    return correlations[labels == COMMON_CLASSES].max(), correlations[labels < COMMON_CLASSES].max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="MNIST as an .npz file with x_train and y_train")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    digits = dict(np.load(arguments.digits))
    for seed in range(arguments.seeds):
        rng = np.random.default_rng(seed)
        for count in (1, 2, 4, 5, 8, EXAMPLES_OF_EACH):
            labels = np.repeat(np.arange(COMMON_CLASSES + 1), [EXAMPLES_OF_EACH] * COMMON_CLASSES + [count])
            chosen = [rng.choice(np.flatnonzero(digits["y_train"] == each)) for each in labels]
            noise = rng.integers(0, 255, (len(labels), 28, 28), "u1")
            for name, images in (("digits", digits["x_train"][chosen]), ("noise", noise)):
                with tempfile.TemporaryDirectory() as folder:
                    rare, others = likenesses(images, labels, Path(folder))
                rows.append({"images": name, "examples": count, "rare class": rare, "other classes": others})
    print(pd.DataFrame(rows).groupby(["images", "examples"]).mean().round(2).to_string())


if __name__ == "__main__":
    main()
