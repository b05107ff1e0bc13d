"""Measure a chosen ensemble. This is the only place that reads test labels."""

from dataclasses import dataclass, field

import numpy as np

from ensemble.combination import COMBINERS
from ensemble.diversity import disagreement_matrix, diversity, pairwise_diversity
from ensemble.pool import Ensemble, Pool, Split


@dataclass(frozen=True)
class NetworkReport:
    id: str
    file: str
    fitness: float
    test_accuracy: float | None


@dataclass(frozen=True)
class EnsembleReport:
    """An ensemble and its scores. Accuracies are 0..1, and None where the data cannot give them.

    The measures from `union_accuracy` to `disagreement` are taken on `measured_on`.
    """

    members: list[str]
    weights: list[float]
    combine: str
    temperature: float
    validation_accuracy: float | None
    test_accuracy: float | None
    measured_on: Split | None
    union_accuracy: float | None
    log_loss: float | None
    calibration_error: float | None
    diversity: float | None
    pairwise_diversity: float | None
    disagreement: list[list[float]] | None
    member_details: list[NetworkReport]
    best_single: NetworkReport
    test_metrics: dict[str, float] = field(default_factory=dict)


def evaluate(pool: Pool, chosen: Ensemble, combine: str) -> EnsembleReport:
    task, splits = pool.task, list[Split](["test", "validation"])
    labels = {split: values for split in splits if (values := pool.targets(split)) is not None}
    logits = {split: chosen.logits(split) for split in labels}
    combined = {split: COMBINERS[combine](task, logits[split], chosen.weights) for split in labels}
    accuracies = {split: task.accuracy(combined[split], labels[split]) for split in labels}
    temperature = task.fit_temperature(combined["validation"], labels["validation"]) if "validation" in labels else 1.0
    measured_on = next(iter(labels), None)
    calibrated = (task.calibrate(combined[measured_on], temperature), labels[measured_on]) if measured_on else None
    decisions = task.decide(logits[measured_on]) if measured_on else None
    matrix = None if decisions is None else disagreement_matrix(decisions)
    best_single, *details = (
        NetworkReport(
            entry.id,
            entry.source,
            entry.fitness,
            task.accuracy(entry.logits("test"), labels["test"]) if "test" in labels else None,
        )
        for entry in (pool.ranking()[0], *chosen.members)
    )
    return EnsembleReport(
        members=[member.id for member in chosen.members],
        weights=list(chosen.weights),
        combine=combine,
        temperature=temperature,
        validation_accuracy=accuracies.get("validation"),
        test_accuracy=accuracies.get("test"),
        measured_on=measured_on,
        union_accuracy=float(np.any(decisions == labels[measured_on], axis=0).mean()) if measured_on else None,
        log_loss=float(task.losses(*calibrated).mean()) if calibrated else None,
        calibration_error=task.calibration_error(*calibrated) if calibrated else None,
        diversity=None if matrix is None else diversity(matrix),
        pairwise_diversity=None if matrix is None else pairwise_diversity(matrix),
        disagreement=None if matrix is None else matrix.tolist(),
        member_details=details,
        best_single=best_single,
        test_metrics=task.metrics(*calibrated) if calibrated and measured_on == "test" else {},
    )
