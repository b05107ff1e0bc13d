"""Fit the simple model so that no row of its weights is a picture or a spectrum of one example.

A linear model's weights for a class are close to a mean of that class's examples. So it does not learn a class or a
label that only a few distinct examples have, nor from a target so far out that its example would rule the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from menndl.data.dataset import Manifest
from menndl.genome.simple import CONSTANT, Treatment
from menndl.task.classification import Classification
from menndl.training.axes import distinct_examples
from menndl.training.simple_models import SimpleFit, SimpleProblem

FEWEST_EXAMPLES = 5
# A target is left out if it lies this many deviations from the mean, and holds more than its share of the variance.
_OUTLYING_DEVIATIONS = 3


def fit_safely(problem: SimpleProblem, units: np.ndarray, treatments: Sequence[Treatment], seconds: float) -> SimpleFit:
    """Fit what enough examples share. `units` number the problem's examples, with one number for near copies."""
    fit = _fit_classes if problem.task.has_exclusive_classes else _fit_columns
    return fit(problem, units, treatments, seconds)


def has_rare_outputs(data: Manifest) -> bool:
    """Tell, from the labels and the groups alone, whether `fit_safely` may leave something out."""
    targets, task = data.train_targets, data.task
    units = np.arange(len(targets)) if data.groups is None else data.groups
    if task.has_exclusive_classes:
        marks = [targets == each for each in range(task.output_size)]
    elif task.gives_probabilities:
        marks = [column == each for column in targets.T for each in (0, 1)]
    elif any(_outliers(column, np.ones(len(column), bool), units).any() for column in targets.T):
        return True
    else:
        marks = list(~np.isnan(targets.T))
    return any(len(np.unique(units[each])) < FEWEST_EXAMPLES for each in marks)


def _learnt_from(problem: SimpleProblem) -> np.ndarray:
    """Mark the examples that reach the weights. With a single fold, those in it do not."""
    return (problem.folds != 0) | (problem.folds.max() > 0)


def _are_enough(problem: SimpleProblem, units: np.ndarray, marked: np.ndarray) -> bool:
    """Tell whether the marked examples are enough distinct ones to hide each of them in their mean."""
    rows = np.flatnonzero(marked & _learnt_from(problem))
    count = len(np.unique(units[rows]))
    if count >= FEWEST_EXAMPLES or count < 2:
        return count >= FEWEST_EXAMPLES
    values = problem.values[rows, 0].reshape(len(rows), -1).astype(float)
    return distinct_examples(values - values.mean(axis=0), units[rows])[0] >= FEWEST_EXAMPLES


def _constant(problem: SimpleProblem, bias: np.ndarray) -> SimpleFit:
    weight = np.zeros((len(bias), problem.values[0].size), np.float32)
    return SimpleFit(CONSTANT, weight, bias.astype("f4"), np.tile(bias, ((problem.folds >= 0).sum(), 1)).astype("f4"))


def _fit_classes(
    problem: SimpleProblem, units: np.ndarray, treatments: Sequence[Treatment], seconds: float
) -> SimpleFit:
    """Fit without the examples of rare classes. Such a class gets the others' mean logit, less its rarity."""
    targets, classes = problem.targets, problem.task.output_size
    is_common = np.array([_are_enough(problem, units, targets == each) for each in range(classes)])
    if is_common.all():
        return problem.fit(treatments, seconds)
    rows, log_counts = is_common[targets], np.log(np.bincount(targets, minlength=classes).clip(min=1))
    fold_numbers, folds = np.unique(problem.folds[rows], return_inverse=True)
    if is_common.sum() < 2 or len(fold_numbers) < 2:
        return _constant(problem, log_counts)
    fitted = replace(
        problem,
        values=problem.values[rows],
        targets=np.searchsorted(np.flatnonzero(is_common), targets[rows]),
        task=Classification(tuple(range(is_common.sum()))),
        importance=problem.importance[rows],
        folds=folds - (fold_numbers[0] < 0),
    ).fit(treatments, seconds)
    # This takes logits of the common classes to logits of all.
    spread = np.where(is_common, np.eye(classes)[is_common], 1 / is_common.sum()).astype("f4")
    rarity = np.where(is_common, 0, np.minimum(log_counts - log_counts[is_common].mean(), -1)).astype("f4")
    weight, bias, held = spread.T @ fitted.weight, fitted.bias @ spread + rarity, problem.folds >= 0
    held_out = problem.values[held].reshape(held.sum(), -1) @ weight.T + bias
    held_out[rows[held]] = fitted.held_out @ spread + rarity
    return SimpleFit(_named(fitted.name, (~is_common).sum(), problem), weight, bias, held_out.astype("f4"))


def _fit_columns(
    problem: SimpleProblem, units: np.ndarray, treatments: Sequence[Treatment], seconds: float
) -> SimpleFit:
    """Fit labels or numbers. An output that too few examples inform gets no weights, and a constant."""
    targets, learnt = problem.targets.astype(float), _learnt_from(problem)
    is_rare, constants = np.zeros(targets.shape[1], bool), np.zeros(targets.shape[1])
    for output, column in enumerate(targets.T):
        if problem.task.gives_probabilities:
            is_rare[output] = not all(_are_enough(problem, units, column == each) for each in (0, 1))
            constants[output] = math.log(((column[learnt] == 1).sum() + 0.5) / ((column[learnt] == 0).sum() + 0.5))
        else:
            # Numbers are standardised, so the constant is their mean.
            column[_outliers(column, learnt, units)] = np.nan
            is_rare[output] = not _are_enough(problem, units, ~np.isnan(column))
    if is_rare.all():
        return _constant(problem, constants)
    fitted = replace(problem, targets=np.where(is_rare, np.nan, targets).astype(problem.targets.dtype)).fit(
        treatments, seconds
    )
    fitted.weight[is_rare] = 0
    fitted.bias[is_rare] = fitted.held_out[:, is_rare] = constants[is_rare]
    return fitted._replace(name=_named(fitted.name, is_rare.sum(), problem))


def _outliers(column: np.ndarray, learnt: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Mark the examples of the units whose targets would rule the weights, the farthest first."""
    marked = np.zeros(len(column), bool)
    for _ in range(FEWEST_EXAMPLES - 1):
        if not (known := learnt & ~marked & ~np.isnan(column)).any():
            break
        squares = np.square(column[known] - column[known].mean())
        farthest = units[known] == units[known][squares.argmax()]
        is_far = squares.max() > _OUTLYING_DEVIATIONS**2 * squares.mean()
        if not (is_far and squares[farthest].sum() > squares.sum() / FEWEST_EXAMPLES):
            break
        # Of a patient with many ordinary examples, only the far ones go.
        marked[np.flatnonzero(known)[farthest & (squares > squares.max() / 2)]] = True
    return marked


def _named(method: str, rare: int, problem: SimpleProblem) -> str:
    if not rare:
        return method
    noun = problem.task.outputs_noun if rare > 1 else problem.task.output_noun
    return f"{method}, without {rare} {noun} of fewer than {FEWEST_EXAMPLES} distinct examples"
