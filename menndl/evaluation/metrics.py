"""Compute a model's metrics under many weightings of the examples at once, as a bootstrap needs.

They are scikit-learn's metrics, and the tests hold them to that. Its own functions would take minutes for a thousand
resamples of a hundred classes. `weights` are shaped (examples, weightings), and each metric has a value for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from menndl.task.answers import Answers
from menndl.task.scoring import CALIBRATION_BINS, confidence_bins

Metrics = dict[str, np.ndarray]
_EPSILON = np.finfo(np.float64).eps


@dataclass(frozen=True)
class Measured:
    """`by_output` metrics have a row for each class, label or target. `gaps` are the calibration's, by bin."""

    overall: Metrics
    by_output: Metrics
    gaps: np.ndarray | None = None


def measure(answers: Answers, targets: np.ndarray, weights: np.ndarray) -> Measured:
    """Give NaN for whatever these weights leave undefined, such as the recall of a class without examples."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return {"classification": _classes, "multilabel": _labels, "regression": _numbers}[answers.task.kind](
            answers, targets, weights
        )


def _classes(answers: Answers, targets: np.ndarray, weights: np.ndarray) -> Measured:
    probabilities, right, total = answers.predictions, answers.decisions == targets, weights.sum(axis=0)
    classes = probabilities.shape[1]
    present, called, hits = (
        _sums(rows, classes, values, weights)
        for rows, values in ((targets, 1), (answers.decisions, 1), (targets, right))
    )
    by_class = _of_decisions(present, called, hits, total)
    ranks = [
        _ranking(probabilities[:, each], targets == each, targets != each, total, weights) for each in range(classes)
    ]
    by_class["auc"], by_class["average_precision"] = np.stack(ranks, axis=1)
    confidence, own = probabilities.max(axis=1), probabilities[np.arange(len(targets)), targets]
    gaps = _sums(confidence_bins(confidence), CALIBRATION_BINS, confidence - right, weights) / total
    overall = {"accuracy": hits.sum(axis=0) / total, "balanced_accuracy": _mean(by_class["recall"])}
    overall |= {name: _mean(by_class[name]) for name in ("auc", "average_precision", "f1")}
    overall |= {"log_loss": -np.log(own.clip(_EPSILON, 1 - _EPSILON)) @ weights / total}
    return Measured(overall | {"calibration_error": np.abs(gaps).sum(axis=0)}, by_class, gaps)


def _labels(answers: Answers, targets: np.ndarray, weights: np.ndarray) -> Measured:
    probabilities, known, true = answers.predictions, ~np.isnan(targets), targets == 1
    decided, totals = (answers.decisions == 1) & known, known.T @ weights
    by_label = _of_decisions(true.T @ weights, decided.T @ weights, (true & decided).T @ weights, totals)
    ranks = [
        _ranking(probabilities[:, each], true[:, each], targets[:, each] == 0, total, weights)
        for each, total in enumerate(totals)
    ]
    by_label["auc"], by_label["average_precision"] = np.stack(ranks, axis=1)
    rows, total = np.nonzero(known)[0], totals.sum(axis=0)
    cells = confidence_bins(probabilities[known]), rows
    gaps = csr_array((probabilities[known] - true[known], cells), (CALIBRATION_BINS, len(targets))) @ weights / total
    losses = -np.log(np.where(true, probabilities, 1 - probabilities).clip(_EPSILON, 1 - _EPSILON)) * known
    overall = {"auc": _mean(by_label["auc"]), "accuracy": _mean(((true == decided) & known).T @ weights / totals)}
    overall["balanced_accuracy"] = _mean((by_label["recall"] + by_label["specificity"]) / 2)
    overall |= {name: _mean(by_label[name]) for name in ("average_precision", "f1")}
    overall |= {"log_loss": losses.sum(axis=1) @ weights / total, "calibration_error": np.abs(gaps).sum(axis=0)}
    return Measured(overall, by_label, gaps)


def _numbers(answers: Answers, targets: np.ndarray, weights: np.ndarray) -> Measured:
    known = ~np.isnan(targets)
    totals, errors, centred = known.T @ weights, answers.predictions - targets, targets - answers.task.baseline(targets)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.where(known, values, 0).T @ weights / totals

    squared, variance = mean(np.square(errors)), mean(np.square(centred)) - np.square(mean(centred))
    by_target = {
        "r2": 1 - squared / np.where(variance > 0, variance, np.nan),
        "rmse": np.sqrt(squared),
        "mae": mean(np.abs(errors)),
    }
    by_target["interval_coverage"] = mean(
        np.where(np.isnan(answers.margins), np.nan, np.abs(errors) <= answers.margins)
    )
    by_target["interval_width"] = mean(2 * answers.margins)
    return Measured({name: _mean(values) for name, values in by_target.items()}, by_target)


def _of_decisions(present: np.ndarray, called: np.ndarray, hits: np.ndarray, total: np.ndarray) -> Metrics:
    specificity = 1 - (called - hits) / (total - present)
    return {
        "precision": hits / called,
        "recall": hits / present,
        "specificity": specificity,
        "f1": 2 * hits / (present + called),
    }


def _ranking(
    scores: np.ndarray, positive: np.ndarray, negative: np.ndarray, total: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute the AUC and the average precision. Examples are summed between the scores of the positive ones."""
    if not (positive.any() and negative.any()):
        return np.full((2, weights.shape[1]), np.nan)
    levels = np.unique(scores[positive])
    places = np.searchsorted(levels, scores, "right") - 1
    above = negative & (places >= 0)
    hits, false, tied = (
        _sums(places, len(levels), rows, weights) for rows in (positive, above, above & (scores == levels[places]))
    )
    true_called, false_called = (each[::-1].cumsum(axis=0)[::-1] for each in (hits, false))
    positives = true_called[0]
    auc = 1 - (hits * (false_called - tied / 2)).sum(axis=0) / (positives * (total - positives))
    return np.stack([auc, np.nan_to_num(hits * true_called / (true_called + false_called)).sum(axis=0) / positives])


def _sums(places: np.ndarray, count: int, values: np.ndarray | int, weights: np.ndarray) -> np.ndarray:
    """Add up the examples' weighted values by their places."""
    amounts = np.broadcast_to(values, len(places)).astype(float)
    rows = np.flatnonzero(amounts)
    return csr_array((amounts[rows], (places[rows], rows)), (count, len(places))) @ weights


def _mean(by_output: np.ndarray) -> np.ndarray:
    return np.nansum(by_output, axis=0) / (~np.isnan(by_output)).sum(axis=0)


def side_by_side(parts: Sequence[Mapping[str, np.ndarray]]) -> Metrics:
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}
