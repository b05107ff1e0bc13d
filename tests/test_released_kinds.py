"""Runs of each task and kind of input that a release stored. tests/released/write_kinds.py makes the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released.write_kinds import KINDS

import menndl
from menndl.store.data_file import read_manifest
from menndl.store.run import Run

ARCHIVE = Path(__file__).with_name("released") / "kinds" / "1b64030.tar.xz"
QUIETLY = {"debug": True, "quiet": True, "device": "cpu"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("kinds"), filter="data")
    return folder


@pytest.fixture
def kind(unpacked, tmp_path, monkeypatch):
    """Copies one kind's folder, and gives its run and what the release recorded."""
    monkeypatch.chdir(tmp_path)

    def copied(name):
        shutil.copytree(unpacked / name, name)
        return Path(name, "run"), json.loads((unpacked / "kinds.json").read_text())[name]

    return copied


@pytest.mark.parametrize("name", [write.__name__ for write in KINDS])
def test_a_model_predicts_as_it_did_and_its_run_goes_on_with_its_own_reading(kind, name):
    run, recorded = kind(name)
    then, now = pd.DataFrame(recorded["predictions"]), menndl.predict(run, recorded["data"], probabilities=True)
    # Rows of a table are now named by their ids.
    pd.testing.assert_frame_equal(now.drop(columns="input"), then.drop(columns="input"), atol=1e-4, rtol=1e-3)

    data, images, trained = (run / "data.h5").read_bytes(), np.load(run / "cache/train.npy"), menndl.status(run).trained
    shutil.rmtree(run / "cache")
    status = menndl.search(recorded["data"], run, **recorded["flags"] | {"networks": trained + 1}, **QUIETLY)
    assert (status.trained, menndl.verify(run).damaged) == (trained + 1, [])
    np.testing.assert_array_equal(np.load(run / "cache/train.npy"), images, strict=True)
    assert ((run / "data.h5").read_bytes(), read_manifest(Run(run)).description) == (data, None)


def test_a_run_still_refuses_other_data_and_other_labels(kind):
    (run, recorded), (_, other) = kind("participants"), kind("large_images")
    table = pd.read_csv(recorded["data"])
    table.assign(label=table.label[::-1].to_numpy()).to_csv(recorded["data"], index=False)
    for data in (other["data"], recorded["data"]):
        with pytest.raises(menndl.MenndlError, match="different data"):
            menndl.search(data, run, networks=2, **QUIETLY)
