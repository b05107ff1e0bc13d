"""Rank the training images by how likely their labels are wrong, from networks that have not trained on them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ensemble.combination import mean_prediction
from ensemble.pool import Pool
from menndl.data.dataset import Manifest
from menndl.data.folds import deal_out, linked_examples
from menndl.errors import MenndlError
from menndl.genome.cnn import CnnFamily
from menndl.genome.genes import Genome
from menndl.genome.space import Problem
from menndl.store.data_file import read_manifest, read_names
from menndl.store.history import best_genomes, load_history
from menndl.store.image_cache import map_images, require_sound_cache
from menndl.store.network_file import was_flipped
from menndl.store.pooling import load_pool
from menndl.store.run import Run
from menndl.task import Task
from menndl.task.answers import in_own_units, joined_names
from menndl.training.examples import Examples
from menndl.training.losses import supervised_loss
from menndl.training.trainer import DivergedError, Trainer
from menndl.training.trials import TrialRunner

_FOLDS, _HEADS = 4, 4
# A network that trains for longer learns the wrong labels too, and passes them on to images like them.
_EPOCHS, _FEWEST_STEPS, _MOST_ROUNDS = 6, 300, 4
_SMALLEST_SHARE, _SHARES_OF_HEADS = 0.25, np.linspace(0, 1, 11)


def audit(run: Run, seconds: float, device: str, say: Callable[[str], None]) -> pd.DataFrame:
    """Give a row for each training image, likeliest first. The frame's index is the image's position in the run."""
    deadline, pool, data = time.time() + seconds, load_pool([run]), read_manifest(run)
    require_sound_cache(run, data)
    task, targets = data.task, data.train_targets
    sources = [
        _calibrated(task, each, targets) for each in (*_heads(pool), _cross_validated(run, pool, deadline, device, say))
    ]
    mixes = (share * sources[0] + (1 - share) * sources[-1] for share in _SHARES_OF_HEADS)
    frame = _suspects(data, min(mixes, key=lambda each: task.losses(each, targets).mean()))
    frame.insert(0, "input", read_names(run, "train", range(len(frame))))
    return frame.sort_values("score", ascending=False, kind="stable")


def _calibrated(task: Task, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return task.calibrate(predictions, task.fit_temperature(predictions, targets))


def _heads(pool: Pool) -> Iterator[np.ndarray]:
    """Average the out-of-fold predictions that the best heads on frozen trunks have stored, if there are any."""
    if heads := sorted((each for each in pool.entries if each.out_of_fold), key=lambda each: each.loss or 0)[:_HEADS]:
        yield mean_prediction(pool.task, np.stack([each.logits("out_of_fold") for each in heads]), [1.0] * len(heads))


def _cross_validated(run: Run, pool: Pool, deadline: float, device: str, say: Callable[[str], None]) -> np.ndarray:
    """Train on three folds of four and predict the fourth, in turn. With time to spare, repeat with other folds."""
    runner = TrialRunner(run, torch.device(device))
    data, labelled = runner.data, Examples.all_of(runner.split(0)[0].source, runner.data.train_targets)
    units, strata = (
        linked_examples(map_images(run, "train"), data.groups, run.folder),
        data.task.strata(data.train_targets),
    )
    genome, steps, seconds_per_image = _affordable(runner, run, pool, (deadline - time.time()) / _FOLDS)
    scoring = seconds_per_image * len(labelled) / 2
    rounds = int(
        np.clip(
            (deadline - time.time()) / (_FOLDS * steps * genome.training.batch_size * seconds_per_image + scoring),
            1,
            _MOST_ROUNDS,
        )
    )
    say(f"Training {rounds * _FOLDS} networks, each without a quarter of the images.")
    total, seen = np.zeros((len(labelled), data.task.output_size)), np.zeros((len(labelled), 1))
    for number in range(rounds * _FOLDS):
        turn, fold = divmod(number, _FOLDS)
        keys = np.random.default_rng(turn).permutation(len(labelled))
        held_out = deal_out(strata, units, keys, np.full(_FOLDS, 1 / _FOLDS)) == fold
        if not held_out.any():
            continue
        if held_out.all():
            raise MenndlError(
                "All the images are of one group, so none can be judged by a network that has not seen it."
            )
        training = labelled.only(~held_out)
        network = runner.fresh_network(genome, number, training)
        trainer = Trainer(network, training, genome.training, supervised_loss(data.task, genome.training), number)
        try:
            trainer.train(steps, max(0.0, (deadline - time.time()) / (rounds * _FOLDS - number) - scoring / _FOLDS))
        except DivergedError as error:
            raise MenndlError(
                f"Training diverged: {error}. Extend the search, so that it finds a steadier network."
            ) from None
        total[held_out] += data.task.link(labelled.only(held_out).logits(network))
        seen[held_out] += 1
    return total / seen


def _affordable(runner: TrialRunner, run: Run, pool: Pool, seconds: float) -> tuple[Genome, int, float]:
    """Take the run's best genome from scratch, made smaller if one training would not fit these seconds.

    Also give the steps of a training, and the seconds that each image in them takes.
    """
    data = runner.data
    problem = Problem(data.preprocessing.image_shape, data.task.output_size, run.read_settings().searched_space())
    family = CnnFamily(problem, len(data.train_targets))
    genome = next(iter(best_genomes(run, 1)), family.reference())
    batch_size = genome.training.batch_size
    steps = max(_FEWEST_STEPS, _EPOCHS * len(data.train_targets) * (_FOLDS - 1) // _FOLDS // batch_size)
    speed, own = (
        runner.measure_speed(family.scale(genome, problem.cost(genome).macs / 4, False), genome, 0.2),
        problem.cost(genome).macs,
    )
    if (
        macs := max(speed.macs(seconds / (steps * batch_size)), _SMALLEST_SHARE * problem.cost(family.reference()).macs)
    ) < own:
        genome = family.scale(genome, macs, False)
    pretrained = {each.id for each, success in load_history(run, skim=True).trained_in_outline() if success.pretrained}
    flip = any(
        was_flipped(Path(each.source)) for each in [each for each in pool.ranking() if each.id not in pretrained][:1]
    )
    # Only what the search has shown to be harmless, and nothing that would dwell on the wrong labels.
    shift = 0.0 if runner.checks_shifts else genome.training.shift
    training = replace(genome.training, flip=flip, flip_vertical=False, quarter_turns=False, shift=shift, focus=False)
    return replace(genome, training=training), steps, speed.seconds(problem.cost(genome).macs)


def _suspects(data: Manifest, predictions: np.ndarray) -> pd.DataFrame:
    """Score each label from 0 to 1, or each number by its error in root mean squares of all the errors."""
    task, targets, names = data.task, data.train_targets, np.array(data.task.names)
    if task.kind == "classification":
        own, suggested = predictions[np.arange(len(targets)), targets], task.decide(predictions)
        return pd.DataFrame({"label": names[targets], "suggested": names[suggested], "score": 1 - own})
    errors = np.nan_to_num(np.abs(predictions - targets))
    if task.kind == "multilabel":
        given, suggested = (joined_names(names, each) for each in (targets, task.decide(predictions)))
        return pd.DataFrame({"label": given, "suggested": suggested, "score": errors.max(axis=1)})
    errors /= np.sqrt(np.nanmean(np.square(predictions - targets), axis=0)).clip(min=1e-12)
    worst = np.arange(len(targets)), errors.argmax(axis=1)
    given, suggested = (in_own_units(task, each)[worst] for each in (targets, predictions))
    return pd.DataFrame({"label": given, "suggested": suggested, "score": errors[worst], "target": names[worst[1]]})
