"""Lines of shell that more than one scheduler's script needs."""

import re
import shlex

from menndl.batch.request import JobRequest
from menndl.errors import MenndlError
from menndl.support.signals import REQUEUE_STATUS

# A job that can make no progress must not spend a whole allocation on trying.
MOST_RESTARTS = 20


def mpiexec(job: JobRequest) -> str:
    placement = {
        "mpich": f" -ppn {job.ranks_per_node}",
        "openmpi": f" --map-by ppr:{job.ranks_per_node}:node --bind-to none",
        "pals": f" -ppn {job.ranks_per_node} --depth {job.cores_per_rank} --cpu-bind depth",
    }
    return f"mpiexec -n {job.ranks}{placement.get(job.launcher, '')}"


def directive_text(text: str, flag: str) -> str:
    """Quote text for a directive. LSF and PBS document no way to put a quote inside one."""
    if "'" in text or "\\" in text:
        raise MenndlError(f"{flag} is {text!r}, and this scheduler cannot take an apostrophe or a backslash there.")
    return shlex.quote(text)


def label(name: str) -> str:
    """Make a safe job name: PBS refuses other characters, and LSF reads some as patterns."""
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", name).lstrip("-.+") or "menndl"


def forwarding(warning: str, command: str) -> str:
    """Write shell that runs the command, passes a warning on to it, and leaves its exit status in `$status`."""
    return f"""\
{command} &
launcher=$! warned=
trap 'warned=yes; kill -USR1 "$launcher"' {warning}
wait "$launcher"; status=$?
if [ -n "$warned" ]; then
    # The trap cut the first wait short. A launcher may also lose the ranks' status, or die of the signal.
    wait "$launcher"; status=$?
    [ "$status" -eq 0 ] || [ "$status" -eq 2 ] || status={REQUEUE_STATUS}
fi"""
