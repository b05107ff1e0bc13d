"""Which MPI library is installed, and whose launcher is on the path. Neither is started."""

import shutil
import subprocess
from typing import Literal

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


def installed_launcher() -> Family:
    """Name the kind of launcher that the library needs, or `site` if it is not known or not there."""
    try:
        mpi = load_mpi()
    except MenndlError:
        return "site"
    # Cray's MPICH has a launcher of its own.
    return "site" if "CRAY" in mpi.Get_library_version().upper() else _VENDORS.get(mpi.get_vendor()[0], "site")


def launcher_on_path() -> tuple[str, Family] | None:
    if not (path := shutil.which("mpiexec")):
        return None
    try:
        said = subprocess.run([path, "--version"], capture_output=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    return path, next((family for mark, family in _LAUNCHER_MARKS.items() if mark in said), "site")
