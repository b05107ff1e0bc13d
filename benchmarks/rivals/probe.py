"""Fit a linear model to the frozen features of DINOv2-small, at the largest size that the time allows.

If even the smallest size is too slow for all the training images, it uses those that it has reached.
"""

from protocol import read_problem  # isort: skip

import time

import numpy as np
import torch
from common import BF16
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timed_training import imagenet_inputs
from transformers import AutoModel

SIDES, BATCH_SIZE = (56, 84, 112, 168, 224), 32
# The rest of the time is for the linear model.
FEATURES_SHARE = 0.85


def main() -> None:
    problem = read_problem(__doc__)
    backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    backbone.to(torch.bfloat16 if BF16 else torch.float32)

    @torch.no_grad()
    def features(images: np.ndarray, side: int) -> np.ndarray:
        tokens = backbone(pixel_values=imagenet_inputs(images, [side, side])).last_hidden_state.float()
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1).numpy()

    # The first pass is slower than the rest.
    for _ in range(2):
        started = time.time()
        features(problem.x[:BATCH_SIZE], SIDES[0])
    at_smallest = (time.time() - started) * len(problem.x) / BATCH_SIZE
    available = FEATURES_SHARE * (problem.deadline - time.time())
    side = max((each for each in SIDES if at_smallest * (each / SIDES[0]) ** 2 <= available), default=SIDES[0])
    stop, order = time.time() + available, np.random.default_rng(problem.seed).permutation(len(problem.x))
    batches = []
    for start in range(0, len(order), BATCH_SIZE):
        batches.append(features(problem.x[order[start : start + BATCH_SIZE]], side))
        if time.time() > stop:
            break
    known = np.concatenate(batches)
    head = RidgeCV(np.logspace(0, 5, 11)) if problem.task == "regression" else LogisticRegression(C=0.1, max_iter=200)
    model = make_pipeline(StandardScaler(), head).fit(known, problem.y[order[: len(known)]])
    problem.fitted(f"{len(known)} images at {side} pixels")
    starts = range(0, len(problem.test_x), BATCH_SIZE)
    tested = np.concatenate([features(problem.test_x[start : start + BATCH_SIZE], side) for start in starts])
    problem.answer(model.predict(tested))


if __name__ == "__main__":
    main()
