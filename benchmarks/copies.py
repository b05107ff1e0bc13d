"""Measure how often different small objects are taken for near copies, and how many real copies are found."""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from small_objects import CHANGES, linked_share, scenes, shape, source

COPIES = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="MNIST as an .npz file with x_train")
    parser.add_argument("--train", type=int, default=2000)
    parser.add_argument("--test", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    count, digits, rows = arguments.train + arguments.test, np.load(arguments.digits)["x_train"], []
    kinds = {
        "shapes, 64": (64, lambda rng: [shape(rng, 3) for _ in range(count)]),
        "shapes, 128": (128, lambda rng: [shape(rng, 6) for _ in range(count)]),
        "spots, 96": (96, lambda rng: [source(rng, 5) for _ in range(count)]),
        "digits, 224": (224, lambda rng: 0.8 * digits[rng.permutation(len(digits))[:count]]),
    }
    for (name, (side, draw)), centred, noise in product(kinds.items(), (False, True), (0, 2)):
        rng = np.random.default_rng([arguments.seed, len(rows)])
        train, test = np.split(scenes(draw(rng), side, rng, centred, noise), [arguments.train])
        row = {"objects": name, "centred": centred, "noise": noise, "false in 1,000": 1000 * linked_share(train, test)}
        for change, copy in CHANGES.items():
            row[f"{change} found, %"] = 100 * linked_share(train, np.stack(list(map(copy, train[:COPIES]))))
        rows.append(row)
    table = pd.DataFrame(rows)
    print(table.round(1).to_string(index=False), table.iloc[:, 3:].mean().round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
