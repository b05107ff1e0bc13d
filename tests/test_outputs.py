"""No command replaces a file that is not exactly as menndl wrote it, and none takes its own output for input."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from masks import NAMES, drawn, save, write_pairs
from PIL import Image

import menndl
from menndl.errors import MenndlError


@pytest.fixture(scope="module")
def segmenter(shared):
    def briefly_on_masks(folder):
        write_pairs(folder / "data", 6)
        (config := folder / "brief.toml").write_text("epochs = 0.02\n[space]\nchannels = [8]\n")
        options = {"config": config, "debug": True, "quiet": True, "seed": 0, "pretrained": "none"}
        menndl.fit(folder / "data", folder / "run", networks=1, **options)

    return menndl.load_model(shared(briefly_on_masks)[0] / "run")


def batch(folder, *numbers):
    for number in numbers:
        save(folder / f"{NAMES[number]}.png", drawn(number)[0])
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def correct_a_mask(out):
    Image.open(out / "im1.png").point(lambda value: 7).save(out / "im1.png")


def add_a_column(out):
    pd.read_csv(out / "measurements.csv").assign(checked="yes").to_csv(out / "measurements.csv", index=False)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (correct_a_mask, "im1.png exists, and was changed"),
        (add_a_column, "measurements.csv exists, and was changed"),
        (lambda out: save(out / "im2.png", drawn(9)[1]), "im2.png exists, and menndl has no record"),
        (lambda out: (out / "maps/im1_p_7.tif").write_bytes(b"mine"), "im1_p_7.tif exists, and was changed"),
    ],
)
def test_work_in_a_folder_of_masks_is_never_replaced(work, cause, segmenter, tmp_path):
    menndl.predict(segmenter, batch(tmp_path / "in", 0, 1), out=(out := tmp_path / "out"), probabilities=True)
    work(out)
    before = contents(out)
    with pytest.raises(MenndlError, match=cause):
        menndl.predict(segmenter, batch(tmp_path / "in", 2), out=out, probabilities=True)
    assert contents(out) == before


def test_a_second_batch_joins_the_first(segmenter, tmp_path, monkeypatch):
    first = menndl.predict(segmenter, batch(tmp_path / "monday", 0, 1), out=(out := tmp_path / "out"))
    correct_a_mask(out)
    (out / "notes.txt").write_text("im1 is corrected")
    corrected = (out / "im1.png").read_bytes()
    menndl.predict(segmenter, batch(tmp_path / "tuesday", 2), out=out)
    monkeypatch.chdir(tmp_path)
    second = menndl.predict(segmenter, "tuesday", out="out")
    expected = pd.concat([first, second], ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_csv(out / "measurements.csv"), expected)
    assert (out / "im1.png").read_bytes() == corrected and (out / "notes.txt").exists()

    # The remedy for an edited table loses no row.
    add_a_column(out)
    (out / "measurements.csv").rename(out / "mine.csv")
    menndl.predict(segmenter, "tuesday", out="out")
    pd.testing.assert_frame_equal(pd.read_csv(out / "measurements.csv"), expected)


def test_another_input_of_the_same_name_does_not_take_a_masks_place(segmenter, tmp_path):
    menndl.predict(segmenter, batch(tmp_path / "monday", 0), out=tmp_path / "files")
    menndl.predict(segmenter, drawn(0)[0][None], out=tmp_path / "arrays")
    menndl.predict(segmenter, drawn(0)[0][None], out=tmp_path / "arrays")
    for given, out in ((batch(tmp_path / "tuesday", 0), "files"), (drawn(1)[0][None], "arrays")):
        with pytest.raises(MenndlError, match="was made from another input"):
            menndl.predict(segmenter, given, out=tmp_path / out)


@pytest.mark.parametrize("name", ["pred", "masks"])
def test_earlier_masks_are_not_taken_for_input(name, segmenter, tmp_path, caplog):
    first = menndl.predict(segmenter, folder := batch(tmp_path / "in", 0, 1), out=folder / name, probabilities=True)
    pd.testing.assert_frame_equal(menndl.predict(segmenter, folder, out=folder / name), first)
    assert menndl.predict(segmenter, folder).input.tolist() == first.input.tolist()
    assert "holds files that menndl wrote" in caplog.text


def test_predicted_masks_are_labels_only_in_a_folder_that_says_so(segmenter, tmp_path):
    write_pairs(data := tmp_path / "data", 6)
    menndl.predict(segmenter, data / "images", out=data / "images/pred", probabilities=True)
    found = menndl.inspect(data)
    assert (found.task, found.train + found.validation) == ("segmentation", 6)
    shutil.rmtree(data / "masks")
    (data / "images/pred").rename(data / "masks")
    for number in range(6):
        save(data / f"masks/{NAMES[number]}.png", drawn(number)[1])
    assert menndl.inspect(data).classes == found.classes


def test_explanations_are_kept_and_are_no_input(fitted, digits, tmp_path):
    for number in range(3):
        save(tmp_path / "in" / f"{number}.png", digits["x_test"][number])
    menndl.explain(fitted[0], tmp_path / "in/0.png", out := tmp_path / "in/why")
    [picture] = menndl.explain(fitted[0], tmp_path / "in/1.png", out).picture
    assert len(pd.read_csv(out / "index.csv")) == 2 and len(menndl.predict(fitted[0], tmp_path / "in")) == 3
    Image.open(picture).rotate(90).save(picture)
    with pytest.raises(MenndlError, match="was changed"):
        menndl.explain(fitted[0], tmp_path / "in/1.png", out)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("labels.csv", lambda run, out: menndl.predict(run, np.zeros((2, 8, 8), "u1"), out=out)),
        ("page.html", lambda run, out: menndl.evaluate(run, out=out)),
        ("page.html", lambda run, out: menndl.report(run, out=out)),
        ("model.pt2", lambda run, out: menndl.export(run / "networks/000" / min(_names(run)), out)),
        ("model.h5", lambda run, out: menndl.ensemble(run, k=1, out=out)),
        ("accuracy.csv", lambda run, out: menndl.study(run, out=out.parent, repeats=2)),
        ("accuracy.png", lambda run, out: menndl.study(run, out=out.parent, repeats=2)),
    ],
)
def test_a_file_is_replaced_only_while_it_is_unchanged(name, command, fitted, tmp_path):
    command(fitted[0], out := tmp_path / name)
    command(fitted[0], out)
    out.write_bytes(edited := out.read_bytes() + b"\n")
    with pytest.raises(MenndlError, match="exists, and"):
        command(fitted[0], out)
    assert out.read_bytes() == edited


def _names(run):
    return [each.name for each in run.glob("networks/000/*.h5")]


def test_fit_loses_neither_an_edited_model_nor_an_edited_report(run, digits_file, quick, caplog):
    with h5py.File(run / "model.h5", "r+") as file:
        file.attrs["approved"] = "yes"
    model, page = (run / "model.h5").read_bytes(), (run / "report.html").read_bytes().replace(b"<h2>", b"<h2>My ")
    (run / "report.html").write_bytes(page)
    report = menndl.fit(digits_file, run, **quick)
    assert menndl.load_model(run).members == report.members and (run / "model.kept-1.h5").read_bytes() == model
    assert (run / "report.html").read_bytes() == page and "was changed after menndl wrote it" in caplog.text


def test_a_run_without_a_record_gets_a_new_report_and_keeps_the_old_one(run):
    (run / ".menndl-outputs").unlink()
    earlier = (run / "report.html").read_bytes()
    assert menndl.report(run).exists() and (run / "report.kept-1.html").read_bytes() == earlier
