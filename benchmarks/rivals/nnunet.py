"""Plan, train and predict with nnU-Net itself. It trains for the budget, and its start-up and planning come on top.

Its shortest trainer takes 250 steps of a batch that fills a GPU, which is beyond these budgets on a processor. So that
trainer's learning rate decays by the clock here, and its batch is two, the least that nnU-Net plans.
"""

from protocol import Problem, read_problem  # isort: skip

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK
import torch

NAME = "Dataset001_Suite"
AUGMENTING_PROCESSES = "nnUNet_n_proc_DA"


def channels_first(image: np.ndarray) -> np.ndarray:
    """Give an image as nnU-Net holds it: channels and three axes, of which a flat image's first has length 1."""
    values = np.moveaxis(image, -1, 0).astype("f4")
    return values if values.ndim == 4 else values[:, None]


def spacing(problem: Problem) -> list[float]:
    """Give the spacing along the three axes. 999 is how nnU-Net marks a flat image."""
    return [1.0 if problem.dims == 3 else 999.0, 1.0, 1.0]


def write_raw(problem: Problem, folder: Path) -> dict:
    """Write the training set in nnU-Net's layout, and return its description."""

    def write(values: np.ndarray, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values if problem.dims == 3 else values[0]), file)

    for number, (image, mask) in enumerate(zip(problem.x, problem.y, strict=True)):
        for channel, values in enumerate(channels_first(image)):
            write(values, folder / f"imagesTr/case{number}_{channel:04}.mha")
        write(channels_first(mask[..., None])[0].astype("u1"), folder / f"labelsTr/case{number}.mha")
    description = {
        "channel_names": {str(channel): "zscore" for channel in range(problem.x.shape[-1])},
        "labels": {"background": 0} | {f"class{label}": label for label in range(1, int(problem.y.max()) + 1)},
        "numTraining": len(problem.x),
        "file_ending": ".mha",
    }
    (folder / "dataset.json").write_text(json.dumps(description))
    return description


def fit_and_predict(problem: Problem, folder: Path) -> None:
    # nnU-Net reads its folders from the environment.
    os.environ.update({f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")})
    os.environ[AUGMENTING_PROCESSES] = str(torch.get_num_threads())
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.variants.training_length.nnUNetTrainer_Xepochs import nnUNetTrainer_1epoch

    cpu, cores = torch.device("cpu"), torch.get_num_threads()
    configuration = "3d_fullres" if problem.dims == 3 else "2d"
    description = write_raw(problem, folder / "raw" / NAME)
    planning.extract_fingerprints([1], num_processes=cores)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=[configuration], num_processes=[cores])
    plans = json.loads((folder / "preprocessed" / NAME / "nnUNetPlans.json").read_text())
    plans["configurations"][configuration]["batch_size"] = 2
    # Augmenting in other processes would gain nothing, since training has every core.
    os.environ[AUGMENTING_PROCESSES] = "0"
    trainer = nnUNetTrainer_1epoch(plans | {"continue_training": False}, configuration, "all", description, cpu)
    trainer.on_train_start()
    trainer.network.train()
    started, steps = time.time(), 0
    while (progress := (time.time() - started) / problem.seconds) < 1:
        # Its schedule counts epochs, of which this trainer has one.
        trainer.lr_scheduler.step(progress)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    problem.fitted(f"{configuration} for {steps} steps")

    trainer.set_deep_supervision_enabled(False)
    # Mirroring would take four to eight passes, which is longer than the training.
    predictor = nnUNetPredictor(use_mirroring=False, perform_everything_on_device=False, device=cpu, allow_tqdm=False)
    weights = [trainer.network.state_dict()]
    plans_manager, settings = trainer.plans_manager, trainer.configuration_manager
    predictor.manual_initialization(trainer.network, plans_manager, settings, weights, description, "", None)
    masks = [
        predictor.predict_single_npy_array(channels_first(image), {"spacing": spacing(problem)})
        for image in problem.test_x
    ]
    problem.answer(np.reshape(masks, problem.test_x.shape[:-1]))


def main() -> None:
    problem = read_problem(__doc__)
    torch.manual_seed(problem.seed)
    np.random.seed(problem.seed)
    with tempfile.TemporaryDirectory(dir=problem.out.parent) as folder:
        fit_and_predict(problem, Path(folder))


if __name__ == "__main__":
    main()
