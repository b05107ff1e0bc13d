"""Fit scientific data sets as they are downloaded, and compare each model with a linear one on the same test set.

The linear model gets the run's own decoded examples, and chooses its penalty by leave-one-out on the training set.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from machine import processor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score

import menndl

PENALTIES = np.logspace(-10, 8, 37)


def hippocampus(folder: Path, scratch: Path) -> tuple[Path, dict[str, Any]]:
    """List each scan of `images/` with the volume of its mask in `labels/`."""
    import nibabel

    masks: dict[Path, Any] = {
        scan.resolve(): nibabel.load(mask)
        for scan in sorted(folder.glob("images/*.nii.gz"))
        if (mask := folder / "labels" / scan.name).exists()
    }
    volumes = [(mask.get_fdata() > 0).sum() * np.prod(mask.header.get_zooms()) for mask in masks.values()]
    pd.DataFrame({"file": list(masks), "volume": volumes}).to_csv(table := scratch / "volumes.csv", index=False)
    return table, {}


SETS = {
    "hippocampus": hippocampus,
    "corn": lambda path, scratch: (path, {"array": "m5spec"}),
    "xrays": lambda path, scratch: (path, {"label_column": "projection"}),
}


def linear_score(run: Path) -> float:
    train, test = (np.load(run / f"cache/{split}.npy") for split in ("train", "test"))
    train, test = (each.reshape(len(each), -1).astype(float) for each in (train, test))
    with h5py.File(run / "data.h5") as data:
        known, truth = data["labels/train"][:], data["labels/test"][:]
    if known.ndim == 1:
        model = RidgeClassifierCV(PENALTIES, class_weight="balanced").fit(train, known)
        return balanced_accuracy_score(truth, model.predict(test))
    return r2_score(truth, RidgeCV(PENALTIES, alpha_per_target=True).fit(train, known).predict(test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("download", type=Path)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            data, flags = SETS[arguments.name](arguments.download, Path(folder))
            run = Path(folder, "run")
            report = menndl.fit(data, run, time=arguments.seconds, test_share=0.2, seed=seed, quiet=True, **flags)
            metric = "r2" if report.task == "regression" else "balanced_accuracy"
            # The linear model is scored on the whole test set.
            own = report.test_metrics_with_copies or report.test_metrics
            scores = f"menndl {own[metric]:.3f}, linear {linear_score(run):.3f}"
            print(f"{processor()}, {arguments.name}, seed {seed}, test {metric}: {scores}", flush=True)


if __name__ == "__main__":
    main()
