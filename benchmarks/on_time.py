"""Measure how well `fit` keeps its time on data that makes that hard, and how soon it stops at Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from threading import Thread

import numpy as np
import psutil
from machine import processor


def signals_with_gaps(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Make 3,900 noisy training signals with 14 labels, each for one sine. 15% of those labels are missing."""
    labels, steps = (rng.random((4400, 14)) < 0.3).astype(np.float32), np.arange(500)
    signals = 2 * rng.standard_normal((len(labels), len(steps)))
    for number, present in enumerate(labels.T):
        signals += present[:, None] * np.sin(steps * (0.1 + 0.13 * number) + rng.uniform(0, 7, (len(labels), 1)))
    labels[:3900][rng.random((3900, 14)) < 0.15] = np.nan
    return split(signals.astype(np.float32), labels, 3900)


def stripes(rng: np.random.Generator, count: int, side: int) -> dict[str, np.ndarray]:
    """Make images whose class is the direction of their stripes. Blotches keep them from being near copies."""
    images, labels = np.empty((count, side, side), np.uint8), np.arange(count) % 2
    for image, label in zip(images, labels, strict=True):
        wave = np.sin(np.linspace(0, rng.uniform(60, 120), side) + rng.uniform(0, 7))
        blotches = rng.standard_normal((16, 16)).repeat(side // 16, 0).repeat(side // 16, 1)
        image[:] = (128 + 25 * (wave[:, None] if label else wave) + 30 * blotches).clip(0, 255)
    return split(images, labels, count * 4 // 5)


def split(inputs: np.ndarray, labels: np.ndarray, at: int) -> dict[str, np.ndarray]:
    return {"x_train": inputs[:at], "y_train": labels[:at], "x_test": inputs[at:], "y_test": labels[at:]}


def private_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(each.rss - each.shared for each in map(psutil.Process.memory_info, [process, *process.children()]))
    return 0


def measure(arrays: dict[str, np.ndarray], seconds: int, cold: bool = False, ctrl_c_at: float | None = None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), **arrays)
        line = [sys.executable, "-m", "menndl", "fit", "data.npz", "--out", "run", f"--time={seconds}", "--seed=0"]
        environment, printed, peak = os.environ | ({"HF_HOME": folder} if cold else {}), [time.monotonic()], 0
        with Path(folder, "report.json").open("w+") as report:
            fit = psutil.Popen([*line, "--json"], cwd=folder, env=environment, stdout=report, stderr=subprocess.PIPE)
            Thread(target=lambda: [printed.append(time.monotonic()) for _ in fit.stderr]).start()
            while fit.poll() is None:
                peak = max(peak, private_bytes(fit))
                if ctrl_c_at and time.monotonic() - printed[0] > ctrl_c_at:
                    fit.send_signal(signal.SIGINT)
                    fit.wait()
                    return f"stopped {time.monotonic() - printed[0] - ctrl_c_at:.1f} s after Ctrl-C at {ctrl_c_at} s"
                time.sleep(0.1)
            times = [*printed, time.monotonic()]
            report.seek(0)
            auc = json.load(report)["test_metrics"]["auc"]
    silence = max(later - earlier for earlier, later in pairwise(times))
    return f"{times[-1] - times[0]:.1f} s of {seconds}, {peak / 1e9:.1f} GB, silent for {silence:.0f} s, AUC {auc:.4f}"


def main() -> None:
    rng = np.random.default_rng(0)
    print(processor())
    print("Signals with gaps:", measure(signals := signals_with_gaps(rng), 40))
    for moment in (10, 14, 25):
        print("Signals with gaps:", measure(signals, 40, ctrl_c_at=moment))
    print("200 images of 1,024 pixels:", measure(stripes(rng, 200, 1024), 30))
    print("100 images of 2,048 pixels:", measure(stripes(rng, 100, 2048), 30))
    print("1,000 images of 128 pixels, with no weights on disk:", measure(stripes(rng, 1000, 128), 60, cold=True))


if __name__ == "__main__":
    main()
