"""Score a model's answers, with 95% intervals from a bootstrap that resamples whole groups."""

from dataclasses import dataclass, field, replace

import numpy as np

from menndl.task.answers import Answers
from menndl.task.classification import ClassName
from menndl.task.scoring import COVERAGE

# The work of a bootstrap is held to this many examples × outputs × resamples, within these numbers of resamples.
_WORK, _FEWEST_RESAMPLES, _MOST_RESAMPLES = 10**8, 200, 1000
_WEIGHTS_AT_ONCE, _FEW_GROUPS = 10**7, 20
# These have one bound, and the other metrics lie between 0 and 1.
_ERRORS = ("log_loss", "rmse", "mae", "r2", "interval_width")
_PROPORTIONS = ("precision", "recall", "specificity")


@dataclass(frozen=True)
class Estimate:
    """A value and the ends of its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class, label or target. `count` is the number of examples that have it."""

    name: ClassName
    count: int
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on `count` examples, whose intervals resample `groups` if there are any.

    `baseline` is for always answering the commonest class or the mean. `difference` is this model less another.
    """

    task: str
    count: int
    groups: int | None
    metrics: dict[str, Estimate]
    baseline: dict[str, float]
    per_class: list[ClassScores]
    difference: dict[str, Estimate] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Tested:
    """A model's answers beside the truth, which is given as the answers' decisions are."""

    answers: Answers
    targets: np.ndarray
    groups: np.ndarray | None = None

    def only(self, rows: np.ndarray) -> "Tested":
        return Tested(self.answers.only(rows), self.targets[rows], None if self.groups is None else self.groups[rows])

    def by_guessing(self) -> Answers:
        task, guesses = self.answers.task, self.answers.task.baseline(self.targets)
        return replace(
            self.answers, predictions=guesses, decisions=task.decide(guesses), margins=self.answers.margins * np.nan
        )


def score(tested: Tested, other: Tested | None = None) -> Evaluation:
    """Score the answers, and compare them with an `other` model's for the same examples, in the same resamples."""
    # Imported here so that `import menndl` does not wait for scipy.
    from menndl.evaluation.metrics import measure, side_by_side

    task, targets, count = tested.answers.task, tested.targets, len(tested.targets)
    grouped = tested.groups is not None and len(np.unique(tested.groups)) > 1
    units = (
        np.unique(tested.groups, return_inverse=True)[1] if tested.groups is not None and grouped else np.arange(count)
    )
    unit_count, rng, ones = int(units.max()) + 1, np.random.default_rng(0), np.ones((count, 1))
    resamples = int(np.clip(_WORK / (count * task.output_size), _FEWEST_RESAMPLES, _MOST_RESAMPLES))
    observed, draws, rivals = measure(tested.answers, targets, ones), [], []
    for chunk in np.array_split(np.arange(resamples), min(resamples, 1 + count * resamples // _WEIGHTS_AT_ONCE)):
        drawn = [np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count) for _ in chunk]
        weights = np.stack(drawn, axis=1, dtype=float)[units]
        draws.append(measure(tested.answers, targets, weights))
        rivals += [measure(other.answers, other.targets, weights).overall] if other else []
    overall, by_output = (side_by_side([getattr(each, part) for each in draws]) for part in ("overall", "by_output"))
    tail = _tail(unit_count)

    metrics = {
        name: _estimate(value[0], overall[name], tail, name)
        for name, value in observed.overall.items()
        if np.isfinite(value[0])
    }
    if task.kind == "classification":
        metrics["accuracy"] = _with_wilson(metrics["accuracy"], count)
    if observed.gaps is not None:
        # Resampling only ever adds to this error, so its interval comes from how far the bins' gaps move.
        moves = np.concatenate(
            [np.abs(each.gaps - observed.gaps).sum(axis=0) for each in draws if each.gaps is not None]
        )
        value, reach = metrics["calibration_error"].value, float(np.quantile(moves, 1 - 2 * tail))
        metrics["calibration_error"] = Estimate(value, max(0.0, value - reach), value + reach)

    counts, per_class = _counts(tested), []
    for output, name in enumerate(task.names):
        values = {key: each[output, 0] for key, each in observed.by_output.items() if np.isfinite(each[output, 0])}
        own = {key: _estimate(value, by_output[key][output], tail, key) for key, value in values.items()}
        own |= {key: _with_wilson(own[key], counts[key][output]) for key in _PROPORTIONS if key in own}
        per_class.append(ClassScores(name, int(counts["recall"][output]), own))

    difference = {}
    if other:
        theirs, their_draws = measure(other.answers, other.targets, ones).overall, side_by_side(rivals)
        shared = [name for name in metrics if name != "calibration_error" and np.isfinite(theirs[name][0])]
        difference = {
            name: _estimate(metrics[name].value - theirs[name][0], overall[name] - their_draws[name], tail)
            for name in shared
        }
    guessed = measure(tested.by_guessing(), targets, ones).overall
    baseline = {name: float(guessed[name][0]) for name in metrics if np.isfinite(guessed[name][0])}
    notes = [f"With only {unit_count} {'groups' if grouped else 'examples'}, the intervals may be too narrow."] * (
        unit_count < _FEW_GROUPS
    )
    notes += ["All examples are of one group, so the intervals hold for that group alone."] * (
        tested.groups is not None and not grouped
    )
    return Evaluation(
        task.kind, count, unit_count if grouped else None, metrics, baseline, per_class, difference, notes
    )


def _counts(tested: Tested) -> dict[str, np.ndarray]:
    """Count the examples of which each proportion is taken, for each output."""
    targets, decisions, outputs = tested.targets, tested.answers.decisions, tested.answers.task.output_size
    if targets.ndim == 1:
        present, called = (np.bincount(each, minlength=outputs) for each in (targets, decisions))
        return {"recall": present, "precision": called, "specificity": len(targets) - present}
    known = ~np.isnan(targets)
    present = known if tested.answers.task.kind == "regression" else targets == 1
    return {
        "recall": present.sum(axis=0),
        "precision": ((decisions == 1) & known).sum(axis=0),
        "specificity": (targets == 0).sum(axis=0),
    }


def _tail(units: int) -> float:
    """Give the share of resamples beyond each end. With few units it is less than 2.5% (Hesterberg, 2015)."""
    from scipy.stats import norm, t

    freedom = max(1, units - 1)
    return float(norm.sf(np.sqrt(units / freedom) * t.ppf((1 + COVERAGE) / 2, freedom)))


def _estimate(value: float, draws: np.ndarray, tail: float, name: str = "") -> Estimate:
    """Span the resamples' percentiles, and a normal interval from their spread on the scale that suits this metric.

    Percentiles alone lie too near to a lucky sample's own value, as its errors are both fewer and less varied.
    """
    from scipy.special import expit, logit, ndtri

    if not len(defined := draws[np.isfinite(draws)]):
        return Estimate(float(value), float(value), float(value))
    normal = value + (reach := ndtri(tail) * defined.std() * np.array([1, -1]))
    if name in _ERRORS and (size := 1 - value if name == "r2" else value) > 0:
        normal = 1 - size * np.exp(reach / size) if name == "r2" else size * np.exp(reach / size)
    elif name:
        normal = expit(logit(value) + reach / (value * (1 - value))) if 0 < value < 1 else defined
    ends = [value, *np.quantile(defined, (tail, 1 - tail)), *normal]
    return Estimate(float(value), float(min(ends)), float(max(ends)))


def _with_wilson(estimate: Estimate, count: int) -> Estimate:
    """Widen a proportion's interval to Wilson's. Resampling cannot show a mistake that the sample lacks."""
    from scipy.stats import binomtest

    low, high = binomtest(round(estimate.value * count), int(count)).proportion_ci(COVERAGE, "wilson")
    return Estimate(estimate.value, min(estimate.low, float(low)), max(estimate.high, float(high)))
