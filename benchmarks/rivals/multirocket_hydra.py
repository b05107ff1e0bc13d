"""Fit aeon's MultiRocket with Hydra, at its defaults. It takes the time that it needs."""

from protocol import read_problem  # isort: skip

import numpy as np
import torch
from aeon.classification.convolution_based import MultiRocketHydraClassifier


def main() -> None:
    problem = read_problem(__doc__)
    classifier = MultiRocketHydraClassifier(n_jobs=torch.get_num_threads(), random_state=problem.seed)
    classifier.fit(np.moveaxis(problem.x, -1, 1), problem.y)
    problem.fitted("")
    problem.answer(classifier.predict(np.moveaxis(problem.test_x, -1, 1)))


if __name__ == "__main__":
    main()
