"""Time `status` and `ensemble` on a run of many networks, and count the network files that they open.

A few networks are trained. The rest are copies of their files under new ids, with the journal's lines to match.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest import mock

import h5py
import psutil
from machine import processor

import menndl
from menndl.store.history import load_history
from menndl.store.journal import Dispatched, Journal, Reported
from menndl.store.run import Run, network_id

TRAINED = 12


def grow(run: Run, networks: int) -> None:
    (config := run.folder / "brief.toml").write_text("epochs = 1")
    menndl.search("digits", run.folder, networks=TRAINED, seed=0, config=config, quiet=True)
    history, settings = load_history(run), run.read_settings()
    numbers = range(history.next_number(), history.next_number() + networks - TRAINED)
    with closing(Journal(run.journal)) as journal:
        for number, (original, _) in zip(numbers, cycle(history.trained())):
            name = network_id(settings, number)
            run.network(name).parent.mkdir(exist_ok=True)
            os.link(run.network(original.id), run.network(name))
            journal.append(Dispatched(time.time(), replace(original, id=name, training_id=name)))
            journal.append(Reported(time.time(), replace(history.trials[original.id], id=name)))


def seconds_of(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "menndl", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=10_000)
    networks = parser.parse_args().networks
    with tempfile.TemporaryDirectory() as folder:
        grow(Run(Path(folder)), networks)
        before = psutil.Process().memory_info().rss
        history = load_history(Run(Path(folder)))
        memory = psutil.Process().memory_info().rss - before
        print(f"{processor()}; {len(history.sizes):,} networks, whose history takes {memory / 1e6:.0f} MB")
        for name, flags in (("status", ()), ("ensemble", ("--method", "top-k", "-k", "8"))):
            times = [seconds_of(name, folder, *flags) for _ in range(7)]
            with mock.patch("h5py.File", wraps=h5py.File) as opening:
                getattr(menndl, name)(folder)
            opened = {call.args[0] for call in opening.call_args_list if "networks" in call.args[0].parts}
            spread = f"{min(times):.2f} to {max(times):.2f}"
            print(f"{name}: {statistics.median(times):.2f} s ({spread}), {len(opened)} network files opened")


if __name__ == "__main__":
    main()
