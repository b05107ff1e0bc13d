"""The line that says where a figure was measured."""

import platform
from pathlib import Path

import joblib
import torch

from menndl.training.precision import training_dtype


def describe_machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{processor}, {joblib.cpu_count()} cores"
    dtype = str(training_dtype(device)).removeprefix("torch.")
    return f"{name}, trains in {dtype}; torch {torch.__version__}, Python {platform.python_version()}"
