"""Two hosts with names of their own, as network namespaces that a veth pair joins."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest
from helpers import command, have_ended, mpiexec, network_files, started, stored, wait_until
from team_checks import JOINED_STEP, team_of, teams_at_work

import menndl
from menndl.store.history import load_history
from menndl.store.run import Run

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
# It stands in for ssh. Each host has shared memory of its own, so that messages must cross the wire.
REMOTE_SHELL = """#!/bin/sh
[ "$1" = -x ] && shift
case $1 in {alpha}|alpha) host=alpha;; *) host=beta;; esac
shift
exec ip netns exec {prefix}-$host unshare --uts --ipc --mount \\
    sh -c 'hostname $0 && mount -t tmpfs none /dev/shm && mount --bind {hosts} /etc/hosts && exec "$@"' $host {run}
"""


class Hosts:
    def __init__(self, prefix, folder):
        self._prefix, self._folder = prefix, folder
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {h}\n" for h, a in ADDRESSES.items()))
        for name, run in (("ssh", 'sh -c "$*"'), ("on", '"$@"')):
            (folder / name).write_text(REMOTE_SHELL.format(**ADDRESSES, prefix=prefix, hosts=folder / "hosts", run=run))
            (folder / name).chmod(0o755)

    def on(self, host):
        return [str(self._folder / "on"), host]

    def launcher(self, ranks=2):
        places = "-hosts", "alpha,beta", "-launcher", "ssh", "-launcher-exec", str(self._folder / "ssh")
        return [*self.on("alpha"), *mpiexec(ranks), *places, "-genv", "UCX_TLS", "tcp,self"]

    def kill(self, host):
        for pid in subprocess.check_output(["ip", "netns", "pids", f"{self._prefix}-{host}"]).split():
            with suppress(psutil.Error):
                psutil.Process(int(pid)).kill()

    def bytes_received(self, host):
        return int(subprocess.check_output([*self.on(host), "cat", "/sys/class/net/eth0/statistics/rx_bytes"]))


@pytest.fixture
def hosts(tmp_path):
    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    prefix = f"menndl-{secrets.token_hex(3)}"
    with ExitStack() as cleanup:
        made = Hosts(prefix, tmp_path)
        for host in ADDRESSES:
            if not ip(f"netns add {prefix}-{host}"):
                pytest.skip("the kernel does not permit this user to make network namespaces")
            cleanup.callback(ip, f"netns delete {prefix}-{host}")
            cleanup.callback(made.kill, host)
        if not ip(f"link add eth0 netns {prefix}-alpha type veth peer name eth0 netns {prefix}-beta"):
            pytest.skip("the kernel does not permit a veth pair")
        for host, address in ADDRESSES.items():
            for line in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                assert ip(f"-n {prefix}-{host} {line}")
        # The kernel marks a link as running up to a second later, and UCX passes over one that is not.
        for host in ADDRESSES:
            state = [*made.on(host), "cat", "/sys/class/net/eth0/operstate"]
            wait_until(lambda state=state: subprocess.check_output(state).strip() == b"up")
        yield made


def test_a_search_on_two_hosts_is_signalled_loses_a_host_and_resumes(hosts, digits_file, tmp_path):
    (config := tmp_path / "brief.toml").write_text("epochs = 1\npredictor = false\n[space]\nmax_macs = 300_000")
    run = tmp_path / "run"
    line = "search", digits_file, "--out", run, "--config", config, "--workers", 1, "--device", "cpu", "--networks"

    def both_have_trained(job, since):
        assert job.poll() is None, job.communicate()[1]
        trials = load_history(Run(run)).trials.values()
        return {each.host for each in trials if each.id not in since} == set(ADDRESSES)

    with started(*line, 5000, launcher=hosts.launcher()) as job:
        wait_until(lambda: both_have_trained(job, ()))
        assert menndl.status(run).state == "running"
        job.send_signal(signal.SIGUSR1)
        log = job.communicate(timeout=90)[1]
    assert (job.returncode, menndl.status(run).state) == (75, "stopped"), log
    assert hosts.bytes_received("beta") > 0

    before = stored(run)
    with started(*line, 5000, launcher=hosts.launcher()) as job:
        wait_until(lambda: both_have_trained(job, before))
        everyone = job.children(recursive=True)
        hosts.kill("beta")
        assert job.wait(60) != 0 and have_ended(everyone)

    files = {path: path.read_bytes() for path in network_files(run)}
    done = command(*line, len(files) + 3, launcher=hosts.launcher(), env=os.environ)
    status = menndl.status(run)
    assert (done.returncode, status.state, status.interrupted) == (0, "finished", 0), done.stderr
    assert status.trained == len(files) + 3
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_teams_step_across_two_hosts_is_one_workers_step_on_the_joined_batch(hosts, tmp_path):
    assert team_of(hosts.launcher(), JOINED_STEP, tmp_path, one_host=False) == "sgd adamw muon"


def test_a_team_on_two_hosts_outlives_a_killed_member_and_a_frozen_one(hosts, digits_file, tmp_path):
    (config := tmp_path / "small.toml").write_text("pretrained = 'none'\n[space]\nmax_macs = 2_000_000")
    run, flags = tmp_path / "run", ("--networks", 1, "--workers", 2, "--device", "cpu", "--hang-after", "16s")
    line = "search", digits_file, "--out", run, "--config", config, "--time", "100s", *flags
    with started(*line, launcher=hosts.launcher()) as job:
        members = teams_at_work(job, run, formed=1, workers=4)
        assert menndl.status(run).teams[0].hosts == ["alpha", "beta"]
        members[-1].kill()
        teams_at_work(job, run, formed=2)[0].suspend()
        log = job.communicate(timeout=150)[1]
    status, [row] = menndl.status(run), menndl.networks(run).itertuples()
    assert (job.returncode, status.state, status.failed, len(status.failures)) == (0, "finished", 0, 2), log
    assert row.workers >= 2 and row.validation_accuracy > 0.95 and not row.stopped_early
