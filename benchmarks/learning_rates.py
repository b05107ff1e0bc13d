"""Train one small network from scratch at several learning rates and lengths, on data sets of the suite.

Each line has the log loss on the held-out quarter of the training examples. No test target is read.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss

from benchmarks.suite.datasets import DATASETS
from benchmarks.suite.table import RUNGS, Workshop, with_validation

SETS = ("cifar-shrunk", "plankton-shrunk", "ecg-shrunk", "signs", "strawberries", "gestures")
# The steps end each training long before this.
MOST_SECONDS = 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=SETS)
    parser.add_argument("--steps", nargs="+", type=int, default=[250, 1500])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.5, 1, 2], help="as multiples of the usual rate")
    parser.add_argument("--work", type=Path, default=Path("runs/suite"), help="the suite's folder for data")
    given = parser.parse_args()
    print("set", "examples", "steps", *(f"rate {rate:g}" for rate in given.rates), sep="\t")
    for name in given.sets:
        arrays = with_validation(DATASETS[name], dict(np.load(DATASETS[name].file(given.work))))
        targets = np.concatenate([arrays["y_train"], arrays["y_val"]])
        with tempfile.TemporaryDirectory() as scratch:
            workshop = Workshop(DATASETS[name], arrays, False, Path(scratch, "workshop"))
            recipe = next(each for each in workshop.recipes(RUNGS[0]) if each.name.startswith("scratch plain"))
            for steps in given.steps:
                losses = []
                for rate in given.rates:
                    genome = replace(recipe.genome, training=replace(recipe.genome.training, learning_rate=rate))
                    entry = workshop.train(replace(recipe, genome=genome), MOST_SECONDS, steps)
                    losses.append(log_loss(targets[entry.rows], entry.validation, labels=np.unique(targets)))
                print(name, len(arrays["y_train"]), steps, *(f"{loss:.3f}" for loss in losses), sep="\t", flush=True)


if __name__ == "__main__":
    main()
