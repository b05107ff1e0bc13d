"""Write the .npz files that benchmarks outside the suite read, from the suite's downloads, with their true labels."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.suite.datasets import DATASETS, read_arrays

FILES = {
    "cifar": DATASETS["cifar"],
    "cifar2k": replace(DATASETS["cifar"], train=2000, test=2000),
    "fashion": replace(DATASETS["fashion"], train=60_000, test=10_000),
    "solar": replace(DATASETS["solar"], train=1800, test=824),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.to_npz", description=__doc__)
    parser.add_argument("downloads", type=Path, help="the folder that holds each download under its own name")
    parser.add_argument("names", nargs="+", choices=FILES, help="the files to write into the current folder")
    given = parser.parse_args()
    for name in given.names:
        np.savez(f"{name}.npz", **read_arrays(FILES[name], given.downloads))


if __name__ == "__main__":
    main()
