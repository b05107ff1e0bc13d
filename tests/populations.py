"""Populations whose true scores are known, and networks' stored predictions for samples of them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ensemble.evaluation import evaluate
from ensemble.pool import Entry, Pool
from ensemble.selection import greedy
from menndl.analysis.ensembles import mixture_of
from menndl.analysis.held_out import hold_out
from menndl.data.dataset import Manifest
from menndl.evaluation.scores import Tested, score
from menndl.task.answers import Answers, Mixture
from menndl.task.classification import Classification
from menndl.task.multilabel import MultiLabel
from menndl.task.regression import Regression

GROUP_SIZE, POPULATION, NEW_EXAMPLES = 5, 200_000, 20_000


@dataclass(frozen=True)
class Population:
    """`signal` is how far the networks see the target above their noise, and `rare` the share of the first class.

    The examples of a group share their target, and half of their noise.
    """

    kind: str = "classification"
    signal: float = 1.0
    grouped: bool = False
    outputs: int = 2
    rare: float | None = None

    @property
    def task(self):
        names = tuple(map(str, range(self.outputs)))
        if self.kind == "regression":
            return Regression(names, (0.0,) * self.outputs, (1.0,) * self.outputs, "regression")
        return Classification(names) if self.kind == "classification" else MultiLabel(names, "multilabel")

    def draw(self, count, rng, networks=1, shared=0.5):
        """Give equally good networks' logits, the targets and the groups. The networks have `shared` of their noise."""
        size = GROUP_SIZE if self.grouped else 1
        units, shares = count // size, np.full(self.outputs, 1 / self.outputs)
        if self.rare:
            shares = np.array([self.rare, *[(1 - self.rare) / (self.outputs - 1)] * (self.outputs - 1)])

        def noise(*first):
            own, of_group = (rng.normal(size=(*first, each, self.outputs)) for each in (units * size, units))
            return (own + of_group.repeat(size, axis=-2)) / np.sqrt(2)

        errors = np.sqrt(shared) * noise() + np.sqrt(1 - shared) * noise(networks)
        if self.kind == "regression":
            targets = rng.normal(size=(units, self.outputs)).repeat(size, axis=0)
            logits = (self.signal * targets + errors) * max(self.signal, 0.3) / (1 + self.signal**2)
        elif self.kind == "multilabel":
            targets = (rng.random((units, self.outputs)) < shares).astype("f4").repeat(size, axis=0)
            logits = max(self.signal, 0.3) * (self.signal * (targets - 0.5) + errors) + np.log(shares / (1 - shares))
        else:
            targets = rng.choice(self.outputs, units, p=shares).repeat(size)
            logits = max(self.signal, 0.3) * (self.signal * np.eye(self.outputs)[targets] + errors) + np.log(shares)
        return logits, targets, np.arange(units).repeat(size) if self.grouped else None

    def tested(self, count, rng, networks=1):
        """Draw a sample that has every class, and give each network's answers."""
        while True:
            logits, targets, groups = self.draw(count, rng, networks)
            if self.kind != "classification" or len(set(targets)) == self.outputs:
                return [Tested(Answers.of(self.task, each[None], Mixture()), targets, groups) for each in logits]

    @cache  # noqa: B019
    def truth(self):
        [everyone] = self.tested(POPULATION, np.random.default_rng(1))
        return {name: value[0] for name, value in everyone.answers.measured(everyone.targets).overall.items()}


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def sample_trial(population, count, rng):
    """Say whether each interval of a sample holds the truth, and whether two equal models are called different."""
    found = score(*population.tested(count, rng, networks=2))
    inside = {name: covers(each, population.truth()[name]) for name, each in found.metrics.items()}
    return inside, {name: not covers(each, 0) for name, each in found.difference.items()}


def choice_trial(population, count, rng, networks=12):
    """Choose among equally good networks on one sample, as `fit` does, and then try that model on new examples.

    Give the corrected estimates, the new examples' scores, the share of those in their set or interval, and the
    score that chose the model.
    """
    task, metric = population.task, population.task.fitness_metrics[0]
    while True:
        logits, targets, groups = population.draw(count, rng, networks)
        if task.kind != "classification" or np.bincount(targets, minlength=task.output_size).min():
            break
    entries = tuple(
        Entry(str(number), task.metric(metric)(each, targets), "", str(number), {"validation": each}.__getitem__)
        for number, each in enumerate(logits)
    )

    def choose(pool):
        return greedy(pool, min(8, networks))

    data = Manifest(None, task, targets, None, np.arange(len(targets)), "", "", groups)
    held_out = hold_out(pool := Pool(task, entries, targets, None), data, metric, choose, "softmax")
    report = evaluate(pool, chosen := choose(pool), "softmax", held_out.cutoffs)
    answers, *repeats = held_out.answers(report.temperature)
    estimates = score(Tested(answers, targets, groups, tuple(repeats))).metrics

    fresh, truth, _ = population.draw(NEW_EXAMPLES, rng, len(chosen.members))
    new = Answers.of(task, fresh, mixture_of(report))
    scores = {name: value[0] for name, value in new.measured(truth).overall.items()}
    if task.kind == "classification":
        own = new.predictions[np.arange(len(truth)), truth]
        scores["set"] = np.mean((own >= report.cutoffs["set_threshold"][0]) | (new.decisions == truth))
    return estimates, scores, scores.get("set", scores.get("interval_coverage")), report.validation_score
