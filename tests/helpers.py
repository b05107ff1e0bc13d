import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import psutil
import pytest
import torch

from menndl.genome.genes import Gene, Genome, Training
from menndl.store.checksums import write_checksummed
from menndl.task.classification import Classification
from menndl.task.inputs import Preprocessing
from menndl.training.examples import Examples, ImageSource

BIN = Path(sys.executable).parent
MENNDL = [sys.executable, "-m", "menndl"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
TASK = Classification(tuple(range(10)))
TRAINING = Training("adamw", 1.0, 1.0, 64, 0.0, 0.0, False)


def command(*arguments, launcher=(), **options):
    line = [*launcher, *MENNDL, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, check=False, **options)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def mpiexec(ranks):
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(BIN), os.environ["PATH"]]))
    assert launcher, "no mpiexec: install the mpich extra"
    return [launcher, "-n", str(ranks)]


@contextmanager
def started(*arguments, launcher=(), **options):
    """A command in the background, in a process group of its own."""
    line = [*launcher, *MENNDL, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with psutil.Popen(line, text=True, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()


def workers_of(process):
    found = []
    for each in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [each] if "menndl.runtime.child" in each.cmdline() else []
    return found


def training_workers(process, count):
    """Waits until they have mapped the run's images."""

    def mapped(worker):
        with suppress(psutil.Error):
            return any(each.path.endswith("train.npy") for each in worker.memory_maps())

    return wait_until(lambda: len(found := list(filter(mapped, workers_of(process)))) == count and found)


def have_ended(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_until(lambda: all(map(ended, processes)), seconds=20)


def wait_until(condition, seconds=90):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.05)
    return value


def network_files(run):
    return sorted(run.glob("networks/**/*.h5"))


def stored(run):
    """Each network's attributes and arrays, by id, read with h5py alone."""
    networks = {}
    for path in network_files(run):
        with h5py.File(path) as file:
            arrays = {split: logits[:] for split, logits in file["logits"].items()}
            arrays |= {name: file[name][:] for name in ("validation_indices", "learning_curve")}
            networks[file.attrs["id"]] = {**file.attrs, **arrays, "path": path}
    return networks


@contextmanager
def editing(path):
    """Open a stored file for changes, and then give it a checksum that fits them."""
    with h5py.File(path, "r+") as file:
        yield file
    write_checksummed(path, memoryview(path.read_bytes()))


def conv(channels, kernel=3, stride=1):
    return "conv", {"channels": channels, "kernel": kernel, "stride": stride}


RELU = ("activation", {"activation": "relu"})
NORM = ("norm", {"norm": "batch"})
POOL = ("pool", {"pooling": "max"})


def genome_of(*layers, readout="mean", training=TRAINING):
    return Genome(tuple(Gene(position, *layer) for position, layer in enumerate(layers)), readout, (), training)


def examples_of(images, labels, device="cpu"):
    """Grey images, normalised by their own mean and deviation."""
    preprocessing = Preprocessing((1, *images.shape[1:]), (float(images.mean()),), (float(images.std()),))
    return Examples.all_of(ImageSource(images[..., None], preprocessing, torch.device(device)), labels)
