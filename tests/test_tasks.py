"""One suite over every task and every number of spatial axes, from the data to an exported model."""

import json
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import stored
from sklearn import metrics
from sklearn.base import clone
from typer.testing import CliRunner

import menndl
from menndl.cli.app import app
from menndl.genome.genes import SIMPLE
from menndl.store.network_file import read_logits

SHAPES = {1: (32,), 2: (10, 12), 3: (3, 8, 10)}
# Each list covers every task and every number of axes once.
PT2_CASES = [("regression", 2), ("multilabel", 3), ("classification", 1)]
ONNX_CASES = [("regression", 1), ("multilabel", 2), ("classification", 3)]
GOOD = {"regression": 0.7, "multilabel": 0.9, "classification": 0.9}
SETTINGS = "epochs = 5\n[space]\nmax_macs = 900_000\n"


def problem(task, dims, count=640, seed=0):
    """Noise with a bright stripe and a dark one across its last axis. Their strengths are what is predicted."""
    rng = np.random.default_rng(seed)
    strengths = rng.random((count, 2)) if task == "regression" else rng.integers(2, size=(count, 2))
    x = rng.normal(0, 0.15, (count, *SHAPES[dims])).astype("f4")
    for example, (bright, dark), place in zip(x, strengths, rng.integers(3, size=count), strict=True):
        example[..., place : place + 2] += 2 * bright
        example[..., place + 5 : place + 7] -= 2 * dark
    if task == "regression":
        return x, strengths * (0.01, 50) + (1e6, -20)
    return x, strengths if task == "multilabel" else np.array(["none", "dark", "bright", "both"])[strengths @ (2, 1)]


@pytest.fixture(scope="module", params=PT2_CASES + ONNX_CASES, ids=lambda case: f"{case[0]}-{case[1]}d")
def case(request, shared):
    task, dims = request.param
    x, y = problem(task, dims)

    def options(folder):
        return {"config": folder / "quick.toml", "debug": True, "quiet": True, "device": "cpu", "dims": dims}

    def make(folder):
        train = y[:500].copy()
        if task == "regression":
            train[::7, 1] = np.nan
        names = {"target_names": ["bright", "=dark"]} if y.ndim == 2 else {}
        np.savez(folder / "data.npz", x_train=x[:500], y_train=train, x_test=x[500:], y_test=y[500:], **names)
        (folder / "quick.toml").write_text(SETTINGS)
        return menndl.fit(folder / "data.npz", folder / "run", networks=2, seed=0, **options(folder))

    make.__name__ = f"{task}{dims}"
    folder, report = shared(make)
    paths = {"data": folder / "data.npz", "run": folder / "run"}
    return SimpleNamespace(task=task, dims=dims, x=x[500:], y=y[500:], report=report, options=options(folder), **paths)


def score_of(model, case):
    if case.task == "multilabel":
        return metrics.roc_auc_score(case.y, model.predict_proba(case.x))
    return (metrics.r2_score if case.task == "regression" else metrics.accuracy_score)(case.y, model.predict(case.x))


