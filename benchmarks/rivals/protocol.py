"""How the suite hands a problem to a rival's script, and gets its predictions back."""

import argparse
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

# A script imports this module first, so that its other imports count as its time.
_STARTED = time.time()


@dataclass(frozen=True)
class Problem:
    """The examples, as float32 or 8-bit values with their channels last, and the limits of one run."""

    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    task: str
    dims: int
    seconds: float
    seed: int
    out: Path

    @property
    def deadline(self) -> float:
        """The `time.time` at which the budget is spent, counted from the start of the script."""
        return _STARTED + self.seconds

    def ending_in(self, seconds: float) -> "Problem":
        """Give the same problem with a deadline this far from now."""
        return replace(self, seconds=time.time() + seconds - _STARTED)

    def fitted(self, details: str) -> None:
        """Stop the clock, and say in a few words what was trained."""
        self.out.with_suffix(".json").write_text(json.dumps({"fitted_at": time.time(), "details": details}))

    def answer(self, predictions: np.ndarray) -> None:
        """Store a class, a number or a mask for each test example."""
        np.save(self.out, predictions)


def read_problem(description: str) -> Problem:
    """Read the problem that the command line names. The test targets are never read."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a .npz file that `benchmarks.suite prepare` has written")
    parser.add_argument("out", type=Path, help="the .npy file for the test predictions")
    parser.add_argument("--task", choices=("classification", "regression", "segmentation"), default="classification")
    parser.add_argument("--dims", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    arrays = np.load(given.data)
    x, test_x = arrays["x_train"], arrays["x_test"]
    if x.ndim == given.dims + 1:
        x, test_x = x[..., None], test_x[..., None]
    return Problem(x, arrays["y_train"], test_x, given.task, given.dims, given.seconds, given.seed, given.out)
