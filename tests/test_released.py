"""What earlier releases stored and promised. tests/released/write_fixtures.py makes the archives."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import network_files, stored
from released.interface import describe_interface, results_of

import menndl
from menndl.genome.genes import STAGE
from menndl.genome.space import OPTIONAL
from menndl.store.history import load_history
from menndl.store.run import Run

RELEASES = ("a567ae5", "1b64030", "8b2f433")
ARCHIVES = [Path(__file__).with_name("released") / f"{commit}.tar.xz" for commit in RELEASES]
RUNS = ("fast", "paper", "heirs", "thinned", "stopped")
# CHANGELOG.md gives the upgrade step.
WITHDRAWN = {
    "setting .stop_early",
    "setting .breed_for",
    *(f"stored {kind} preprocessing.class_names" for kind in ("data", "model", "network")),
}
QUIETLY = {"debug": True, "quiet": True, "device": "cpu"}


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0], autouse=True)
def release(request, tmp_path, monkeypatch):
    """Each test works in its own copy of the release's files."""
    shutil.unpack_archive(request.param, tmp_path / "release", filter="data")
    monkeypatch.chdir(tmp_path / "release")
    return request.param.name.partition(".")[0]


# For what only the first release lacked or did wrongly.
first_release = pytest.mark.parametrize("release", ARCHIVES[:1], ids=["a567ae5"], indirect=True)