def test_the_model_is_good_and_its_report_agrees_with_scikit_learn(case):
    model, report = menndl.load_model(case.run), case.report
    assert (report.task, model.task, menndl.status(case.run).task) == (case.task,) * 3
    assert score_of(model, case) == pytest.approx(report.test_score, abs=1e-4)
    assert report.test_score > GOOD[case.task]
    assert (
        (report.test_accuracy is None)
        == (menndl.status(case.run).best.validation_accuracy is None)
        == (case.y.ndim == 2)
    )
    predicted = model.predict(case.x)
    if case.task == "regression":
        low, high = model.predict_interval(case.x)
        expected = {
            "rmse": metrics.root_mean_squared_error(case.y, predicted),
            "mae": metrics.mean_absolute_error(case.y, predicted),
            "interval_coverage": ((low <= case.y) & (case.y <= high)).mean(),
        }
        assert expected["interval_coverage"] > 0.85
    elif case.task == "multilabel":
        expected = {
            "f1": metrics.f1_score(case.y, predicted, average="macro"),
            "accuracy": (predicted == case.y).mean(),
        }
    else:
        expected = {"balanced_accuracy": metrics.balanced_accuracy_score(case.y, predicted)}
    assert {name: report.test_metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    json.dumps(asdict(report), allow_nan=False)


def test_kernels_extend_along_every_axis_of_the_input_and_no_other(case):
    from_scratch = next(each for each in stored(case.run).values() if json.loads(each["genome"])["family"] == "cnn")
    network = menndl.load_model(from_scratch["path"])._inference.networks[0]
    kernels = {tuple(each.shape[2:]) for name, each in network.named_parameters() if each.ndim > 2}
    assert {sum(side > 1 for side in kernel) for kernel in kernels} - {0} == {case.dims}


def test_every_command_prints_and_the_page_has_the_tasks_charts(case, tmp_path):
    found = menndl.inspect(case.data, dims=case.dims)
    assert (found.task, found.shape, found.train + found.validation) == (case.task, [1, *SHAPES[case.dims]], 500)
    word = {"regression": "R²", "multilabel": "mean AUC", "classification": "%"}[case.task]
    for line in (["status"], ["ensemble"], ["study", "--out", tmp_path]):
        assert (
            word.lower()
            in CliRunner().invoke(app, [*map(str, line), str(case.run)], catch_exceptions=False).stdout.lower()
        )
    assert "bright" in CliRunner().invoke(app, ["inspect", str(case.data), "--dims", str(case.dims)]).stdout
    chart = {"regression": "=dark: residuals", "multilabel": "ROC curves", "classification": "Confusion"}
    assert chart[case.task] in (case.run / "report.html").read_text(encoding="utf-8")
    assert menndl.verify(case.run).damaged == []


def test_a_run_extends_retrains_and_pools(case, tmp_path):
    run, options = shutil.copytree(case.run, tmp_path / "run"), case.options | {"dims": None}
    assert menndl.search(case.data, run, networks=3, **options).trained == 3
    # Five epochs leave about one training in five underfitted, so a single copy would be down to its seed.
    menndl.retrain(run, copies=3, debug=True, quiet=True, device="cpu")
    assert menndl.ensemble(run, method="top1x").test_score > GOOD[case.task] - 0.1
    pooled = menndl.ensemble([case.run, run], k=3, combine="logits", out=tmp_path / "pooled.h5")
    assert score_of(menndl.load_model(tmp_path / "pooled.h5"), case) == pytest.approx(pooled.test_score, abs=1e-4)
    with pytest.raises(menndl.MenndlError, match="task = "):
        menndl.search(case.data, run, task="multilabel" if case.task != "multilabel" else "regression", **options)


def test_a_supermodel_is_by_default_the_runs_model_as_one_network(case, tmp_path):
    shutil.copytree(case.run, run := tmp_path / "run")
    report = menndl.ensemble(run, k=2, out=run / "model.h5")
    whole = menndl.supermodel(run, tmp_path / "one.h5", quiet=True, device="cpu")
    model, one = menndl.load_model(run), menndl.load_model(tmp_path / "one.h5")
    assert whole.members == model.members and len(one.members) == 1
    assert whole.test_score == pytest.approx(report.test_score, abs=1e-4) == whole.ensemble.test_score
    answer = "predict" if case.task == "regression" else "predict_proba"
    np.testing.assert_allclose(getattr(one, answer)(case.x), getattr(model, answer)(case.x), rtol=1e-3, atol=1e-3)


def test_a_supermodel_is_the_members_mean_and_can_be_compressed(case, tmp_path):
    out, flags = tmp_path / "merged.h5", {"k": 2, "tau": 0, "quiet": True, "device": "cpu"}
    whole = menndl.supermodel(case.run, out, **flags)
    files = {name: each["path"] for name, each in stored(case.run).items()} | {SIMPLE: case.run / f"{SIMPLE}.h5"}
    logits = np.mean([read_logits(files[name], "test") for name in whole.members], axis=0)
    np.testing.assert_allclose(menndl.load_model(out).member_logits(case.x)[0], logits, atol=1e-3)
    small = menndl.supermodel(case.run, out, max_macs=round(0.7 * whole.macs), epochs=2, **flags)
    assert small.macs <= 0.7 * whole.macs
    assert score_of(menndl.load_model(out), case) == pytest.approx(small.test_score, abs=1e-4)
    assert small.test_score > GOOD[case.task] - 0.1
    if case.task != "classification":
        with pytest.raises(menndl.MenndlError, match="need one class"):
            menndl.supermodel(case.run, out, selection="static", **flags)


def test_the_table_of_predictions_and_the_exported_model_agree_with_the_model(case, tmp_path):
    model = menndl.load_model(case.run)
    for _ in range(2):
        menndl.predict(model, case.data, out=tmp_path / "new.csv", probabilities=True)
    table = pd.read_csv(tmp_path / "new.csv", keep_default_na=False)
    if case.task == "regression":
        expected = [model.predict(case.x), *model.predict_interval(case.x)]
        for name, values in zip(("value", "low", "high"), expected, strict=True):
            np.testing.assert_allclose(table[[f"{name}_bright", f"{name}_=dark"]], values, atol=1e-3)
    else:
        expected = [model.predict_proba(case.x)]
        np.testing.assert_allclose(table[[f"p_{name}" for name in model.classes]], expected[0], atol=1e-5)
    if case.task == "multilabel":
        assert table.label.str.contains("bright").tolist() == model.predict(case.x)[:, 0].tolist()
    # ONNX takes seconds longer, so it gets one case of each task and of each shape.
    if (case.task, case.dims) in ONNX_CASES:
        session = onnxruntime.InferenceSession(menndl.export(case.run, tmp_path / "model.onnx"))
        outputs = session.run(None, {"images": case.x[:, None]})
    else:
        outputs = torch.export.load(menndl.export(case.run, tmp_path / "model.pt2")).module()(
            torch.tensor(case.x[:, None])
        )
        outputs = [each.detach() for each in (outputs if isinstance(outputs, tuple) else [outputs])]
    np.testing.assert_allclose(np.stack(outputs), expected, atol=1e-3, rtol=0)


def test_evaluate_audit_and_explain(case, tmp_path):
    found = menndl.evaluate(case.run, case.data)
    assert {
        name: each.value for name, each in found.metrics.items() if name in case.report.test_metrics
    } == pytest.approx(case.report.test_metrics, rel=1e-3)
    suspects = menndl.audit(shutil.copytree(case.run, tmp_path / "run"), time=0.1, quiet=True, device="cpu")
    assert sorted(map(int, suspects.input)) == list(range(500)) and suspects.score.is_monotonic_decreasing
    [saved] = menndl.explain(case.run, case.x[:1], tmp_path / "why")["map"]
    assert np.load(saved).shape == (2, *SHAPES[case.dims])


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_scikit_learn(task, tmp_path):
    (config := tmp_path / "quick.toml").write_text(SETTINGS)
    x, y = problem(task, 1)
    kind, y = (menndl.Regressor, y[:, 1]) if task == "regression" else (menndl.Classifier, y)
    estimator = clone(kind(networks=1, seed=0, dims=1, config=config, debug=True)).fit(x[:500], y[:500])
    assert estimator.predict(x[500:]).shape == y[500:].shape
    assert estimator.score(x[500:], y[500:]) > 0.7


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_heads_on_a_pretrained_trunk(task, backbone, tmp_path):
    x, y = problem(task, 2, count=100)
    y = y.astype(float)
    y[:80:5, 0] = np.nan
    np.savez(tmp_path / "data.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    (config := tmp_path / "quick.toml").write_text("[space]\nmax_macs = 20_000_000")
    report = menndl.fit(
        tmp_path / "data.npz", tmp_path / "run", networks=1, pretrained=backbone, config=config, debug=True
    )
    case = SimpleNamespace(task=task, x=x[80:], y=y[80:])
    assert score_of(menndl.load_model(tmp_path / "run"), case) == pytest.approx(report.test_score, abs=1e-3)
    assert (
        menndl.predict(tmp_path / "run", x[80:]).unfamiliarity.mean()
        < 0.8
        < menndl.predict(tmp_path / "run", 9 * x[80:].mT.reshape(-1, 10, 12)).unfamiliarity.min()
    )
    assert report.test_score > GOOD[task] - 0.1


def test_the_size_of_a_structure_is_learnt_from_a_few_volumes_through_random_filters(tmp_path, quick):
    rng, places = np.random.default_rng(0), np.indices((10, 14, 12)).transpose(1, 2, 3, 0) - (5, 7, 6)
    radii = rng.uniform(2, 5, 80)
    volumes = (np.linalg.norm(places, axis=-1) < radii[:, None, None, None]) + rng.normal(0, 0.3, (80, 10, 14, 12))
    np.savez(tmp_path / "a.npz", x_train=volumes[:60], y_train=radii[:60], x_test=volumes[60:], y_test=radii[60:])
    (config := tmp_path / "quick.toml").write_text("epochs = 1")
    menndl.fit(tmp_path / "a.npz", tmp_path / "run", networks=3, dims=3, seed=0, **quick | {"config": config})
    head = menndl.networks(tmp_path / "run").query("description.str.contains('random-filters')").id.iloc[0]
    report = menndl.ensemble(tmp_path / "run", network=head, out=tmp_path / "head.h5")
    predicted = menndl.load_model(tmp_path / "head.h5").predict(volumes[60:])
    assert 1 - np.square(predicted - radii[60:]).mean() / radii[60:].var() == pytest.approx(report.test_score, abs=1e-4)
    assert report.test_score > 0.8


def test_a_few_signals_are_learnt_through_random_filters(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(120) % 3
    # The class is the frequency of a wave of any phase, in the second of two noisy channels.
    x = rng.normal(0, 0.5, (120, 2, 90)).astype("f4")
    x[:, 1] += np.sin((0.3 + 0.2 * y[:, None]) * np.arange(90) + rng.uniform(0, 7, (120, 1)))
    np.savez(data := tmp_path / "data.npz", x_train=x[:24], y_train=y[:24], x_test=x[24:], y_test=y[24:])
    (config := tmp_path / "quick.toml").write_text("epochs = 1")
    run, options = tmp_path / "run", {"dims": 1, "config": config, "debug": True, "seed": 0}
    menndl.fit(data, run, networks=4, **options)
    menndl.fit(data, run, networks=7, **options)
    heads = menndl.networks(run).query("description.str.startswith('random-filters')")
    # One pass serves two readouts, each at two bandwidths.
    assert len(heads) == heads.description.nunique() == 4
    menndl.ensemble(run, network=heads.id[heads.description.str.contains("grid3")].iloc[0], out=tmp_path / "head.h5")
    model = menndl.load_model(tmp_path / "head.h5")
    assert (model.predict(x[24:]) == y[24:]).mean() > 0.95
    assert menndl.predict(model, x[24:, ::-1]).unfamiliarity.min() > 0.8
    session = onnxruntime.InferenceSession(menndl.export(tmp_path / "head.h5", tmp_path / "head.onnx"))
    exported = session.run(None, {"images": x[24:]})[0]
    np.testing.assert_allclose(exported, model.predict_proba(x[24:]), atol=1e-3)
    assert "It uses no pretrained weights" in menndl.report(run).read_text(encoding="utf-8")
    assert menndl.verify(run).damaged == []
    assert menndl.supermodel(run, tmp_path / "merged.h5", k=3, quiet=True, device="cpu").test_score > 0.9


def test_hundreds_of_noisy_channels_are_learnt_by_the_first_founder(tmp_path):
    rng = np.random.default_rng(0)
    spectra, y = rng.normal(size=(4, 200)).cumsum(axis=1) / 40, rng.integers(4, size=400)
    x = rng.normal(size=(400, 8, 8, 200)) + rng.normal(size=(400, 8, 8, 1))
    x[:, 2:6, 2:6] += spectra[y, None, None]
    np.savez(tmp_path / "data.npz", x_train=x[:300].astype("f4"), y_train=y[:300], x_test=x[300:], y_test=y[300:])
    (config := tmp_path / "quick.toml").write_text("epochs = 25")
    report = menndl.fit(tmp_path / "data.npz", tmp_path / "run", networks=1, seed=0, config=config, debug=True)
    assert report.test_accuracy > 0.9
