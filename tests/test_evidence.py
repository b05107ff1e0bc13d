"""Scores and their intervals, held-out sets, suspect labels, saliency, unfamiliar input and resizing in an export."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import command_json, editing, mpiexec
from PIL import Image
from scipy.special import expit, softmax
from sklearn import metrics

import menndl
from menndl.data.folds import HoldOut
from menndl.data.loading import load_dataset
from menndl.data.readers.raw import DataOptions
from menndl.evaluation import scores
from menndl.task.answers import Answers, Mixture
from menndl.task.classification import Classification
from menndl.task.multilabel import MultiLabel
from menndl.task.regression import Regression

CLASSES = Classification(("a", "b", "c"))


def measured(task, logits, targets, weights):
    found = (answers := Answers.of(task, logits[None], Mixture())).measured(targets, weights[:, None])
    return answers, *({name: each[..., 0] for name, each in part.items()} for part in (found.overall, found.by_output))


@pytest.mark.parametrize("weighted", [False, True])
def test_every_metric_is_scikit_learns(weighted):
    rng = np.random.default_rng(0)
    y, w = rng.integers(3, size=300), rng.integers(3, size=300).astype(float) if weighted else np.ones(300)
    # Rounded, so that there are ties.
    logits, hot, by = (rng.normal(size=(300, 3)) + np.eye(3)[y]).round(), np.eye(3)[y], {"sample_weight": w}
    answers, overall, each = measured(CLASSES, logits, y, w)
    p, d = answers.predictions, answers.decisions
    assert overall.pop("calibration_error") == pytest.approx(
        CLASSES.calibration_error(p.repeat(w.astype(int), 0), y.repeat(w.astype(int)))
    )
    assert overall == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, d, **by),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, d, **by),
            "auc": metrics.roc_auc_score(hot, p, **by),
            "average_precision": metrics.average_precision_score(hot, p, **by),
            "f1": metrics.f1_score(y, d, average="macro", **by),
            "log_loss": metrics.log_loss(y, p, **by),
        }
    )
    np.testing.assert_allclose(
        [each[name] for name in ("precision", "recall", "f1")], metrics.precision_recall_fscore_support(y, d, **by)[:3]
    )
    np.testing.assert_allclose(each["specificity"], metrics.recall_score(1 - hot, 1 - np.eye(3)[d], average=None, **by))

    answers, overall, _ = measured(MultiLabel(("a", "b", "c"), "multilabel"), logits, hot, w)
    assert [overall[name] for name in ("auc", "average_precision", "f1", "accuracy", "log_loss")] == pytest.approx(
        [
            metrics.roc_auc_score(hot, logits, **by),
            metrics.average_precision_score(hot, logits, **by),
            metrics.f1_score(hot, answers.decisions, average="macro", **by),
            1 - metrics.hamming_loss(hot, answers.decisions, **by),
            metrics.log_loss(hot.ravel(), expit(logits).ravel(), sample_weight=w.repeat(3)),
        ]
    )
    answers, overall, _ = measured(
        Regression(("a", "b", "c"), (5.0,) * 3, (2.0,) * 3, "regression"), logits, hot + 5, w
    )
    scorers = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    assert {name: overall[name] for name in scorers} == pytest.approx(
        {name: each(hot + 5, answers.predictions, **by) for name, each in scorers.items()}
    )


def patients(count, rng):
    """Eight images of each, which share their class and how hard they are."""
    y, ease = rng.integers(3, size=count).repeat(8), rng.normal(1.5, 1, count).repeat(8)
    logits = rng.normal(size=(len(y), 3)) + np.eye(3)[y] * ease[:, None]
    return scores.Tested(Answers.of(CLASSES, logits[None], Mixture()), y, np.arange(count).repeat(8))


def test_intervals_cover_the_truth_when_images_come_in_groups():
    rng = np.random.default_rng(0)
    everyone = patients(30_000, rng)
    truth = everyone.answers.measured(everyone.targets).overall
    found = [scores.score(patients(40, rng)).metrics for _ in range(300)]
    coverage = {
        name: np.mean([each[name].low <= truth[name][0] <= each[name].high for each in found]) for name in truth
    }
    assert min(coverage.values()) >= 0.92, coverage


def test_a_perfect_score_still_has_an_interval_and_a_baseline():
    y = np.array([0] * 30 + [1] * 10)
    found = scores.score(scores.Tested(Answers.of(CLASSES, 9 * np.eye(3)[y][None], Mixture()), y))
    assert (found.metrics["accuracy"].value, found.baseline["accuracy"], found.baseline["auc"]) == (1, 0.75, 0.5)
    assert found.metrics["accuracy"].low == pytest.approx(0.912, abs=0.001)
    assert found.per_class[1].metrics["recall"].low == pytest.approx(0.722, abs=0.001)
    assert set(found.per_class[2].metrics) == {"specificity"}


def test_evaluate_scores_a_test_set_a_folder_and_a_pair_of_models(fitted, digits, digits_file, tmp_path):
    run, report = fitted
    own, given = (
        menndl.evaluate(run),
        menndl.evaluate(run, digits_file, against=report.best_single.file, out=tmp_path / "a.html"),
    )
    assert own.metrics == given.metrics
    assert own.metrics["accuracy"].value == pytest.approx(report.test_accuracy) == report.estimates["accuracy"]["value"]
    assert given.difference["accuracy"].value == pytest.approx(report.test_accuracy - report.best_single.test_accuracy)
    assert all(
        word in (tmp_path / "a.html").read_text(encoding="utf-8") for word in ("Recall", "ROC curves", "Methods")
    )
    for number, (grey, label) in enumerate(zip(digits["x_train"][:40], digits["y_train"], strict=False)):
        (tmp_path / "site" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(grey).save(tmp_path / "site" / str(label) / f"{number}.png")
    with pytest.raises(menndl.MenndlError, match=r"All 40 examples .* are training images.*--with-seen"):
        menndl.evaluate(run, tmp_path / "site")
    seen = menndl.evaluate(run, tmp_path / "site", with_seen=True)
    assert (seen.count, "40 of these 40 examples are training images" in seen.notes[0]) == (40, True)
    assert (
        seen.metrics["accuracy"].value
        == (menndl.load_model(run).predict(digits["x_train"][:40]) == digits["y_train"][:40]).mean()
    )
    (tmp_path / "site" / "3").rename(tmp_path / "site" / "three")
    with pytest.raises(menndl.MenndlError, match="lacks: 'three'"):
        menndl.evaluate(run, tmp_path / "site")


def test_folds_are_stratified_keep_groups_and_copies_whole_and_cover_everything(tmp_path):
    rng = np.random.default_rng(0)
    x, y, groups = rng.integers(256, size=(200, 6, 6), dtype="u1"), np.arange(200) // 50, np.arange(200) // 2
    x[198], y[198:] = x[196], 3
    np.savez(tmp_path / "a.npz", x=x, y=y, groups=groups)
    folds = [load_dataset(tmp_path / "a.npz", DataOptions(hold_out=HoldOut.of_fold(fold, 5))) for fold in range(5)]
    tested = [np.array(each.names["test"], int) for each in folds]
    assert sorted(np.concatenate(tested)) == list(range(200))
    for rows, fold in zip(tested, folds, strict=True):
        assert np.bincount(y[rows]).tolist() == [10] * 4
        assert set(np.bincount(groups[rows])) == {0, 2} and (196 in rows) == (198 in rows)
        np.testing.assert_array_equal(fold.test_images[..., 0], x[rows])
        np.testing.assert_array_equal(fold.train_images[..., 0], np.delete(x, rows, axis=0))
    assert menndl.inspect(tmp_path / "a.npz", test_share=0.2, group_column="none").test == 40


def test_crossval_runs_under_mpi_and_resumes(digits, quick, quick_config, tmp_path):
    np.savez(data := tmp_path / "a.npz", x=digits["x_train"], y=digits["y_train"])
    line = "crossval", data, "--out", tmp_path / "cv", "--folds", 2, "--networks", 1, "--config", quick_config
    found = command_json(*line, "--workers", 1, launcher=mpiexec(2))
    right = sum(fold["count"] * fold["metrics"]["accuracy"] for fold in found["folds"])
    assert (found["count"], found["metrics"]["accuracy"]["value"]) == (1400, pytest.approx(right / 1400))
    first = menndl.networks(tmp_path / "cv" / "fold-1")
    shutil.rmtree(tmp_path / "cv" / "fold-2")
    again = menndl.crossval(data, tmp_path / "cv", folds=2, networks=1, **quick)
    assert (again.folds[0].metrics, again.count) == (found["folds"][0]["metrics"], 1400)
    assert menndl.networks(tmp_path / "cv" / "fold-1").equals(first)


def test_audit_finds_changed_labels_and_shows_them_in_the_report(digits, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("menndl.evaluation.audit._MOST_ROUNDS", 1)
    monkeypatch.setattr("menndl.evaluation.audit._FEWEST_STEPS", 1)
    y, changed = digits["y_train"].copy(), np.arange(0, 1400, 20)
    y[changed] = (y[changed] + 1 + changed % 9) % 10
    np.savez(tmp_path / "a.npz", x=digits["x_train"], y=y)
    menndl.search(tmp_path / "a.npz", tmp_path / "run", networks=1, seed=0, test_share=0.1, **quick)
    menndl.audit(tmp_path / "run", out=tmp_path / "audit.csv", time="1h", quiet=True, device="cpu")
    table = pd.read_csv(tmp_path / "audit.csv")
    assert (list(table), len(table)) == (["input", "label", "suggested", "score"], pytest.approx(1260, abs=5))
    assert (table.label == y[table.input]).all()
    found = table.head(63)[lambda rows: rows.input.isin(changed)]
    assert len(found) > 50 and (found.suggested == digits["y_train"][found.input]).mean() > 0.9
    assert "labels that may be wrong" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def patches(shared, quick):
    """Noise, in half of which a bright patch is planted. The files are twice as large as what the model sees."""

    def planted(folder):
        rng = np.random.default_rng(0)
        images, corners = rng.integers(40, 120, (400, 32, 32), dtype="u1"), rng.integers(26, size=(400, 2))
        for number, (image, (top, left)) in enumerate(zip(images, corners, strict=True)):
            image[top : top + 6, left : left + 6] += 130 * (number % 2)
            (place := folder / "images" / ("plain", "patch")[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(place / f"{number:03d}.png")
        (folder / "quick.toml").write_text("epochs = 8\n[space]\nmax_macs = 400_000")
        options = quick | {"config": folder / "quick.toml", "size": 16, "test_share": 0.2}
        menndl.fit(folder / "images", folder / "run", networks=2, seed=0, **options)
        return images, corners

    return shared(planted)


def test_saliency_finds_a_planted_patch_and_changes_with_random_weights(patches, tmp_path):
    folder, (_, corners) = patches

    def maps(model, out):
        found = menndl.explain(model, folder / "images" / "patch", tmp_path / out, label="patch", include="00*")
        assert all(Image.open(picture).width > 500 for picture in found.picture)
        return np.stack([np.load(file)[0] for file in found["map"]])

    trained = maps(folder / "run", "trained")
    peaks = np.stack(np.unravel_index(trained.reshape(5, -1).argmax(axis=1), (16, 16)), axis=1)
    assert np.abs(peaks - (corners[1:10:2] + 2.5) / 2).max() < 2.5
    with editing(Path(shutil.copy(folder / "run" / "model.h5", tmp_path))) as file:
        for weights in (member["weights"] for member in file["members"].values()):
            for name in (name for name in weights if name.startswith(("conv", "classifier"))):
                weights[name][...] = (
                    np.random.default_rng(0).permutation(weights[name][:].ravel()).reshape(weights[name].shape)
                )
    assert np.abs(trained - maps(tmp_path / "model.h5", "random")).max() > 0.5 * np.abs(trained).max()


def test_an_export_resizes_as_training_did(patches, tmp_path):
    folder, (images, _) = patches
    session = onnxruntime.InferenceSession(menndl.export(folder / "run", tmp_path / "a.onnx", resize=True))
    assert json.loads(session.get_modelmeta().custom_metadata_map["resize"])["filter"] == "bilinear"
    for number, image in enumerate([images[1], images[2, :27, :12], images[3, ::3, 5:]]):
        Image.fromarray(image).save(file := tmp_path / f"{number}.png")
        expected = menndl.predict(folder / "run", file, probabilities=True)[["p_patch", "p_plain"]]
        np.testing.assert_allclose(
            session.run(None, {"images": image[None, None].astype("f4")})[0], expected, atol=2e-3
        )


def test_other_input_is_unfamiliar_and_sets_hold_the_true_class(fitted, compressed, digits):
    others = digits["x_test"].reshape(-1, 64)[:, np.random.default_rng(0).permutation(64)].reshape(-1, 8, 8)
    for model in (fitted[0], compressed[0]):
        own, other = (menndl.predict(model, images) for images in (digits["x_test"], others))
        assert 0.4 < own.unfamiliarity.mean() < 0.6
        assert (
            metrics.roc_auc_score([0] * len(own) + [1] * len(other), [*own.unfamiliarity, *other.unfamiliarity]) > 0.95
        )
        assert (
            np.mean(
                [str(true) in names.split(";") for true, names in zip(digits["y_test"], own.label_set, strict=True)]
            )
            > 0.92
        )


def test_conformal_sets_cover_95_percent():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        y = rng.integers(3, size=199)
        p = softmax(rng.normal(size=(199, 3)) + np.eye(3)[y], axis=1)
        covered.append(p[np.arange(99, 199), y[99:]] >= CLASSES.fit_cutoffs(p[:99], y[:99], p[:99])["set_threshold"])
    assert np.mean(covered) == pytest.approx(0.95, abs=0.007)
