"""Values out of scale and useless models, through real training and prediction."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace

import inputs
import numpy as np
import pytest
import torch
from helpers import editing, stored
from inputs import _arrays

import menndl
from menndl.data.new_data import Expected
from menndl.report.progress import Reporter
from menndl.store.data_file import read_manifest
from menndl.store.history import load_history
from menndl.store.journal import Reported
from menndl.store.run import Run
from menndl.store.trial import Schedule
from menndl.training.trials import TrialRunner


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "brief.toml"
    config.write_text("epochs = 12\n[space]\nmax_macs = 150_000")

    def one_network(data, quiet=True, **options):
        run = tmp_path_factory.mktemp("run")
        options = {"config": config, "augment": "none", "debug": True, "quiet": quiet} | options
        return run, menndl.fit(data, run, networks=1, seed=0, device="cpu", **options)

    return one_network


@pytest.fixture(scope="module")
def pets(fit, tmp_path_factory):
    data, array = inputs.png_files_then_arrays_in_0_to_1(tmp_path_factory.mktemp("pets"))
    return fit(data)[0], np.load(array)


def test_files_are_scaled_for_a_model_of_unit_floats(fit, tmp_path, caplog):
    data, new = inputs.arrays_in_0_to_1_then_png_files(tmp_path)
    predicted = menndl.predict(fit(data)[0], new)
    assert predicted.label.tolist() == ["bright"] * 12 + ["dim"] * 12
    assert "In 24 image(s), uint8 values are scaled from 0..255 to 0..1" in caplog.text


def test_unit_floats_are_scaled_for_a_model_of_files(pets, caplog):
    assert menndl.predict(*pets).label.tolist() == ["cat", "dog"] * 12
    assert "scaled by 255" in caplog.text


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("factor", "offset"), [(65535, 0), (4, -2), (255, -1000), (255, 0)])
def test_any_other_scale_is_refused_or_by_a_released_model_warned_of(pets, caplog, factor, offset, released):
    model = menndl.load_model(pets[0], device="cpu")
    if released:
        model._inference.expected = Expected(replace(model._inference.stored.preprocessing, value_range=None), None)
    differs = (factor, offset) != (255, 0)
    with pytest.raises(menndl.MenndlError, match="likely wrong") if differs and not released else nullcontext():
        model.predict(pets[1] * factor + offset)
    assert ("likely wrong" in caplog.text) == (differs and released)


def test_predict_takes_lists_and_tables_and_says_what_it_leaves_out(pets, tmp_path, caplog):
    table = inputs._flat(tmp_path / "new scans", 500, 3, "{}.png")[::-1]
    inputs._save(tmp_path / "new scans" / "a.jfif", np.dstack([inputs._pixels(0, 7)] * 3), format="JPEG")
    (tmp_path / "new scans" / "b.heic").write_text("unread")
    (tmp_path / "list.txt").write_text("".join(f"new scans/{file}\r\n" for file in table.file))
    table.assign(file=table.file.str[:3]).rename(columns={"file": "Probe"}).to_csv(tmp_path / "table.csv", index=False)
    for name in ("list.txt", "table.csv"):
        assert menndl.predict(pets[0], tmp_path / name).label.tolist() == table.label.tolist()
    assert len(menndl.predict(pets[0], tmp_path / "new scans", exclude="500.*")) == 6
    assert all(words in caplog.text for words in ("1 .heic", "colour is turned to grey"))


@pytest.mark.parametrize("case", [inputs.no_data_pixel, inputs.large_offset, inputs.huge_test_pixel])
def test_wild_values_do_not_spoil_the_model(fit, tmp_path, caplog, case):
    run, report = fit(data := case(tmp_path))
    arrays = np.load(data)
    images = arrays["x_train"][:20]
    assert report.validation_accuracy == 1
    assert menndl.load_model(run).predict(images).tolist() == arrays["y_train"][:20].tolist()
    named = {inputs.no_data_pixel: "x_train[3]", inputs.huge_test_pixel: "x_test[0]"}
    assert named.get(case, "") in caplog.text
    if case is not inputs.huge_test_pixel:
        exported = torch.export.load(menndl.export(run, tmp_path / "model.pt2")).module()
        assert exported(torch.tensor(images[:, None])).argmax(1).tolist() == arrays["y_train"][:20].tolist()


@pytest.mark.parametrize(("mark", "dtype", "size"), [(-9999, "f4", None), (-32768, "i2", None), (9.97e36, "f4", 11)])
def test_no_data_values_are_left_out_of_the_statistics(fit, tmp_path, mark, dtype, size):
    images, labels = _arrays()
    images = images.astype(dtype) * 10
    images[::3, :5, :3] = mark
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    preprocessing = read_manifest(Run(fit(tmp_path / "data.npz", size=size)[0])).preprocessing
    assert 200 <= preprocessing.value_range[0] < preprocessing.value_range[1] < 2300
    assert 500 < preprocessing.std[0] < 1100


def test_an_output_that_is_not_a_number_is_an_error(run, digits):
    with editing(run / "model.h5") as file:
        file["members/0/weights/classifier.bias"][0] = np.nan
    with pytest.raises(menndl.MenndlError, match=r"input\[0\] is not a number"):
        menndl.load_model(run).predict(digits["x_test"])


def test_a_training_that_the_time_cut_short_is_logged_so(run, capsys):
    own, parent = Run(run), next(iter(load_history(Run(run)).candidates.values()))
    late = replace(parent, id="ab-000099", schedule=Schedule(900, 60.0, planned_steps=300))
    trial = TrialRunner(own, torch.device("cpu")).train_and_store(late, time.time(), time.time())
    Reporter(quiet=False).observe(Reported(time.time(), trial))
    log = capsys.readouterr().err
    assert "ran out of time after 1 step(s), of 300 planned" in log and "reached" not in log
    assert menndl.networks(run).set_index("id").cut_short.tolist() == [False] * 6 + [True]


def test_the_log_and_the_methods_agree_on_the_flips_that_were_used(digits_file, quick, tmp_path, capsys):
    menndl.fit(digits_file, tmp_path, networks=1, seed=0, **quick | {"quiet": False})
    [network], log = stored(tmp_path).values(), capsys.readouterr().err
    methods = (tmp_path / "report.html").read_text(encoding="utf-8").partition('id="methods"')[2]
    assert " flip" in network["description"] and not network["flipped"]
    assert "It did not use horizontal flips" in log
    assert "showed them to be harmless: horizontal flips (in 1)" in methods


def test_a_useless_model_is_called_so_and_a_good_one_is_not(fit, tmp_path, quick_config, caplog, capsys):
    caplog.set_level(logging.WARNING)
    fit(inputs.wrapper_folder(tmp_path), quiet=False)
    assert (
        "Layout: a folder for each class, with folders for train, test, in download/.\nClasses: cat, dog."
        in capsys.readouterr().err
    )
    assert not caplog.text
    # The images are all but equal, or a barely trained network would call some of them rare by chance.
    rng = np.random.default_rng(0)
    noise = rng.integers(250, size=(8, 8), dtype="u1") + rng.integers(4, size=(300, 8, 8), dtype="u1")
    np.savez(tmp_path / "noise.npz", x=noise, y=np.where(np.arange(300) < 20, "rare", "usual"))
    fit(tmp_path / "noise.npz", config=quick_config)
    for words in ("no better than always answering the commonest class, 'usual'", "never predicts 'rare'", "too few"):
        assert words in caplog.text
