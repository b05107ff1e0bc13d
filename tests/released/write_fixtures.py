"""Write the runs and models that hold a release, with what that release says about them.

Run it with the release first on the path, and never again for the same release:

    git worktree add ../release COMMIT
    PYTHONPATH=../release:tests python tests/released/write_fixtures.py tests/released/COMMIT

It uses the public interface alone. The images and the backbone's weights are drawn here, and are no one else's data.
"""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from interface import describe_interface, results_of
from write_kinds import write_kinds

import menndl

QUIETLY = {"quiet": True, "device": "cpu"}
SPACE = "[space]\nchannels = [4, 6, 8, 12]\nunits = [8]\nmax_macs = 60_000\nmax_parameters = 4000\n"
RUNS = ("fast", "paper", "heirs", "thinned", "stopped")
MODELS = ("fast/model.h5", "vote.h5", "supermodel.h5", "static.h5", "dynamic.h5")


def draw_strokes(count, rng):
    """Noisy images of 10×10 with one stroke, which is flat, upright or slanting."""
    names = np.array(["flat", "upright", "slanting"])
    labels, images = np.arange(count) % 3, rng.normal(80, 30, (count, 10, 10))
    for image, label in zip(images, labels, strict=True):
        down, across = np.array([(0, 1), (1, 0), (1, 1)])[label, :, None] * np.arange(5)
        image[rng.integers(6) + down, rng.integers(6) + across] += 90
    return images.clip(0, 255).astype(np.uint8), names[labels]


def fit(name, settings, **flags):
    Path("settings.toml").write_text(settings + SPACE)
    return menndl.fit("data.npz", name, config="settings.toml", debug=True, **QUIETLY, **flags)


def interrupt_second_training():
    while not list(Path("stopped").glob("networks/*/*.h5")):
        time.sleep(0.01)
    time.sleep(menndl.networks("stopped").seconds[0] / 2)
    os.kill(os.getpid(), signal.SIGUSR1)


def write_runs():
    fit("fast", "epochs = 8\n", networks=5, seed=1)
    menndl.retrain("fast", copies=2, debug=True, **QUIETLY)
    fit("paper", "epochs = 8\n", networks=3, seed=2, protocol="paper")
    fit("heirs", 'epochs = 4\ninherit = "always"\npopulation = 2\n', networks=6, seed=3)
    assert menndl.networks("heirs").parents.map(len).any()
    fit("thinned", "epochs = 2\n", networks=10, seed=4, disk=1)
    threading.Thread(target=interrupt_second_training).start()
    with suppress(SystemExit):
        fit("stopped", "epochs = 15\n", networks=2, seed=5)
    [checkpoint] = Path("stopped").glob("checkpoints/*.h5")
    with h5py.File(checkpoint) as file:
        assert json.loads(file.attrs["position"])["learning_curve"], "the signal came too soon: try again"


def write_models():
    menndl.ensemble("fast", k=3, combine="vote", out="vote.h5")
    menndl.supermodel("fast", "supermodel.h5", k=3, max_macs=60_000, epochs=4, **QUIETLY)
    for selection in ("static", "dynamic"):
        paper = {"protocol": "paper", "recipe": "search", "sparsity": 0, "selection": selection}
        assert menndl.supermodel("fast", f"{selection}.h5", k=2, **paper, **QUIETLY).selection == selection


def main(out):
    socket.gethostname = lambda: "laptop"
    rng = np.random.default_rng(0)
    (x_train, y_train), (x_test, y_test) = draw_strokes(360, rng), draw_strokes(60, rng)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        os.chdir(folder)
        np.savez("data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        write_runs()
        write_models()
        for path in [Path("settings.toml"), *Path().glob("*/report.html")]:
            path.unlink()
        np.savez("probabilities.npz", **{name: menndl.load_model(name).predict_proba(x_test) for name in MODELS})
        Path("results.json").write_text(json.dumps({run: results_of(run) for run in RUNS}))
        Path("interface.json").write_text(json.dumps(describe_interface(Path(folder), Path(scratch))))
        shutil.make_archive(str(out), "xztar")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_kinds()
        shutil.make_archive(str(out.with_name("kinds") / out.name), "xztar")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
