"""The line that says where a figure was measured."""

import platform
from pathlib import Path

import joblib
import torch

from menndl.training.step import training_dtype


def processor(cores: int | None = None) -> str:
    """Name the processor, and the `cores` that are used of it, which by default are all."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    # Virtual machines give one name to generations that differ in this, and it doubles the speed.
    native = " with bfloat16" if training_dtype(torch.device("cpu")) == torch.bfloat16 else ""
    cores = cores or joblib.cpu_count()
    return f"{cores} {'core' if cores == 1 else 'cores'} of {name}{native}"


def describe_machine(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    dtype = str(training_dtype(device)).removeprefix("torch.")
    return f"{name}, trains in {dtype}; torch {torch.__version__}, Python {platform.python_version()}"
