"""Make a smaller problem from a .npz file: fewer training images, smaller images, or both."""

import argparse

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--images", type=int, help="training images to keep, drawn with a fixed seed")
    parser.add_argument("--shrink", type=int, default=1, help="the side of the squares of pixels to average")
    arguments = parser.parse_args()
    data, side = dict(np.load(arguments.source)), arguments.shrink
    # Signals become images of one row.
    data |= {name: data[name][:, None] for name in ("x_train", "x_test") if data[name].ndim == 2}
    kept = np.random.default_rng(0).permutation(len(data["y_train"]))[: arguments.images]
    data |= {name: data[name][kept] for name in ("x_train", "y_train")}
    for name in ("x_train", "x_test") if side > 1 else ():
        count, height, width, *channels = data[name].shape
        squares = data[name].reshape(count, height // side, side, width // side, side, *channels)
        data[name] = squares.mean(axis=(2, 4)).round().astype(np.uint8)
    np.savez(arguments.target, **data)


if __name__ == "__main__":
    main()
