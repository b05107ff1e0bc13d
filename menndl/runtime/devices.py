"""Tell GPUs apart, and find out whether one that torch counts can really be used."""

import os
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from menndl.errors import first_line
from menndl.store.staging import private_folder

_MIOPEN_FOLDERS = ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR")


def visible_gpus() -> tuple[str, ...]:
    """Identify this process's GPUs. Their numbers would not do, since schedulers renumber them for each rank."""
    return tuple(map(identity, range(torch.cuda.device_count())))


def identity(number: int) -> str:
    try:
        properties = torch.cuda.get_device_properties(number)
    except (RuntimeError, torch.cuda.DeferredCudaCallError):
        # The worker that is given it will say what is wrong.
        return f"unusable {number}"
    return f"{properties.uuid} {getattr(properties, 'pci_bus_id', '')}"


def why_unusable(device: str) -> str | None:
    """Run a kernel on a GPU. If that fails, give the cause and the remedy."""
    _set_up_miopen()
    try:
        _run_a_kernel(device)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause, built_for = first_line(error), f"ROCm {torch.version.hip}" if torch.version.hip else None
        remedy = (
            "Another program may hold it: ask the scheduler for a GPU of your own"
            if "out of memory" in cause or "busy or unavailable" in cause
            else f"torch {torch.__version__} is built for {built_for or f'CUDA {torch.version.cuda}'}: "
            "install a build that suits this driver and card, from pytorch.org"
        )
        return f"{device} cannot run a kernel ({cause}). {remedy}, or use --device cpu"
    return None


def _run_a_kernel(device: str) -> None:
    ones = torch.ones(1, 1, 3, 3, device=device)
    functional.conv2d(ones, ones).item()


def _set_up_miopen() -> None:
    """Have MIOpen keep tensors channels-last, and its databases on this node: in a home folder their locks fail."""
    if torch.version.hip:
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    if torch.version.hip and (folder := private_folder(Path(tempfile.gettempdir()))):
        (folder / "miopen").mkdir(exist_ok=True)
        for variable in _MIOPEN_FOLDERS:
            os.environ.setdefault(variable, str(folder / "miopen"))
