"""File systems that refuse `flock`, by a preloaded library that reaches HDF5's own calls too."""

import errno
import os
import shutil
import subprocess
import sys

import h5py
import pytest
from helpers import command, mpiexec
from huggingface_hub import constants, scan_cache_dir

import menndl
from menndl.genome.backbones import BACKBONES
from menndl.store.hub import load_pretrained

ENOTSUPP = 524
REFUSING_FLOCK = f"#include <errno.h>\nint flock(int file, int operation) {{ errno = {ENOTSUPP}; return -1; }}"


@pytest.fixture
def without_locks(tmp_path):
    """The environment of a node on which no file can be locked, and whose caches are empty."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path / "refusing_flock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=REFUSING_FLOCK, text=True, check=True)
    (tmp_path / "scratch").mkdir()
    folders = {"HF_HOME": "home", "HF_HUB_CACHE": "hub", "MPLCONFIGDIR": "charts", "MENNDL_SCRATCH": "scratch"}
    places = {variable: str(tmp_path / name) for variable, name in folders.items()}
    return os.environ | places | {"LD_PRELOAD": str(library)}


def test_two_ranks_read_hdf5_download_train_and_report(without_locks, backbone, digits, tmp_path):
    with h5py.File(data := tmp_path / "digits.h5", "w") as file:
        for name, values in digits.items():
            file[name] = values[:100]
    opening = [sys.executable, "-c", "import h5py, sys; h5py.File(sys.argv[1])", data]
    assert f"errno = {ENOTSUPP}" in subprocess.run(opening, env=without_locks, capture_output=True, text=True).stderr

    (config := tmp_path / "brief.toml").write_text("epochs = 1\n[space]\nmax_macs = 60_000_000")
    flags = "--config", config, "--networks", 1, "--workers", 1, "--device", "cpu", "--pretrained", backbone
    done = command("fit", data, "--out", tmp_path / "run", *flags, launcher=mpiexec(2), env=without_locks)
    assert done.returncode == 0, done.stderr
    assert "Downloading" in done.stderr and "has no file locks" in done.stderr
    assert (tmp_path / "run" / "report.html").exists() and (tmp_path / "run" / "backbones").exists()
    assert not menndl.verify(tmp_path / "run").damaged


@pytest.fixture(params=[ENOTSUPP, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def refusing_flock(request, monkeypatch):
    """Makes Python's `flock` fail from now on."""

    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    return lambda: monkeypatch.setattr("fcntl.flock", flock)


def test_a_download_is_one_that_the_hubs_client_knows(refusing_flock, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    refusing_flock()
    assert menndl.download(backbone) == [backbone]
    assert load_pretrained(backbone, offline=True).sha256 == BACKBONES[backbone].sha256
    [repository] = scan_cache_dir(tmp_path / "hub").repos
    assert [each.commit_hash for each in repository.revisions] == [BACKBONES[backbone].revision]


def test_a_search_goes_on_without_staging(refusing_flock, run, digits_file, quick, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MENNDL_SCRATCH", str(tmp_path))
    refusing_flock()
    assert menndl.search(digits_file, run, networks=7, **quick).trained == 7
    assert "has no file locks" in caplog.text
