"""Slurm: `sbatch SCRIPT`."""

from collections.abc import Iterator

from menndl.batch.request import JobRequest
from menndl.batch.shell import MOST_RESTARTS
from menndl.support.signals import REQUEUE_STATUS

PREFIX = "#SBATCH"
_PLUGINS = {"mpich": " --mpi=pmi2", "openmpi": " --mpi=pmix"}


def directives(job: JobRequest) -> Iterator[str]:
    for option, text in (("job-name", job.name), ("account", job.account), ("partition", job.queue)):
        if text:
            escaped = text.replace("\\", "\\\\").replace('"', '\\"')
            yield f'--{option}="{escaped}"'
    yield f"--nodes={job.nodes}"
    yield f"--ntasks-per-node={job.ranks_per_node}"
    yield f"--cpus-per-task={job.cores_per_rank}"
    if job.gpus_per_node:
        yield f"--gpus-per-node={job.gpus_per_node}"
    if job.mebibytes:
        yield f"--mem={job.mebibytes}M"
    yield f"--time={job.clock_time}:00"
    if job.array:
        yield f"--array=1-{job.array}"
    if job.resumes:
        yield from (f"--signal=USR1@{60 * job.warning_minutes}", "--requeue", "--open-mode=append")


def commands(job: JobRequest) -> Iterator[str]:
    yield from job.setup
    # Some releases of srun do not inherit --cpus-per-task.
    srun = f"srun{_PLUGINS.get(job.launcher, '')} --cpus-per-task={job.cores_per_rank} --kill-on-bad-exit=1"
    yield job.shell_command(srun, "SLURM_ARRAY_TASK_ID")
    if job.resumes:
        yield f"""\
status=$?
# {REQUEUE_STATUS}: stopped at checkpoints. Above 128: a rank was killed.
if [ "$status" -eq {REQUEUE_STATUS} ] || [ "$status" -gt 128 ]; then
    [ "${{SLURM_RESTART_COUNT:-0}}" -lt {MOST_RESTARTS} ] && scontrol requeue {_own_id(job)}
fi
exit "$status\""""


def _own_id(job: JobRequest) -> str:
    # One task of an array has the id of the whole array.
    return '"${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"' if job.array else '"$SLURM_JOB_ID"'
