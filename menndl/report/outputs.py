"""The part of the page for a model of numbers or of several labels: each output's measures and charts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ensemble.combination import spread_of
from menndl.report import charts
from menndl.report.error_analysis import Analysis
from menndl.task.multilabel import MultiLabel
from menndl.task.regression import Regression

_MOST_CHARTED = 12


def outputs_context(analysis: Analysis, task: Regression | MultiLabel) -> dict[str, Any]:
    spread = spread_of(analysis.chosen.logits(analysis.split), analysis.chosen.weights)
    rows = task.metrics_by_output(analysis.predictions, analysis.labels, analysis.summary.cutoffs, spread)
    weakest = sorted(
        (name for name in rows if task.score_name in rows[name]), key=lambda name: rows[name][task.score_name]
    )
    charted = [task.names.index(name) for name in rows if name in weakest[:_MOST_CHARTED]]
    return {"output_rows": rows, "output_charts": list(_charts(analysis, task, spread, charted))}


def _charts(
    analysis: Analysis, task: Regression | MultiLabel, spread: np.ndarray, outputs: list[int]
) -> Iterator[tuple[str, str, str]]:
    """Yield pictures, each with its heading and caption."""
    cutoffs = analysis.summary.cutoffs
    for output in outputs:
        name, known = task.names[output], (~np.isnan(analysis.labels[:, output]), output)
        if isinstance(task, MultiLabel):
            threshold = cutoffs["thresholds"][output] if cutoffs else 0.5
            curve = charts.roc_curve(analysis.labels[known] == 1, analysis.predictions[known], threshold)
            yield curve, f"ROC curve of {name}", f"The label is given from a probability of {threshold:.3g} on."
            continue
        true, predicted = (task.decode(each)[known] for each in (analysis.labels, analysis.predictions))
        margins = (task.margins(spread, cutoffs) * task.scale)[known]
        yield (
            charts.predicted_against_true(true, predicted),
            f"{name}: predicted against true",
            "On the line, it is right.",
        )
        yield (
            charts.residuals(true, predicted, margins),
            f"{name}: residuals",
            "Orange ones lie outside their intervals.",
        )


def describe_error(analysis: Analysis, task: Regression | MultiLabel, row: int) -> str:
    """Say what went most wrong for one example."""
    true, predicted = analysis.labels[row], analysis.predictions[row]
    output = np.nanargmax(task.output_losses(predicted, true))
    name = task.names[output]
    if isinstance(task, MultiLabel):
        return f"{name} is {'present' if true[output] else 'absent'}, with a probability of {predicted[output]:.0%}"
    return f"{name} is {task.decode(true)[output]:.5g}, and was taken for {task.decode(predicted)[output]:.5g}"
