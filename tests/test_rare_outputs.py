"""No array of a shared simple model is a picture or a spectrum of one example."""

import numpy as np
import pytest
from helpers import editing

import menndl
from menndl.store.model_file import read_model

COUNT, SIDE = 120, 16


def noise_with_two_classes():
    rng, labels = np.random.default_rng(0), np.arange(COUNT) % 2
    images = rng.integers(0, 120, (COUNT, SIDE, SIDE), "u1")
    images[labels == 1, :2] += 100
    return images, labels


def search(folder, quick, task="auto", **arrays):
    np.savez(folder / "data.npz", **arrays)
    (config := folder / "brief.toml").write_text("epochs = 0.2\n[space]\nmax_macs = 50_000")
    options = quick | {"config": config, "pretrained": "none", "task": task}
    menndl.search(folder / "data.npz", folder / "run", networks=1, seed=0, **options)


def shared_model(folder):
    report = menndl.ensemble(folder / "run", network="simple-model", out=folder / "model.h5")
    return read_model(folder / "model.h5"), report


def likeness(model, example):
    """Give the greatest correlation of an example with a row of weights, the rows' sum, or a vector of statistics."""
    rows = model.members[0].weights["classifier.weight"]
    vectors = [*rows, rows.sum(axis=0), *model.familiarity.arrays.values()]
    vectors = [each for each in vectors if each.shape == (example.size,) and np.ptp(each) > 1e-9]
    return max(abs(np.corrcoef(each, example.ravel())[0, 1]) for each in vectors)


@pytest.mark.parametrize("rare", [1, 2, 4])
def test_a_rare_class_leaves_no_picture_and_the_others_are_learnt(rare, quick, tmp_path):
    images, labels = noise_with_two_classes()
    labels[0 : 2 * rare : 2] = 2
    search(tmp_path, quick, x=images, y=labels)
    model, report = shared_model(tmp_path)
    assert max(likeness(model, each) for each in images[labels == 2]) < 0.25
    predicted = menndl.load_model(tmp_path / "model.h5").predict(images)
    assert (predicted == labels)[labels < 2].all()
    assert "without 1 class of fewer than 5 distinct examples" in report.baseline.name


def test_copies_of_one_example_do_not_make_a_class_common(quick, tmp_path):
    images, labels = noise_with_two_classes()
    images[0:20:2], labels[0:20:2] = images[0], 2
    search(tmp_path, quick, x=images, y=labels)
    weights = shared_model(tmp_path)[0].members[0].weights["classifier.weight"]
    assert np.abs(np.corrcoef(images[0].ravel(), weights)[0, 1:]).max() < 0.25


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_nor_does_a_rare_label_or_a_lone_high_number(task, quick, tmp_path):
    images, labels = noise_with_two_classes()
    search(tmp_path, quick, task, x=images, y=np.stack([labels, np.arange(COUNT) == 4], axis=1).astype(float))
    assert likeness(shared_model(tmp_path)[0], images[4]) < 0.25
    assert (menndl.load_model(tmp_path / "model.h5").predict(images)[:, 0].round() == labels).all()


def test_an_unusual_example_does_not_show_in_the_spread_of_the_pixels(quick, tmp_path):
    images, labels = noise_with_two_classes()
    images[:, 4:] = 0
    images[0, 4:], labels[0] = 255 * (np.random.default_rng(1).random((SIDE - 4, SIDE)) < 0.3), 2
    search(tmp_path, quick, x=images, y=labels)
    arrays = shared_model(tmp_path)[0].familiarity.arrays
    assert all(
        np.ptp(each[4 * SIDE :]) < 1e-6
        for each in arrays.values()
        if each.dtype.kind == "f" and each.shape == (SIDE**2,)
    )


def test_with_only_rare_classes_the_simple_model_is_a_constant(quick, tmp_path):
    search(tmp_path, quick, x=noise_with_two_classes()[0][:12], y=np.arange(12) % 4)
    model, report = shared_model(tmp_path)
    assert not model.members[0].weights["classifier.weight"].any() and "too few examples" in report.baseline.name
    assert "simple-model" not in menndl.ensemble(tmp_path / "run", method="greedy").members


def test_the_simple_model_of_an_earlier_release_is_fitted_again_before_it_is_shared(quick, tmp_path, monkeypatch):
    images, labels = noise_with_two_classes()
    labels[0] = 2
    with monkeypatch.context() as as_released:
        as_released.setattr("menndl.training.baseline.fit_safely", lambda problem, units, *rest: problem.fit(*rest))
        search(tmp_path, quick, x=images, y=labels)
    assert likeness(shared_model(tmp_path)[0], images[0]) > 0.5
    with editing(tmp_path / "run/simple-model.h5") as file:
        file.attrs["format_version"] = 4
    model, report = shared_model(tmp_path)
    assert likeness(model, images[0]) < 0.25 and "without 1 class" in report.baseline.name