def assert_keeps(now, then, where=""):
    """A later release may add keys, and nothing else."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_keeps(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for position, pair in enumerate(zip(now, then, strict=True)):
            assert_keeps(*pair, f"{where}[{position}]")
    elif where.endswith(("temperature", "log_loss", "calibration_error")):
        # a567ae5 found the temperature in steps of 0.6%, and one such step moves a probability by up to 0.002.
        assert now == pytest.approx(then, rel=0.006, abs=2e-3), where
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), where


def contents(run):
    return {path: path.read_bytes() for path in network_files(Path(run))}


def test_every_name_argument_flag_setting_and_key_is_still_there(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    promised = json.loads(Path("interface.json").read_text())
    assert sorted(set(promised) - WITHDRAWN - set(describe_interface(Path.cwd(), scratch))) == []


@pytest.mark.parametrize("run", RUNS)
def test_a_run_opens_whole_and_gives_the_results_that_it_gave(run, release):
    now, then = results_of(run), json.loads(Path("results.json").read_text())[run]
    if (run, release) == ("heirs", "a567ae5"):
        # Its top two were a parent and its own heir, which a test below corrects.
        del then["top"]
    if (run, release) == ("heirs", "1b64030"):
        # Its networks tie in fitness, and the lower loss now ranks first, as the changelog says.
        best, outcomes = now["status"]["best"], {each.id: own for each, own in load_history(Run(Path(run))).trained()}
        earlier = outcomes[then["status"].pop("best")["id"]]
        assert best["fitness"] == earlier.fitness and outcomes[best["id"]].loss < earlier.loss
    if release == "1b64030":
        # Its cutoffs were fitted on the examples that chose the members, and covered too little.
        then["top"].pop("cutoffs")
    assert_keeps(now, then)
    images = np.load("data.npz")["x_test"]
    for network in stored(Path(run)).values():
        if "weights_dropped" not in network:
            logits = menndl.load_model(network["path"], device="cpu").member_logits(images)[0]
            np.testing.assert_allclose(logits, network["test"], atol=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_passes_verification_with_or_without_checksums(run, release):
    found = menndl.verify(run)
    assert (found.damaged, found.without_checksum > len(network_files(Path(run)))) == ([], release == "a567ae5")


def test_every_model_predicts_as_it_did():
    images = np.load("data.npz")["x_test"]
    for name, probabilities in np.load("probabilities.npz").items():
        model = menndl.load_model(name, device="cpu")
        np.testing.assert_allclose(model.predict_proba(images), probabilities, atol=1e-4, err_msg=name)
        assert (
            model.predict(images).tolist()
            == np.array(["flat", "slanting", "upright"])[probabilities.argmax(1)].tolist()
        )


@first_release
def test_a_damaged_model_without_a_checksum_gets_a_message():
    model = Path("fast/model.h5")
    model.write_bytes(model.read_bytes().replace(b"classifier.bias", b"classifier.bIas"))
    with pytest.raises(menndl.MenndlError, match="damaged"):
        menndl.load_model(model)


def test_a_stopped_training_goes_on_from_its_checkpoint():
    before, [checkpoint] = contents("stopped"), Path("stopped").glob("checkpoints/*.h5")
    with h5py.File(checkpoint) as file:
        epochs_so_far = json.loads(file.attrs["position"])["learning_curve"]
    status = menndl.search("data.npz", "stopped", **QUIETLY)
    assert (status.state, status.trained, status.failed, status.interrupted) == ("finished", 2, 0, 0)
    assert before.items() < contents("stopped").items()
    curve = stored(Path("stopped"))[checkpoint.stem]["learning_curve"]
    assert (len(curve), curve[: len(epochs_so_far)].tolist()) == (15, epochs_so_far)
    assert curve[len(epochs_so_far), 1] < curve[0, 1]


@pytest.mark.parametrize("run", ["fast", "paper", "thinned"])
def test_a_run_extends_and_gets_a_new_model_and_report(run):
    before, trained = contents(run), menndl.status(run).trained
    report = menndl.fit("data.npz", run, networks=trained + 1, **QUIETLY)
    assert menndl.status(run).trained == trained + 1
    assert before.items() < contents(run).items()
    data = np.load("data.npz")
    assert (menndl.load_model(run).predict(data["x_test"]) == data["y_test"]).mean() == report.test_accuracy > 0.8
    assert Path(run, "report.html").exists()


def test_runs_pool_with_a_new_one_into_an_ensemble_and_a_supermodel():
    Path("brief.toml").write_text("epochs = 8\n[space]\nmax_macs = 200_000")
    menndl.search("data.npz", "new", networks=1, seed=9, config="brief.toml", **QUIETLY)
    runs, data = ["fast", "paper", "new"], np.load("data.npz")
    pooled = menndl.ensemble(runs, k=9, out="pooled.h5")
    assert set(pooled.members) == set(menndl.networks(runs).query("role == 'search'").id)
    merged = menndl.supermodel(["stopped", "new"], "merged.h5", k=2, tau=0, quiet=True, device="cpu")
    for name, report in (("pooled.h5", pooled), ("merged.h5", merged)):
        assert (menndl.load_model(name).predict(data["x_test"]) == data["y_test"]).mean() == report.test_accuracy > 0.8


@first_release
def test_a_run_pools_with_a_pretrained_one_and_itself_stays_from_scratch(backbone):
    Path("brief.toml").write_text("[space]\nmax_macs = 20_000_000")
    menndl.search("data.npz", "new", networks=1, seed=9, pretrained=backbone, config="brief.toml", **QUIETLY)
    data, report = (
        np.load("data.npz"),
        menndl.ensemble(["fast", "new"], k=menndl.status("fast").trained + 1, out="both.h5"),
    )
    assert menndl.status("new").best.id in report.members
    assert (menndl.load_model("both.h5").predict(data["x_test"]) == data["y_test"]).mean() == report.test_accuracy > 0.8
    assert menndl.ensemble(["fast", "new"], method="greedy").test_accuracy > 0.8
    with pytest.raises(menndl.MenndlError, match="pretrained = none"):
        menndl.search("data.npz", "fast", networks=9, pretrained="auto", **QUIETLY)


def test_copies_are_added_to_those_that_the_release_trained():
    before = menndl.ensemble("fast", method="top1x").members
    assert menndl.retrain("fast", copies=3, **QUIETLY)[:2] == before


@first_release
def test_an_heir_is_one_lineage_with_its_parent_and_is_retrained_at_the_full_rate(caplog):
    first, _, second, _ = networks = menndl.networks("heirs").id.tolist()
    assert menndl.ensemble("heirs").members == [second, first]
    assert not caplog.text
    assert sorted(menndl.ensemble("heirs", k=4).members) == networks
    assert "Only 2 networks were trained independently" in caplog.text
    with pytest.raises(menndl.MenndlError, match="only 2 independently"):
        menndl.ensemble("heirs", k=5)

    # The parents tie with their heirs, so they must go for an heir to be the best.
    for path in network_files(Path("heirs"))[::2]:
        path.unlink()
    assert "lr*0.5" in menndl.status("heirs").best.description
    [copy] = menndl.retrain("heirs", copies=1, **QUIETLY)
    assert "lr*1 " in stored(Path("heirs"))[copy]["description"]


@first_release
def test_a_run_goes_on_in_the_space_and_with_the_selection_that_it_began_with():
    settings = Run(Path("fast")).read_settings()
    assert (settings.predictor, settings.finals) == (False, False)
    assert not any(map(settings.space.has, OPTIONAL)) and not settings.space.allows(STAGE)
    Path("brief.toml").write_text("epochs = 0.1")
    menndl.search("data.npz", "new", networks=1, from_run="heirs", config="brief.toml", **QUIETLY)
    assert "conv3x8" in menndl.status("new").best.description
