"""Fit AutoGluon's MultiModalPredictor, with the budget as its `time_limit`. Its start-up comes on top.

Its defaults are for a GPU and for hours, and would take a few steps here. So the backbone, the input size, the batch,
the rates and the length of the schedule are set as a user with only a processor would set them.
"""

from protocol import Problem, read_problem  # isort: skip

import io
import math
import tempfile
from timeit import repeat

import numpy as np
import pandas as pd
import timm
import torch
from autogluon.multimodal import MultiModalPredictor
from PIL import Image

BACKBONE, SIDES, BATCH_SIZE = "convnext_atto.d2_in1k", (64, 96, 128, 160, 224), 16
LEAST_STEPS, MOST_EPOCHS, MOST_VALIDATED, VALIDATIONS = 400, 20, 300, 3
# The share of the time, less a fixed part, that goes to steps and not to decoding, validating and saving.
TRAINING_SHARE, FIXED_SECONDS = 0.85, 5


def frame(images: np.ndarray) -> pd.DataFrame:
    """Put each image into a cell, as the bytes of an uncompressed file."""
    cells = []
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image.squeeze()).save(file, "BMP")
        cells.append(bytearray(file.getvalue()))
    return pd.DataFrame({"image": cells})


def side_and_steps(problem: Problem, most_steps: int) -> tuple[int, int]:
    """Choose the largest input that leaves enough steps, and give the steps that then fit in the time."""
    model = timm.create_model(BACKBONE).to(memory_format=torch.channels_last)

    def affordable_steps(side: int) -> int:
        # The first pass is slower than the rest.
        seconds = min(
            repeat(lambda: model(torch.zeros(BATCH_SIZE, 3, side, side)).sum().backward(), number=1, repeat=3)
        )
        return max(1, int((TRAINING_SHARE * problem.seconds - FIXED_SECONDS) / seconds))

    # A small set ends its epochs early, and the time that is left is better spent on a larger input.
    enough = min(LEAST_STEPS, most_steps)
    side, steps = SIDES[0], affordable_steps(SIDES[0])
    for larger in SIDES[1:]:
        fewer = affordable_steps(larger)
        if fewer < enough or larger > 4 * max(problem.x.shape[1:3]):
            break
        side, steps = larger, fewer
    return side, min(steps, most_steps)


def main() -> None:
    problem = read_problem(__doc__)
    held_out = min(0.2, MOST_VALIDATED / len(problem.y))
    epoch = math.ceil((1 - held_out) * len(problem.y) / BATCH_SIZE)
    side, steps = side_and_steps(problem, MOST_EPOCHS * epoch)
    settings = {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": BACKBONE,
        "model.timm_image.image_size": side,
        # The default crops the middle square, which loses part of what is to be counted or measured.
        "model.timm_image.train_transforms": ["resize_to_square", "random_horizontal_flip"],
        "model.timm_image.val_transforms": ["resize_to_square"],
        # In a few hundred steps, the new head needs a far higher rate than the early stages can bear.
        "optim.lr": 3e-3,
        "optim.lr_decay": 0.4,
        "optim.max_steps": steps,
        "optim.val_check_interval": min(1.0, steps / VALIDATIONS / epoch),
        "env.precision": 32,
        "env.batch_size": BATCH_SIZE,
        "env.per_gpu_batch_size": BATCH_SIZE,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    }
    classes = "multiclass" if problem.y.max() > 1 else "binary"
    with tempfile.TemporaryDirectory(dir=problem.out.parent) as folder:
        predictor = MultiModalPredictor(
            label="label",
            problem_type="regression" if problem.task == "regression" else classes,
            path=f"{folder}/model",
        )
        predictor.fit(
            frame(problem.x).assign(label=problem.y),
            hyperparameters=settings,
            column_types={"image": "image_bytearray"},
            holdout_frac=held_out,
            time_limit=round(problem.seconds),
            seed=problem.seed,
        )
        problem.fitted(f"{BACKBONE} at {side} pixels, for {steps} planned steps")
        problem.answer(predictor.predict(frame(problem.test_x)).to_numpy())


if __name__ == "__main__":
    main()
