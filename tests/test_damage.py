"""Stored files that are damaged, lost, left behind or moved."""

import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import MENNDL, editing, network_files
from typer.testing import CliRunner

import menndl
from menndl import MenndlError
from menndl.cli.app import app
from menndl.errors import user_errors
from menndl.store.checkpoint_file import Checkpoint, TrainingState, read_checkpoint, write_checkpoint
from menndl.store.claim import claiming
from menndl.store.history import load_history
from menndl.store.run import Run


def with_one_bit_flipped(path, count):
    """Yield after each seeded flip. A third fall in the first kilobyte, where the headers are."""
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for turn in range(count):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole) if turn % 3 else min(1024, len(whole)))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        yield
    path.write_bytes(whole)


@pytest.mark.parametrize(
    "name", ["model.h5", "data.h5", "settings.json", "journal.jsonl", "network", "cache/train.npy", "cache/test.npy"]
)
def test_a_flipped_bit_is_refused_or_changes_no_answer(run, digits, name):
    network = Path(menndl.ensemble(run, k=1).best_single.file)
    path, images = network if name == "network" else run / name, digits["x_test"][:20]

    def answers():
        if name in ("model.h5", "network"):
            return menndl.load_model(path, device="cpu").predict_proba(images).tolist()
        if name.startswith("cache"):
            if damaged := menndl.verify(run).damaged:
                raise MenndlError(f"{damaged} is damaged")
            return np.load(path).tobytes()
        return asdict(menndl.ensemble(run, k=2)), Run(run).read_settings(), menndl.status(run).best

    before, named = answers(), 0
    for _ in with_one_bit_flipped(path, 30):
        try:
            now = answers()
        except MenndlError as error:
            now = str(error)
        assert now == before or str(path) in now
        named += menndl.verify(run).damaged == [str(path)]
    # A flip in the padding of a header, or in a line's end, may leave all that a file says as it was.
    assert named >= (30 if path.suffix == ".h5" else 25)
    assert menndl.verify(run).damaged == []


def test_a_flipped_checkpoint_starts_its_training_again(run):
    candidate, path = load_history(Run(run)).best()[0], run / "checkpoint.h5"
    write_checkpoint(path, candidate, Checkpoint(TrainingState(1, 0.5, False, []), {"w": np.ones(999)}, {}, {}))
    assert [read_checkpoint(path, candidate) for _ in with_one_bit_flipped(path, 30)] == [None] * 30
    assert read_checkpoint(path, candidate).state.step == 1


def test_large_files_have_their_logits_checked_alone(run, monkeypatch, caplog):
    monkeypatch.setattr("menndl.store.network_file._LARGEST_CHECKED_WHOLE", 0)
    best = menndl.ensemble(run, k=1).best_single
    with editing(Path(best.file)) as file:
        file["logits/test"][0, 0] += 1
    assert best.id not in menndl.ensemble(run).members
    assert "logits do not match" in caplog.text


def test_weights_that_do_not_give_their_logits_never_reach_a_model(run, digits, digits_file, quick, caplog):
    first = menndl.ensemble(run, method="greedy").member_details[0]
    with editing(Path(first.file)) as file:
        file["weights/classifier.weight"][0] *= -30
    report = menndl.fit(digits_file, run, **quick)
    assert first.id not in report.members
    assert f"{first.file} is damaged: its weights do not give its stored logits" in caplog.text
    assert (menndl.load_model(run).predict(digits["x_test"]) == digits["y_test"]).mean() == report.test_accuracy


def test_verify_on_the_command_line(run):
    assert CliRunner().invoke(app, ["verify", str(run)]).exit_code == 0
    (run / "model.h5").write_bytes((run / "model.h5").read_bytes()[:-1])
    done = CliRunner().invoke(app, ["verify", str(run / "model.h5")])
    assert (done.exit_code, "model.h5 is damaged" in done.stdout) == (2, True)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-99], lambda whole: whole[:128] + bytes(len(whole) - 128)])
