"""Change 5% of a set's training labels, and count how many of them `audit` and cleanlab find in the same time.

cleanlab gets out-of-fold probabilities from one well-designed CNN, trained four times. Each method names as many images
as were changed. cleanlab's own list, whose length it chooses, is also compared with as many of the audit's.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.model_selection import StratifiedKFold

import menndl

sys.path.append(str(Path(__file__).with_name("rivals")))
from common import BF16, fit_for, load, residual_cnn

FOLDS, SHARE = 4, 0.05


def out_of_fold(path: Path, seconds: float) -> np.ndarray:
    x, y, _, _ = load(str(path))
    # Large images are brought to a size that the time allows.
    x = torch.nn.functional.avg_pool2d(x, max(1, round(x.shape[2] / 48)))
    probabilities = np.zeros((len(y), int(y.max()) + 1))
    for train, held_out in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(y, y):
        model = residual_cnn(x.shape[1], 16, probabilities.shape[1])
        fit_for(model, x[train], y[train], seconds / FOLDS)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            probabilities[held_out] = (
                torch.cat([model.eval()(each) for each in x[held_out].split(250)]).float().softmax(1)
            )
    return probabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--search", type=float, default=30, help="seconds for the run that the audit starts from")
    parser.add_argument("--audit", type=float, default=90, help="seconds for the audit; cleanlab gets the sum")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    data, rng = dict(np.load(arguments.data)), np.random.default_rng(arguments.seed)
    labels, classes = data["y_train"].astype(int), int(data["y_train"].max()) + 1
    changed = rng.permutation(len(labels))[: round(SHARE * len(labels))]
    labels[changed] = (labels[changed] + rng.integers(1, classes, len(changed))) % classes
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "noisy.npz"),
            **data | {"y_train": labels, "x_test": data["x_test"][:9], "y_test": data["y_test"][:9]},
        )
        began = time.monotonic()
        menndl.search(path, run := Path(folder, "run"), time=arguments.search, seed=arguments.seed, quiet=True)
        ours, middle = menndl.audit(run, time=arguments.audit).input.to_numpy(int), time.monotonic()
        probabilities = out_of_fold(path, arguments.search + arguments.audit)
    print(
        f"{len(changed)} changed. menndl took {middle - began:.0f} s, and cleanlab {time.monotonic() - middle:.0f} s."
    )
    print("audit", np.isin(ours[: len(changed)], changed).sum())
    for method in ("self_confidence", "normalized_margin"):
        ranking = np.argsort(get_label_quality_scores(labels, probabilities, method=method))
        print("cleanlab", method, np.isin(ranking[: len(changed)], changed).sum())
    listed = np.flatnonzero(find_label_issues(labels, probabilities, n_jobs=1))
    found = (np.isin(each, changed).sum() for each in (listed, ours[: len(listed)]))
    print("Of cleanlab's own {}: it has {}, and the audit's first as many have {}.".format(len(listed), *found))


if __name__ == "__main__":
    main()
