"""Batch scripts, run by bash with stand-ins for the schedulers' programs. test_slurm.py has the real thing."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import wait_until
from typer.testing import CliRunner

import menndl
from menndl.cli.app import app

AWKWARD = """my "$HOME" 'run' `id` $(touch pwned); *\n#"""
JOBS = Path(__file__).parents[1] / "jobs"
RECORDER = f"""#!{sys.executable}
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
name = os.path.basename(sys.argv[0])
with open(name + ".json", "w") as file:
    json.dump(sys.argv[1:], file)
if name in os.environ.get("AWAITS_WARNING", ""):
    sys.exit(75 if signal.sigtimedwait([signal.SIGUSR1], 60) else 1)
"""


@pytest.fixture
def bash(tmp_path):
    for name in ("srun", "mpiexec", "jsrun", "qsub", "scontrol"):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)

    def start(script, **variables):
        (tmp_path / "job.sh").write_text(script)
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PBS_O_WORKDIR": str(tmp_path), **variables}
        return subprocess.Popen(["bash", "job.sh"], cwd=tmp_path, env=environment)

    return start


@pytest.mark.parametrize(
    ("scheduler", "launcher", "line"),
    [
        ("slurm", "openmpi", "srun --mpi=pmix --cpus-per-task=4 --kill-on-bad-exit=1"),
        ("lsf", "jsrun", "jsrun -n 12 -r 6 -a 1 -c 4 -g 1 -b packed:4"),
        ("lsf", "openmpi", "mpiexec -n 12 --map-by ppr:6:node --bind-to none"),
        ("pbs", "mpich", "mpiexec -n 12 -ppn 6"),
        ("pbs", "pals", "mpiexec -n 12 -ppn 6 --depth 4 --cpu-bind depth"),
    ],
)
def test_one_rank_to_a_gpu_and_text_stays_text(bash, tmp_path, scheduler, launcher, line):
    words = ["fit", AWKWARD, "--out", f"{AWKWARD}/{{index}}", "--config", ""]
    script = menndl.job(scheduler, words, nodes=2, gpus_per_node=6, array=3, launcher=launcher, name='a "b" $(c)')
    assert bash(script, SLURM_ARRAY_TASK_ID="2", LSB_JOBINDEX="2", PBS_ARRAY_INDEX="2").wait(60) == 0
    program, *flags = line.split()
    given = [sys.executable, "-m", "menndl", "fit", AWKWARD, "--out", f"{AWKWARD}/2", "--config", "", "--time", "56m"]
    assert json.loads((tmp_path / f"{program}.json").read_text()) == [*flags, *given]
    assert not {"pwned", "qsub.json", "scontrol.json"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("scheduler", "memory"), [("slurm", "--mem={}M"), ("lsf", "rusage[mem={}MB/host]"), ("pbs", ":ngpus=2:mem={}mb")]
)
def test_a_gpu_job_asks_for_memory_and_takes_the_sites_directives(scheduler, memory):
    write = partial(menndl.job, scheduler, gpus_per_node=2, launcher="site")
    assert memory.format(32768) in write() and memory.format(3072) in write(memory="3GiB")
    assert "mem=" not in write(memory="site") + write(gpus_per_node=0)
    prefix = write().splitlines()[1].split()[0]
    header = write(directive=["-l filesystems=home:eagle", f"{prefix} -x"]).split("\n\n")[0]
    assert header.splitlines()[-2:] == [f"{prefix} -l filesystems=home:eagle", f"{prefix} -x"]


def test_job_shows_its_mpi_library_with_the_remedies_for_a_site(monkeypatch):
    def said(**variables):
        return CliRunner().invoke(app, "job slurm --nodes 2", env=variables, catch_exceptions=False).stderr

    assert "libmpi.so" in said() and "hides the cluster's own" in said() and "Cray" not in said()
    on_a_cray = said(PE_ENV="GNU", MPICH_GPU_SUPPORT_ENABLED="1")
    assert "cray-mpich-abi" in on_a_cray and "MPICH_GPU_SUPPORT_ENABLED=0" in on_a_cray
    monkeypatch.setattr("menndl.runtime.library.library_name", lambda: "Intel MPI 2021.11")
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    assert "I_MPI_PMI_LIBRARY" in said() and "I_MPI_PMI_LIBRARY" not in said(I_MPI_PMI_LIBRARY="libpmi2.so")


def test_lsf_passes_its_warning_on_and_exits_to_be_requeued(bash, tmp_path):
    script = menndl.job("lsf", ["fit", "digits", "--out", "run"])
    assert {"#BSUB -wa URG", "#BSUB -wt 2", '#BSUB -Q "75"', "#BSUB -W 01:00"} <= set(script.splitlines())
    job = bash(script, AWAITS_WARNING="mpiexec")
    wait_until((tmp_path / "mpiexec.json").exists)
    job.send_signal(signal.SIGURG)
    assert job.wait(60) == 75


def test_pbs_warns_itself_and_submits_again_but_not_for_ever(bash, tmp_path):
    script = menndl.job("pbs", ["fit", "digits", "--out", "run"]).replace("until_warning=3480", "until_warning=2")
    assert bash(script, AWAITS_WARNING="mpiexec", RESTARTS="20").wait(60) == 75
    assert not (tmp_path / "qsub.json").exists()
    assert bash(script, AWAITS_WARNING="mpiexec").wait(60) == 75
    assert json.loads((tmp_path / "qsub.json").read_text()) == ["-v", "RESTARTS=1", "job.sh"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("slurm -- fit digits --out run --tiem 1h", "No such option"),
        ("slurm -- fit digits", "--out"),
        ("slurm -- fitt digits", "Unknown command"),
        ("slurm -- fit digits --out run --time soon", "--time is 'soon'"),
        ("slurm -- fit digits --out run --config missing.toml", "missing.toml"),
        ("slurm --array 3 -- fit digits --out run", "a folder each"),
        ("slurm --nodes 2 -- ensemble run", "one process"),
        ("slurm --time 2m -- fit digits --out run", "5 minutes"),
        ("slurm --memory lots", "--memory is 'lots'"),
        ("slurm --memory 64", "too little"),
        ("slurm --directive '-q a\nrm b'", "one line"),
        ("pbs --directive filesystems=home", "starts with a dash"),
        ("slurm --launcher pals", "goes with PBS"),
        ("slurm --nodes 0", "--nodes is 0"),
        ("pbs --launcher jsrun", "belongs to LSF"),
        ("lsf --account 'a\nb'", "one line"),
        ('lsf --account "it\'s"', "apostrophe"),
    ],
)
def test_a_mistake_shows_before_the_job_queues(line, cause):
    scheduler, rest = line.split(" ", 1)
    result = CliRunner().invoke(app, f"job {scheduler} --launcher site {rest}")
    assert cause in (str(result.exception) if isinstance(result.exception, menndl.MenndlError) else result.stderr)
    assert result.exit_code
    assert not result.stdout


def test_the_examples_are_what_the_command_writes(tmp_path):
    # The shell only splits the lines here. Starting Python for each would take seconds.
    (tmp_path / "menndl").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"")
    (tmp_path / "menndl").chmod(0o755)
    (out := tmp_path / "out").mkdir()
    subprocess.run([JOBS / "write_examples.sh", out], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True)
    written = {path.name: CliRunner().invoke(app, path.read_text().splitlines()).stdout for path in out.iterdir()}
    assert written == {path.name: path.read_text() for path in JOBS.iterdir() if path.suffix != ".sh"}