def test_a_damaged_cache_and_model_are_refused_and_fit_writes_them_again(run, digits_file, quick, damage):
    cache, whole = run / "cache" / "train.npy", (run / "cache" / "train.npy").read_bytes()
    for path in (cache, run / "model.h5"):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MenndlError, match=r"train\.npy is damaged. Repeat"):
        menndl.retrain(run, copies=1, debug=True, quiet=True)
    with pytest.raises(MenndlError, match=r"train\.npy is damaged. Repeat"):
        menndl.supermodel(run, run / "merged.h5", quiet=True)
    menndl.fit(digits_file, run, **quick)
    assert (cache.read_bytes(), menndl.verify(run).damaged) == (whole, [])


def test_a_run_without_its_data_file_takes_only_its_own_data(run, digits, digits_file, quick, tmp_path):
    before = menndl.ensemble(run)
    (run / "data.h5").unlink()
    for changes in ({"x_train": digits["x_train"][:, ::-1]}, {"y_train": (digits["y_train"] + 1) % 10}):
        np.savez(tmp_path / "other.npz", **digits | changes)
        with pytest.raises(MenndlError, match=r"data\.h5 is gone"):
            menndl.search(tmp_path / "other.npz", run, **quick)
    menndl.search(digits_file, run, **quick)
    assert menndl.ensemble(run) == before


def test_runs_with_different_validation_images_are_never_scored_on_one_set(run, two_runs, caplog):
    with editing(run / "data.h5") as file:
        file.attrs["split"] = "moved by near copies"
    assert menndl.ensemble([run, two_runs[1]]).validation_accuracy is None
    assert "different validation images" in caplog.text


def test_disk_makes_room_before_the_images_are_decoded(run, digits_file, quick, monkeypatch):
    monkeypatch.setattr("menndl.store.disk_budget._FITTEST_KEPT", 1)
    (run / "model.h5").unlink()

    def used():
        return sum(path.stat().st_size for path in network_files(run))

    full, usage = used(), shutil.disk_usage(run)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=full - used()))
    with pytest.raises(MenndlError, match="Free some space"):
        menndl.search(digits_file, run, **quick)
    assert menndl.search(digits_file, run, disk="1kB", **quick).weights_dropped == 5


def test_what_killed_writers_leave_goes_with_the_next_write(run, digits_file, quick, tmp_path):
    (run / ".unpacked-abc").mkdir()
    litter = [run / ".model.h5.0123abcd.tmp", run / ".unpacked-abc" / "1.png", tmp_path / ".out.h5.0123abcd.tmp"]
    for path in litter:
        path.write_text("half")
    menndl.search(digits_file, run, **quick)
    menndl.ensemble(run, out=tmp_path / "out.h5")
    assert not any(map(Path.exists, litter))


def test_a_live_run_can_be_copied_and_says_when_it_is_moved(run, digits_file, quick, tmp_path):
    with claiming(Run(run)) as claim:
        assert menndl.search(digits_file, shutil.copytree(run, tmp_path / "copy"), **quick).trained == 6
        run.rename(tmp_path / "moved")
        with pytest.raises(MenndlError, match=f"was moved from {run} while process"):
            menndl.search(digits_file, tmp_path / "moved", **quick)
        with pytest.raises(MenndlError, match="was moved or deleted while this job was running"):
            claim.require_held()


def test_running_out_of_memory_is_a_message():
    torch = pytest.importorskip("torch")
    for allocate in (np.empty, torch.empty):
        with pytest.raises(MenndlError, match="not enough memory"), user_errors():
            allocate(2**58)


def test_ctrl_c_while_the_command_starts_leaves_no_traceback():
    line = [sys.executable, "-X", "importtime", *MENNDL[1:], "inspect", "digits"]
    with subprocess.Popen(
        line,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        # A shell's background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(each for each in process.stderr if "numpy" in each)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGINT
