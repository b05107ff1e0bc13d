import gc
import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import editing, network_files, stored

import menndl
from menndl import MenndlError
from menndl.store.files import writing_hdf5
from menndl.store.history import load_history
from menndl.store.run import Run


def test_the_layout_is_the_documented_one(fitted, digits):
    run, _ = fitted
    with h5py.File(run / "data.h5") as data:
        np.testing.assert_array_equal(data["labels/train"], digits["y_train"])
        np.testing.assert_array_equal(data["labels/test"], digits["y_test"])
        assert list(data["class_names"].asstr()) == list("0123456789")
    networks = stored(run)
    assert len(networks) == 6
    for network in networks.values():
        right = network["validation"].argmax(1) == digits["y_train"][network["validation_indices"]]
        assert network["fitness"] == right.mean()
        assert (network["role"], network["test"].shape) == ("search", (397, 10))
        assert network["format_version"] == 5
        assert json.loads(network["genome"])["features"]
        assert set(network["parents"].split()) <= set(networks)
    assert [path.name for path in run.rglob(".*")] == [".menndl-outputs"] and not list(run.glob("checkpoints/*"))


def test_every_network_reloads_and_reproduces_its_logits(fitted, digits):
    for network in stored(fitted[0]).values():
        model = menndl.load_model(network["path"], device="cpu")
        np.testing.assert_allclose(model.member_logits(digits["x_test"])[0], network["test"], atol=1e-4)


def test_the_model_needs_no_run_and_scores_what_fit_reported(fitted, digits, tmp_path):
    run, report = fitted
    model = menndl.load_model(shutil.copy(run / "model.h5", tmp_path))
    assert model.members == report.members
    assert (model.predict(digits["x_test"]) == digits["y_test"]).mean() == report.test_accuracy
    probabilities = model.predict_proba(digits["x_test"][:, None].astype(float))
    assert -np.log(probabilities[np.arange(397), digits["y_test"]]).mean() == pytest.approx(report.log_loss, abs=1e-4)
    assert model.predict(digits["x_test"][:0]).shape == (0,)
    with pytest.raises(MenndlError, match="training images are 8×8"):
        model.predict(np.zeros((2, 9, 9)))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file.h5"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), writing_hdf5(path) as file:
        file["half"] = 1 / 0
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_files_open_while_another_program_holds_them(run):
    fcntl = pytest.importorskip("fcntl")
    with (run / "data.h5").open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert len(menndl.ensemble(run, k=2).members) == 2


def test_the_journal_is_rebuilt_from_the_network_files(run):
    before = menndl.ensemble(run, k=4)
    (run / "journal.jsonl").unlink()
    assert menndl.status(run).trained == 6
    assert menndl.ensemble(run, k=4) == before


def test_a_torn_journal_loses_nothing(run, digits_file, quick):
    journal = run / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-150])
    assert menndl.status(run).trained == 6
    assert menndl.search(digits_file, run, networks=7, **quick).trained == len(network_files(run)) == 7


def test_a_skimmed_history_is_the_whole_one(run):
    whole, skimmed = load_history(Run(run)), load_history(Run(run), skim=True)
    assert len(whole.candidates) == 6
    assert skimmed == whole
    assert gc.isenabled()


def test_a_genome_that_is_damaged_in_the_journal_is_read_from_its_file_or_named(run):
    journal, best = run / "journal.jsonl", menndl.status(run).best
    journal.write_text(journal.read_text().replace('"readout"', '"r"'))
    assert menndl.status(run).best == best
    journal.write_text(re.sub(r',"crc32":"\w+"', "", journal.read_text()))
    with pytest.raises(MenndlError, match=f"dispatches {best.id} is damaged"):
        menndl.status(run)


def test_newer_and_damaged_files_are_named(run):
    with editing(run / "model.h5") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(MenndlError, match=r"version 99.*Upgrade"):
        menndl.load_model(run)
    (run / "data.h5").write_bytes((run / "data.h5").read_bytes()[:3000])
    with pytest.raises(MenndlError, match=r"data\.h5 is damaged"):
        menndl.ensemble(run)


@pytest.mark.parametrize("damage", [lambda whole: whole[:3000], lambda whole: bytes(len(whole))], ids=["cut", "zeroed"])
def test_a_damaged_network_is_named_and_skipped(run, damage, caplog):
    best, *others = menndl.ensemble(run).member_details
    Path(best.file).write_bytes(damage(Path(best.file).read_bytes()))
    assert menndl.ensemble(run, out=run / "model.h5").members == [each.id for each in others]
    assert f"{best.file} is damaged" in caplog.text


def test_a_cut_network_shows_in_the_status_and_is_trained_again(run, digits_file, quick):
    before, cut = stored(run), network_files(run)[-1]
    cut.write_bytes(cut.read_bytes()[:3000])
    status = menndl.status(run)
    assert (status.trained, status.damaged) == (5, [str(cut)])
    assert menndl.search(digits_file, run, **quick).damaged == []
    assert stored(run)[cut.stem]["genome"] == before[cut.stem]["genome"]


def test_what_a_kill_leaves_behind_is_cleared_or_passed_over(run, digits_file, quick, caplog):
    first, *_, last = network_files(run)
    last.unlink()
    litter = [
        first.with_name(f".{first.name}.0123abcd.tmp"),
        *(run / "checkpoints" / each.name for each in (first, last)),
    ]
    (run / "checkpoints").mkdir(exist_ok=True)
    for path in litter:
        path.write_text("half")
    assert menndl.search(digits_file, run, **quick).trained == 6
    assert not any(path.exists() for path in litter)
    assert "Its training starts again" in caplog.text


def test_top_k_opens_only_the_fittest_of_a_large_pool(run, monkeypatch):
    for limit in ("_MOST_NETWORKS", "_SHORTLIST"):
        monkeypatch.setattr(f"menndl.analysis.held_out.{limit}", 3)
    opened, original = set(), h5py.File
    monkeypatch.setattr(
        h5py, "File", lambda path, *more, **named: opened.add(path.stem) or original(path, *more, **named)
    )
    assert menndl.status(run).trained == 6
    assert not opened
    assert {*menndl.ensemble(run, k=2).members, "data"} < opened
    assert len(opened) == 4


def test_a_saved_ensemble_replaces_a_model_and_nothing_else(run, digits):
    report = menndl.ensemble(run, k=3, combine="vote", out=run / "model.h5")
    assert (menndl.load_model(run).predict(digits["x_test"]) == digits["y_test"]).mean() == report.test_accuracy
    for precious in (run / "data.h5", network_files(run)[0], run / "journal.jsonl", run):
        with pytest.raises(MenndlError, match="is not a model"):
            menndl.ensemble(run, out=precious)
