"""The only module that imports MPI, and only under a launcher: a worker that imported it would hang the job."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import psutil

from menndl.errors import MenndlError, first_line

Value = TypeVar("Value")

# Not SLURM_NTASKS: a batch script has that, and may well run one plain process.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Set by launchers that give no size, such as jsrun and Cray's PALS.
_RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID")
# Any launcher that a shell starts changes one of these.
_LAUNCH_VARIABLES = (*_SIZE_VARIABLES, *_RANK_VARIABLES, "PMI_FD", "PMIX_NAMESPACE", "MPI_LOCALNRANKS", "SLURM_STEP_ID")
_INSTALL = (
    "Load the cluster's MPI module, which on a Cray is cray-mpich-abi, or on a laptop install menndl's `mpich` extra."
)
_SECONDS_TO_FORWARD_OUTPUT = 0.3


class World:
    """Messages between ranks that never block: a blocking `recv` spins a core, and `send` waits for its receiver."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        # Our own communicator, so that a program which calls us can use MPI too.
        self._comm = mpi.COMM_WORLD.Dup()
        self._sending: list[tuple[int, Any]] = []
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        # Only under Open MPI's `--with-ft ulfm`. Elsewhere the launcher ends a job that loses a rank.
        self._outlives_ranks = os.environ.get("OMPI_MCA_mpi_ft_enable", "").lower() in ("1", "true")  # noqa: SIM112
        self.dead_ranks: set[int] = set()

    def gather(self, value: Value) -> list[Value]:
        return self._comm.allgather(value)

    def gather_on_node(self, value: Value) -> tuple[list[Value], int]:
        """Gather the values of this node's ranks, and return them with this rank's position."""
        node = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        gathered = node.allgather(value), node.rank
        node.Free()
        return gathered

    def send(self, rank: int, message: object) -> None:
        """Send without waiting. A message to a dead rank is dropped."""
        if rank not in self.dead_ranks:
            with self._surviving_deaths():
                self._sending.append((rank, self._comm.isend(message, rank)))

    def poll(self) -> list[tuple[int, Any]]:
        self._advance_sends()
        status, messages = self._mpi.Status(), []
        with self._surviving_deaths():
            # The first probe may only drive progress. Probing also gives the size, without which `irecv` truncates.
            while found := self._comm.improbe(status=status) or self._comm.improbe(status=status):
                messages.append((status.source, found.recv()))
        return messages

    def flush(self) -> None:
        while self._sending:
            self._advance_sends()

    def _advance_sends(self) -> None:
        if self._outlives_ranks and self._comm.Ack_failed() > len(self.dead_ranks):
            failed, everyone = self._comm.Get_failed(), self._comm.Get_group()
            self.dead_ranks = set(failed.Translate_ranks(None, everyone))
        with self._surviving_deaths():
            self._sending = [
                (rank, request) for rank, request in self._sending if rank not in self.dead_ranks and not request.Test()
            ]

    @contextmanager
    def _surviving_deaths(self) -> Iterator[None]:
        try:
            yield
        except self._mpi.Exception as error:
            deaths = (self._mpi.ERR_PROC_FAILED, self._mpi.ERR_PROC_FAILED_PENDING)
            if not (self._outlives_ranks and error.Get_error_class() in deaths):
                raise

    def abort(self, status: int) -> None:
        # The launcher drops whatever output it has not yet passed on.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
        self._mpi.COMM_WORLD.Abort(status)


@cache
def join_world() -> World | None:
    """Start MPI, or return None if this is the job's only rank."""
    sizes = {name: int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdigit()}
    larger = [name for name, size in sizes.items() if size > 1]
    if (not larger and (sizes or not os.environ.keys() & _RANK_VARIABLES)) or _typed_into_srun_shell():
        return None
    mpi = load_mpi()
    library = mpi.get_vendor()[0]
    # MPICH would abort in its start-up, with no word of the cause.
    if not (library == "MPICH" and "OMPI_COMM_WORLD_SIZE" in larger):
        if not mpi.Is_initialized():
            mpi.Init_thread()
        if mpi.COMM_WORLD.size > 1:
            return World(mpi)
    if larger:
        raise MenndlError(
            f"Wrong launcher: {larger[0]} says that {sizes[larger[0]]} ranks were started, but {library}, which "
            "mpi4py uses, cannot join them. Use that library's own mpiexec, or `srun --mpi=pmi2` for MPICH and "
            "`srun --mpi=pmix` for Open MPI. Under srun, Intel MPI needs I_MPI_PMI_LIBRARY to name Slurm's libpmi2.so."
        )
    return None


def _typed_into_srun_shell() -> bool:
    """Tell whether the launcher's variables were meant for the shell of `srun --pty bash`, and not for this process."""
    with suppress(psutil.Error, OSError, KeyError, ValueError):
        shell = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        # Only an interactive shell gives its commands process groups of their own.
        if shell.terminal() and os.getpgid(shell.pid) != os.getpgrp():
            theirs = shell.environ()
            return all(theirs.get(name) == os.environ.get(name) for name in _LAUNCH_VARIABLES)
    return False


def load_mpi() -> Any:
    """Import MPI without starting it."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MenndlError(f"mpi4py is not usable: {first_line(error)}. {_INSTALL}") from None
    return MPI
