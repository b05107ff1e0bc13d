"""New data is held to what the model records of its training data."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scientific_inputs as cases
import tifffile
from PIL import Image
from scientific_inputs import CLASSES, _cases, _dicom, _made, _nifti, _picture, _saved, _signal, _spectra, _volume

import menndl

NEW_CLASSES = list(CLASSES * 10)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "brief.toml"
    config.write_text("epochs = 25\n[space]\nmax_macs = 400_000\nreadout = ['flatten']")

    def one_network(data, command=menndl.fit, **options):
        run = tmp_path_factory.mktemp("run")
        options |= {"config": config, "augment": "none", "pretrained": "none", "debug": True, "quiet": True}
        result = command(data, run, networks=1, seed=0, device="cpu", **options)
        return run if command is menndl.fit else (run, result)

    return one_network


@pytest.fixture(scope="module")
def of_spectra(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spectra")
    return fit(cases.wavelengths_reversed_at_prediction(folder)), folder


@pytest.fixture(scope="module")
def of_pictures(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    cases.second_site_with_one_class_folder(folder)
    return fit(cases.eight_bit_dicom_for_a_model_of_pngs(folder)), folder


def test_wavelengths_are_matched_by_name_and_ids_reach_every_output(of_spectra, tmp_path):
    run, new = of_spectra[0], of_spectra[1] / "new.csv"
    in_order = menndl.predict(run, _saved(_spectra(20, 200), tmp_path / "new.csv"))
    assert (in_order.label.tolist(), in_order.input.tolist()) == (NEW_CLASSES, [f"s{n}" for n in range(200, 220)])
    pd.testing.assert_frame_equal(menndl.predict(run, new), in_order)
    pd.testing.assert_frame_equal(menndl.predict(run, pd.read_csv(new, index_col="sample")), in_order)
    assert menndl.load_model(run).predict(pd.read_csv(new)).tolist() == NEW_CLASSES
    assert menndl.evaluate(run, new).metrics["accuracy"].value == 1
    two = _saved(pd.read_csv(new)[:2], tmp_path / "two.csv")
    assert menndl.explain(run, two, tmp_path / "maps").input.tolist() == ["s200", "s201"]
    assert set(menndl.audit(run, time=1, quiet=True).input) == {f"s{n}" for n in range(80)}


def test_a_finer_axis_and_files_are_brought_to_the_models(of_spectra, tmp_path, caplog):
    finer = _saved(_spectra(20, 200, np.linspace(399.5, 478.5, 67).round(2)), tmp_path / "finer.csv")
    assert menndl.predict(of_spectra[0], finer).label.tolist() == NEW_CLASSES
    assert "interpolated" in caplog.text
    np.savetxt(tmp_path / "one.txt", np.c_[np.arange(400, 480, 2), _signal(1, 300)][::-1])
    assert menndl.predict(of_spectra[0], tmp_path / "one.txt").label.tolist() == ["ill"]


def test_other_wavelengths_are_refused(of_spectra, tmp_path):
    cases.other_wavelengths_at_prediction(tmp_path)
    with pytest.raises(menndl.MenndlError, match="covers 900 to 978, and the training signals 400 to 478"):
        menndl.predict(of_spectra[0], tmp_path / "new.csv")
    gap = _saved(_spectra(20, 200).drop(columns=list(map(str, range(420, 440, 2)))), tmp_path / "gap.csv")
    with pytest.raises(menndl.MenndlError, match="in steps of up to 22"):
        menndl.evaluate(of_spectra[0], gap)


def test_a_test_table_with_its_columns_reversed_is_matched_too(tmp_path):
    from menndl.data.loading import load_dataset

    _saved((new := _spectra(20, 200))[new.columns[::-1]], tmp_path / "test.csv")
    dataset = load_dataset(_saved(_spectra(), tmp_path / "train.csv"))
    np.testing.assert_array_equal(dataset.test_images[..., 0], new.iloc[:, 2:])


def test_channels_are_matched_by_name(fit, tmp_path):
    def table(count, start, order):
        signals = {"x": [_signal(label, n) for n, label, _ in _cases(count, start)]}
        signals["y"] = [_signal(1 - label, n) for n, label, _ in _cases(count, start)]
        columns = {f"{name}_{step}": np.array(signals[name[0]])[:, step] for step in range(40) for name in order}
        return _saved(pd.DataFrame(columns).assign(label=CLASSES * (count // 2)), tmp_path / f"{start}.csv")

    run = fit(table(80, 0, "xy"))
    assert menndl.load_model(run).description.channels == ("x", "y")
    assert menndl.predict(run, table(20, 200, "yx")).label.tolist() == NEW_CLASSES
    with pytest.raises(menndl.MenndlError, match="lacks the columns y_0, y_1"):
        menndl.predict(run, table(20, 200, ["x", "yy"]))


def test_the_channels_of_a_tiff_are_put_in_one_order(tmp_path):
    from menndl.data.loading import load_dataset

    for number, label, name in _cases(8):
        planes = {"DAPI": _picture(label, number), "GFP": np.zeros((16, 16), "u1")}
        names = sorted(planes, reverse=number > 4)
        metadata = {"axes": "CYX", "Channel": {"Name": names}}
        tifffile.imwrite(
            _made(tmp_path / name / f"{number}.ome.tif"), [planes[each] for each in names], metadata=metadata
        )
    dataset = load_dataset(tmp_path)
    assert (dataset.manifest.description.channels, dataset.train_images[..., 1].max()) == (("DAPI", "GFP"), 0)


def test_a_known_bit_depth_is_converted(of_pictures, tmp_path):
    run, pictures = of_pictures[0], np.stack([_picture(label, 200 + number) for number, label, _ in _cases(40)])
    expected = menndl.load_model(run).predict_proba(pictures).max(axis=1)
    for number, pixels in enumerate(pictures):
        _dicom(tmp_path / "12" / f"{number}.dcm", np.rint(pixels * (4095 / 255)).astype("u2"), number, bits=12)
        Image.fromarray(pixels.astype("u2") * 257).save(_made(tmp_path / "16" / f"{number}.png"))
    for folder in (of_pictures[1] / "new", tmp_path / "12", tmp_path / "16"):
        found = menndl.predict(run, folder)
        order = found.input.str.extract(r"(\d+)\.\w+$")[0].astype(int)
        np.testing.assert_allclose(found.confidence, expected[order], atol=1e-5)
    np.testing.assert_allclose(menndl.predict(run, pictures.astype("u2") * 257).confidence, expected, atol=1e-5)


def test_an_unknown_bit_depth_is_refused(of_pictures, tmp_path):
    twelve_bits = np.stack([_picture(label, number) for number, label, _ in _cases(4)]).astype("u2") * 16
    for number, pixels in enumerate(twelve_bits):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    for given in (tmp_path, twelve_bits, twelve_bits.astype("f4")):
        with pytest.raises(menndl.MenndlError, match="another bit depth"):
            menndl.predict(of_pictures[0], given)


def test_a_second_site_may_have_one_class(of_pictures):
    found = menndl.evaluate(of_pictures[0], of_pictures[1] / "site")
    assert [(each.name, each.count, each.metrics["recall"].value) for each in found.per_class if each.count] == [
        ("ill", 40, 1)
    ]


def test_a_second_site_is_scored_on_the_labels_that_it_has(fit, tmp_path):
    run = fit(cases.second_site_with_one_of_three_labels(tmp_path), task="multilabel")
    found = menndl.evaluate(run, tmp_path / "site" / "table.csv")
    assert [each.name for each in found.per_class if each.metrics] == ["dark"]
    assert found.metrics["auc"].value == found.metrics["f1"].value == 1


def test_another_quantity_is_refused_unless_it_is_named(fit, tmp_path):
    run = fit(cases.second_site_with_another_quantity(tmp_path), task="regression")
    with pytest.raises(menndl.MenndlError, match="The data has age, and the model predicts area"):
        menndl.evaluate(run, tmp_path / "site" / "table.csv")
    assert menndl.evaluate(run, tmp_path / "site" / "table.csv", label_column="age").count == 20


def test_a_scans_gain_and_spacing_change_no_answer_and_the_export_agrees(fit, tmp_path):
    for number, label, name in _cases(24):
        _nifti(
            tmp_path / "own" / name / f"{number}.nii", (_volume(label, number) * 10.0 ** (number % 3)).astype("f4").T
        )
    run, volume = fit(tmp_path / "own"), _volume(1, 99).astype("f4")
    _nifti(tmp_path / "new" / "a.nii", volume.T)
    _nifti(tmp_path / "new" / "b.nii", volume.T * 5000 + 77)
    _nifti(tmp_path / "new" / "c.nii", volume.repeat(2, axis=0).T, np.diag([1, 1, 0.5, 1]))
    found = menndl.predict(run, tmp_path / "new", probabilities=True)
    assert found.label.tolist() == ["ill"] * 3
    assert found.p_ill[1] == pytest.approx(found.p_ill[0], abs=1e-5)
    turned = 3 * volume[None, :, ::-1, ::-1]
    assert menndl.load_model(run).predict_proba(turned)[0, 1] == pytest.approx(found.p_ill[0], abs=1e-5)
    session = onnxruntime.InferenceSession(menndl.export(run, tmp_path / "model.onnx"))
    assert session.run(None, {"images": turned[:, None]})[0][0, 1] == pytest.approx(found.p_ill[0], abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["description"])["normalisation"] == "each"
    assert menndl.fit(tmp_path / "own", run, networks=1, debug=True, quiet=True).members


def test_crossval_keeps_participants_whole_and_its_methods_say_what_was_done(fit, tmp_path):
    table = cases._pictures(tmp_path, 36).assign(label=CLASSES * 18)
    for name, columns, said in (("a", {"participant_id": np.arange(36) % 12}, True), ("b", {}, False)):
        folder, found = fit(_saved(table.assign(**columns), tmp_path / f"{name}.csv"), menndl.crossval, folds=2)
        assert found.groups == (12 if said else None)
        methods = (folder / "report.html").read_text()
        assert ("each group and near copies" in methods, "participant_id" in methods) == (said, said)


def test_an_estimator_matches_a_frames_columns(quick):
    train, new = _spectra(80), _spectra(20, 200).iloc[:, 2:]
    model = menndl.Classifier(networks=1, dims=1, seed=0, **quick).fit(train.iloc[:, 2:], train.label)
    np.testing.assert_array_equal(model.predict_proba(new[new.columns[::-1]]), model.predict_proba(new))
