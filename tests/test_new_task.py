"""A task that the package does not know: counts, with a Poisson loss. It is this one class and its table entries."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from sklearn import metrics

import menndl
from menndl.settings import Settings
from menndl.task import TASKS, Task
from menndl.task.metrics import OfNumbers
from menndl.training.losses import EXAMPLE_LOSSES


@dataclass(frozen=True)
class Counts(Task):
    names: tuple[str, ...]
    kind: Literal["counts"] = "counts"
    loss, link_name, measure, score_name = "poisson", "exponential", OfNumbers, "r2"
    fitness_metrics = reported_metrics = ("r2", "mae")
    gives_probabilities = has_exclusive_classes = False

    @classmethod
    def from_labels(cls, labels, names):
        return cls(names)

    def strata(self, targets):
        return np.unique(targets[:, 0], return_inverse=True)[1]

    def link(self, outputs):
        return np.exp(outputs.astype(float))

    def output_losses(self, predictions, targets):
        return predictions - targets * np.log(predictions)

    def suspects(self, predictions, targets):
        return {"label": targets[:, 0], "suggested": predictions[:, 0], "score": np.abs(predictions - targets)[:, 0]}

    def calibrate(self, predictions, temperature):
        return predictions

    def fit_temperature(self, predictions, targets):
        return 1.0

    def fit_cutoffs(self, predictions, targets, spread, units=None):
        return {}


def poisson(logits, targets, label_smoothing=0.0):
    return (logits.exp() - targets * logits).mean(1)


def test_a_task_is_unknown_until_it_is_in_the_table(tmp_path):
    with pytest.raises(menndl.MenndlError, match="Unknown task 'counts'"):
        menndl.fit("digits", tmp_path, task="counts")
    with pytest.raises(ValueError, match="task should be one of classification, regression, multilabel"):
        Settings(task="counts")


def test_a_new_task_trains_ensembles_predicts_and_is_evaluated(tmp_path, monkeypatch):
    # With `debug` the training is in this process. Workers would not see these entries.
    monkeypatch.setitem(TASKS, "counts", Counts)
    monkeypatch.setitem(EXAMPLE_LOSSES, "poisson", poisson)
    rng = np.random.default_rng(0)
    spots = rng.random((600, 8, 8)) < rng.uniform(0, 0.1, (600, 1, 1))
    x, y = (spots + rng.normal(0, 0.05, spots.shape)).astype("f4"), spots.sum(axis=(1, 2))
    np.savez(data := tmp_path / "spots.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    (config := tmp_path / "quick.toml").write_text("epochs = 20\n[space]\nmax_macs = 300_000\n")
    options = {"config": config, "pretrained": "none", "debug": True, "quiet": True, "device": "cpu"}

    menndl.fit(data, run := tmp_path / "run", task="counts", networks=2, seed=0, **options)
    report = menndl.ensemble(run, k=2, out=(file := tmp_path / "both.h5"))
    model = menndl.load_model(file, device="cpu")
    predicted = model.predict(x[500:])[:, 0]

    assert (report.task, model.task, menndl.status(run).task, len(model.members)) == ("counts", "counts", "counts", 2)
    np.testing.assert_allclose(predicted, np.exp(model.member_logits(x[500:])).mean(axis=0)[:, 0], rtol=1e-5)
    assert report.test_score == pytest.approx(metrics.r2_score(y[500:], predicted), abs=1e-4)
    assert report.test_score > 0.7
    np.testing.assert_allclose(menndl.predict(model, x[500:]).value, predicted)
    assert menndl.evaluate(file, data, device="cpu").metrics["r2"].value == pytest.approx(report.test_score, abs=1e-4)
    assert "Each target" in (run / "report.html").read_text()
    with pytest.raises(menndl.MenndlError, match="link to export 'exponential'"):
        menndl.export(file, tmp_path / "counts.pt2")
