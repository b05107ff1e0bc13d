import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits

import menndl

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

QUICK = "epochs = 2\n[space]\nmax_macs = 400_000\n"


def pytest_configure():
    """Parallel test processes get cores of their own: torch's threads spin, and crawl on a core that they share."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = data.images[order].astype(np.uint8), data.target[order]
    return {"x_train": images[:1400], "y_train": labels[:1400], "x_test": images[1400:], "y_test": labels[1400:]}


@pytest.fixture(scope="session")
def digits_file(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, **digits)
    return path


@pytest.fixture(scope="session")
def quick_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "quick.toml"
    path.write_text(QUICK)
    return path


@pytest.fixture(scope="session")
def quick(quick_config):
    """Arguments for a search of a fraction of a second to a network, in this process."""
    return {"config": quick_config, "debug": True, "quiet": True, "device": "cpu"}


@pytest.fixture(scope="session")
def fitted(digits_file, quick, tmp_path_factory):
    """A finished run and its report, for tests that only read."""
    run = tmp_path_factory.mktemp("runs") / "fitted"
    return run, menndl.fit(digits_file, run, networks=6, seed=1, **quick)


@pytest.fixture
def run(fitted, tmp_path):
    """A copy of that run, for tests that change it."""
    return shutil.copytree(fitted[0], tmp_path / "run")
