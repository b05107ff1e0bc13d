"""Copies of the images on a node's own disk."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import menndl
from menndl.store import staging
from menndl.store.image_cache import map_images
from menndl.store.run import Run


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A node's disk, beside a run that seems to be on Lustre."""
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(disk))
    monkeypatch.setattr(staging, "file_system_of", lambda path: "xfs" if path == disk else "lustre")
    return disk


def staged(run):
    return staging.map_staged_images(Run(run), "train", lambda: None)


def test_a_nodes_workers_share_one_copy_until_the_cache_changes(run, disk):
    with ThreadPoolExecutor(4) as workers:
        mapped = list(workers.map(staged, [run] * 4))
    [copy] = disk.glob("*/*.npy")
    assert {Path(each.filename) for each in mapped} == {copy}
    np.testing.assert_array_equal(mapped[0], map_images(Run(run), "train"))
    np.save(Run(run).cache("train"), changed := 16 - mapped[0])
    np.testing.assert_array_equal(staged(run), changed)


def test_a_search_reads_the_copy_and_leaves_none(run, disk, digits_file, quick, monkeypatch):
    copied, copy = [], staging._copy
    monkeypatch.setattr(staging, "_copy", lambda *given: copied.append(given[0].name) or copy(*given))
    assert menndl.search(digits_file, run, networks=7, **quick).trained == 7
    assert (copied, list(disk.glob("*/*.npy"))) == (["train.npy", "test.npy"], [])


def test_a_disk_that_is_too_small_is_named_and_passed_over(run, disk, monkeypatch, caplog):
    monkeypatch.setattr(staging, "_MOST_OF_FREE_SPACE", 0)
    assert Path(staged(run).filename) == Run(run).cache("train")
    assert "may be too small" in caplog.text


def test_nothing_is_staged_from_a_local_disk_or_into_a_folder_that_others_can_enter(run, tmp_path, monkeypatch):
    assert staging.file_system_of(Path("/proc/self")) == "proc"
    assert Path(staged(run).filename) == Run(run).cache("train")
    monkeypatch.setenv("MENNDL_SCRATCH", str(tmp_path))
    own = tmp_path / f"menndl-{os.getuid()}"
    assert Path(staged(run).filename).parent == own
    own.chmod(0o777)
    assert Path(staged(run).filename) == Run(run).cache("train")
