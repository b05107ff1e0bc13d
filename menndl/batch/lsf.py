"""IBM Spectrum LSF: `bsub < SCRIPT`."""

from collections.abc import Iterator

from menndl.batch.request import JobRequest
from menndl.batch.shell import directive_text, forwarding, label, mpiexec
from menndl.errors import MenndlError
from menndl.support.signals import REQUEUE_STATUS

PREFIX = "#BSUB"


def directives(job: JobRequest) -> Iterator[str]:
    yield f'-J "{label(job.name)}[1-{job.array}]"' if job.array else f"-J {label(job.name)}"
    if job.account:
        yield f"-P {directive_text(job.account, '--account')}"
    if job.queue:
        yield f"-q {directive_text(job.queue, '--queue')}"
    if job.launcher == "jsrun":
        yield f"-nnodes {job.nodes}"
    else:
        yield f"-n {job.ranks}"
        yield f'-R "span[ptile={job.ranks_per_node}] affinity[core({job.cores_per_rank})]"'
        if job.gpus_per_node:
            yield f'-gpu "num={job.gpus_per_node}"'
        if job.mebibytes:
            yield f'-R "rusage[mem={job.mebibytes}MB/host]"'
    yield f"-W {job.clock_time}"
    yield f"-o menndl-%J{'-%I' if job.array else ''}.out"
    if job.resumes:
        # The warning goes to every process of the job. URG harms none that has no handler for it.
        yield from ("-wa URG", f"-wt {job.warning_minutes}", "-r", f'-Q "{REQUEUE_STATUS}"')


def commands(job: JobRequest) -> Iterator[str]:
    yield from job.setup
    command = job.shell_command(_jsrun(job) if job.launcher == "jsrun" else mpiexec(job), "LSB_JOBINDEX")
    yield f'{forwarding("URG", command)}\nexit "$status"' if job.resumes else command


def _jsrun(job: JobRequest) -> str:
    gpus, left_over = divmod(job.gpus_per_node, job.ranks_per_node)
    if left_over:
        raise MenndlError("jsrun gives each rank whole GPUs. Let --ranks-per-node divide --gpus-per-node.")
    cores = job.cores_per_rank
    return f"jsrun -n {job.ranks} -r {job.ranks_per_node} -a 1 -c {cores} -g {gpus} -b packed:{cores}"
