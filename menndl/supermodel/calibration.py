"""Calibrate a Supermodel, with an allowance for the luck of its members on the examples that chose them."""

from collections.abc import Sequence

import numpy as np

from ensemble.combination import mean_prediction
from ensemble.pool import Ensemble, Entry, Pool
from menndl.analysis.ensembles import choice_like
from menndl.analysis.held_out import hold_out
from menndl.store.migrations import manifest_with_copies
from menndl.store.run import Run
from menndl.task.answers import Mixture


def calibrated(run: Run, logits: np.ndarray, positions: np.ndarray, pool: Pool, members: Sequence[Entry]) -> Mixture:
    """Fit the temperature and the cutoffs to the logits for the training examples at these positions.

    Sets and intervals then widen by as much as those of the `members` do when they are chosen without each example.
    """
    data = manifest_with_copies(run)
    task, targets = data.task, data.train_targets[positions]
    temperature = task.fit_temperature(task.link(logits), targets)

    def cutoffs_of(*rounds: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        groups, own = None if data.groups is None else data.groups[rows], data.train_targets[rows]
        fitted = [task.fit_cutoffs(task.calibrate(each, temperature), own, 0 * each, groups) for each in rounds]
        return {name: np.mean([each[name] for each in fitted], axis=0) for name in fitted[0]}

    cutoffs = cutoffs_of(task.link(logits), rows=positions)
    if members and pool.validation_targets is not None and not task.has_thresholds:
        chosen = Ensemble.uniform(list(members))
        held_out = hold_out(
            pool, data, run.read_settings().metric, choice_like(chosen, "top-k", len(members)), "softmax"
        )
        honest = cutoffs_of(*(each.predictions for each in held_out.rounds), rows=held_out.positions)
        lucky = cutoffs_of(
            mean_prediction(task, chosen.logits("validation"), chosen.weights), rows=data.validation_indices
        )
        for name in cutoffs:
            cutoffs[name] *= np.divide(honest[name], lucky[name], out=np.ones_like(lucky[name]), where=lucky[name] > 0)
    return Mixture(temperature=temperature, cutoffs={name: each.tolist() for name, each in cutoffs.items()})
