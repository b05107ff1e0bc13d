"""Which MPI library is installed, and whose launcher is on the path. Neither is started."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from menndl.errors import MenndlError
from menndl.runtime.world import load_mpi

Family = Literal["mpich", "openmpi", "site"]
_VENDORS: dict[str, Family] = {"MPICH": "mpich", "Intel MPI": "mpich", "MVAPICH": "mpich", "Open MPI": "openmpi"}
_LAUNCHER_MARKS: dict[str, Family] = {
    "HYDRA": "mpich",
    "Intel(R) MPI": "mpich",
    "Open MPI": "openmpi",
    "OpenRTE": "openmpi",
}


def library_name() -> str:
    vendor, version = load_mpi().get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def library_file() -> str | None:
    """Find the file of the library that mpi4py has loaded. macOS does not tell."""
    with suppress(AttributeError, psutil.Error):
        paths = (each.path for each in psutil.Process().memory_maps())
        return next((path for path in paths if Path(path).name.startswith(("libmpi.", "libmpi_", "libmpich"))), None)
    return None


def is_cray_library() -> bool:
    with suppress(MenndlError):
        return "CRAY" in load_mpi().Get_library_version().upper()
    return False


def site_advice(for_a_scheduler: bool = False) -> Iterator[str]:
    """Name what would keep the loaded library from joining ranks on this cluster, with the remedy."""
    name, file, on_a_cray = library_name(), library_file(), any(map(os.environ.get, ("CRAYPE_VERSION", "PE_ENV")))
    on_a_cluster = for_a_scheduler or on_a_cray or any(map(shutil.which, ("sbatch", "bsub", "qsub")))
    if on_a_cluster and file and Path(file).parent == Path(sys.prefix, "lib").resolve():
        yield (
            "This MPI library belongs to the Python environment, and hides the cluster's own. For several nodes, "
            "use an environment without the `mpich` extra, and load the site's MPI module."
        )
    if on_a_cray and not is_cray_library():
        yield "This is a Cray, whose launcher needs Cray's library. Run `module load cray-mpich-abi`."
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED", "1" * on_a_cray) == "1":
        yield "Set MPICH_GPU_SUPPORT_ENABLED=0. No message holds GPU memory, and Cray's MPI may abort with it on."
    if name.startswith("Intel MPI") and shutil.which("srun") and not os.environ.get("I_MPI_PMI_LIBRARY"):
        yield "Under srun, Intel MPI needs I_MPI_PMI_LIBRARY to name Slurm's libpmi2.so, as in /usr/lib64/libpmi2.so."


def installed_launcher() -> Family:
    """Name the kind of launcher that the library needs, or `site` if it is not known or not there."""
    try:
        mpi = load_mpi()
    except MenndlError:
        return "site"
    # Cray's MPICH has a launcher of its own.
    return "site" if is_cray_library() else _VENDORS.get(mpi.get_vendor()[0], "site")


def launcher_on_path() -> tuple[str, Family] | None:
    if not (path := shutil.which("mpiexec")):
        return None
    try:
        said = subprocess.run([path, "--version"], capture_output=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    return path, next((family for mark, family in _LAUNCHER_MARKS.items() if mark in said), "site")
