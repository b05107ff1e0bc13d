import json
import subprocess
import sys
import time
from pathlib import Path

import h5py

from menndl.genome.genes import Gene, Genome, Training

BIN = Path(sys.executable).parent
MENNDL = [sys.executable, "-m", "menndl"]
TRAINING = Training("adamw", 1.0, 1.0, 64, 0.0, 0.0, False)


def command(*arguments, launcher=(), **options):
    line = [*launcher, *MENNDL, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, check=False, **options)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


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


def conv(channels, kernel=3, stride=1):
    return "conv", {"channels": channels, "kernel": kernel, "stride": stride}


RELU = ("activation", {"activation": "relu"})
NORM = ("norm", {"norm": "batch"})
POOL = ("pool", {"pooling": "max"})


def genome_of(*layers, readout="mean", training=TRAINING):
    return Genome(tuple(Gene(position, *layer) for position, layer in enumerate(layers)), readout, (), training)
