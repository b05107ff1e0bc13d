"""Check a GPU in under ten minutes, with no download: the CUDA tests, the step with a profile, and a two-minute fit."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
CUDA_TESTS = [f"tests/test_{name}.py" for name in ("gpu_steps", "nccl", "training", "supermodel")]


def write_made_up_images(path: Path) -> None:
    """Write as many images as CIFAR-10 has, of its size. Each class is a faint pattern in noise."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(24, size=(10, 8, 8, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    labels = rng.integers(10, size=60_000)
    images = rng.integers(232, size=(len(labels), 32, 32, 3), dtype=np.uint8) + patterns[labels]
    np.savez(path, x_train=images[:50_000], y_train=labels[:50_000], x_test=images[50_000:], y_test=labels[50_000:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the logs and the run")
    parser.add_argument("--data", type=Path, help="CIFAR-10, for its accuracy. By default made-up images")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--time", default="2m")
    arguments = parser.parse_args()
    out, device = arguments.out.resolve(), ("--device", arguments.device)
    out.mkdir(parents=True)
    if not arguments.data:
        write_made_up_images(out / "made-up.npz")
    data = arguments.data.resolve() if arguments.data else out / "made-up.npz"
    fit = "fit", data, "--out", out / "run", "--time", arguments.time, "--pretrained", "none", "--seed", "0"
    # The limits add up to less than ten minutes.
    stages = {
        "doctor": (50, "-m", "menndl", "doctor", out, *device),
        "tests": (200, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", *CUDA_TESTS),
        "step": (130, "benchmarks/step_time.py", *device, "--rounds", "3", "--seconds", "0.5", "--profile"),
        "fit": (190, "-m", "menndl", *fit, *device),
    }
    outcomes = {}
    for name, (seconds, *line) in stages.items():
        began = time.monotonic()
        with (out / f"{name}.log").open("w") as log:
            limited = ["timeout", "--kill-after=5", str(seconds), sys.executable, "-u", *line]
            status = subprocess.run(limited, cwd=ROOT, stdout=log, stderr=log, check=False).returncode
        outcomes[name] = status, time.monotonic() - began
        print(f"## {name}", *(out / f"{name}.log").read_text().splitlines()[-40:], sep="\n", flush=True)
    for name, (status, seconds) in outcomes.items():
        print(f"{name}: exit status {status} after {seconds:.0f} s")
    sys.exit(any(status for status, _ in outcomes.values()))


if __name__ == "__main__":
    main()
