"""An estimator's model file answers as the estimator does, and tables are matched by their headings."""

import numpy as np
import pandas as pd
import pytest
from scientific_inputs import _spectra
from sklearn.datasets import load_digits

import menndl


@pytest.fixture
def options(quick, tmp_path):
    """The simple model makes even one short training accurate."""
    (config := tmp_path / "brief.toml").write_text("epochs = 1\n[space]\nmax_macs = 100_000")
    return quick | {"config": config, "networks": 1, "seed": 0, "pretrained": "none", "out": tmp_path / "runs"}


@pytest.fixture(scope="module")
def three_digits():
    frame, target = load_digits(return_X_y=True, as_frame=True)
    return frame[target.isin([1, 2, 3])], target[target.isin([1, 2, 3])]


@pytest.mark.parametrize("names", [[1, 2, 3], [5.0, -1.0, 30.0], ["c10", "c2", "a"]])
def test_the_model_file_gives_the_users_labels(names, three_digits, options):
    rows, labels = three_digits[0].to_numpy(), np.array(names)[three_digits[1] - 1]
    estimator = menndl.Classifier(**options).fit(rows, pd.Series(labels, dtype="category"))
    model = menndl.load_model(estimator.run_ / "model.h5")
    assert set(model.classes.tolist()) == set(names) and estimator.classes_.tolist() == sorted(names)
    assert estimator.score(rows, labels) > 0.97
    for form in (rows, rows.reshape(-1, 8, 8)):
        assert model.predict(form).tolist() == estimator.predict(form).tolist()
    assert (estimator.classes_[estimator.predict_proba(rows).argmax(axis=1)] == model.predict(rows)).all()


@pytest.mark.parametrize("form", [{}, {"image_shape": (4, 4, 4)}, {"dims": 1}])
def test_the_model_file_matches_a_frames_columns(form, three_digits, options, tmp_path):
    frame, labels = three_digits
    estimator = menndl.Classifier(**options, **form).fit(frame, labels)
    model, reversed_frame = menndl.load_model(estimator.run_), frame[frame.columns[::-1]]
    expected = estimator.predict_proba(frame)
    retyped = reversed_frame.rename(columns=lambda name: name.replace("_", " ").title())
    for given in (reversed_frame, retyped, reversed_frame.assign(age=40), frame.to_numpy()):
        np.testing.assert_array_equal(model.predict_proba(given), expected)
    reversed_frame.assign(target=labels).to_csv(table := tmp_path / "new.csv", index=False)
    assert menndl.predict(model, table).label.tolist() == estimator.predict(frame).tolist()
    assert menndl.evaluate(estimator.run_, table, with_seen=True).metrics["accuracy"].value > 0.97
    with pytest.raises(menndl.MenndlError, match="lacks the columns pixel_0_0"):
        model.predict(frame.rename(columns={"pixel_0_0": "pixel_9_9"}))
    with pytest.raises(menndl.MenndlError, match="lacks the columns pixel_0_0"):
        model.predict(frame.add_prefix("other_"))


@pytest.mark.parametrize("form", [{}, {"dims": 1}])
def test_a_frame_whose_names_repeat_is_taken_whole_as_an_array_is(form, three_digits, options):
    frame, labels = (
        three_digits[0].set_axis([f"{side}{n % 16}" for side in "ab" for n in range(32)], axis=1),
        three_digits[1],
    )
    estimator = menndl.Classifier(**options, **form).fit(frame, labels)
    np.testing.assert_array_equal(estimator.predict_proba(frame), estimator.predict_proba(frame.to_numpy()))
    assert estimator.score(frame, labels) > 0.97


def test_a_frames_wavelengths_and_targets_keep_their_names(options):
    table = _spectra(60)
    spectra, targets = table.iloc[:, 2:], pd.DataFrame({"fat": table["420"] * 10, "water": table["458"] - 3})
    estimator = menndl.Regressor(dims=1, **options).fit(spectra, targets)
    model = menndl.load_model(estimator.run_)
    assert model.classes.tolist() == ["fat", "water"]
    assert model.description.axes[0].coordinates == tuple(range(400, 480, 2))
    finer = spectra.set_axis(range(400, 480, 2), axis=1).reindex(columns=range(400, 479)).interpolate(axis=1)
    np.testing.assert_allclose(model.predict(finer.add_suffix(" nm")), estimator.predict(spectra), atol=1e-3)


def test_tables_in_files_are_matched_by_their_headings_too(three_digits, options, tmp_path, caplog):
    frame, labels = three_digits
    table = frame.assign(label=labels)
    table[:400].to_csv(tmp_path / "train.csv", index=False)
    table[400:][table.columns[::-1]].to_csv(tmp_path / "test.csv", index=False)
    report = menndl.fit(tmp_path / "train.csv", **options)
    assert report.test_accuracy > 0.85
    predicted = menndl.predict(options["out"], tmp_path / "test.csv").label
    assert (predicted == labels[400:].astype(str).to_numpy()).mean() == report.test_accuracy
    assert menndl.fit(tmp_path / "train.csv", **options).test_accuracy == report.test_accuracy
    assert menndl.predict(options["out"], frame[400:].set_axis(range(64), axis=1)).label.tolist() == predicted.tolist()
    assert "only numbers its columns" in caplog.text
