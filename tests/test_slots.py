import os
import subprocess
import sys

import pytest

from menndl import MenndlError
from menndl.runtime.slots import Allocation, Hardware, find_allocation, share_out


def rank(cores, gpus="", usable=None, per_task=None, most_threads=None):
    return Allocation(frozenset(cores), usable or len(cores), per_task, tuple(gpus), most_threads)


def shares(node, field, **asked):
    return [[getattr(slot, field) for slot in share_out(Hardware(**asked), node, n)] for n in range(len(node))]


@pytest.mark.parametrize(
    ("node", "asked", "threads"),
    [
        ([rank(range(4))], {}, [[1, 1, 1, 1]]),
        ([rank(range(32))], {}, [[4] * 8]),
        ([rank(range(5))], {"workers": 2}, [[3, 2]]),
        ([rank(range(4))], {"useful": 1}, [[4]]),
        ([rank(range(4))], {"debug": True}, [[4]]),
        ([rank(range(6))] * 3, {"workers": 1}, [[2], [2], [2]]),
        ([rank([0]), rank([1, 2, 3])], {"workers": 1}, [[1], [3]]),
        ([rank(range(2))] * 4, {}, [[1]] * 4),
        ([rank(range(64), usable=4)] * 2, {"workers": 1}, [[2], [2]]),
        ([rank(range(64), per_task=3)], {"workers": 1}, [[3]]),
        ([rank(range(4), most_threads=1)], {"workers": 1}, [[1]]),
        ([rank(range(32), most_threads=2)], {}, [[2] * 16]),
        ([rank(range(4), most_threads=64)], {"workers": 2}, [[2, 2]]),
    ],
)
def test_threads_come_from_the_allocation(node, asked, threads):
    assert shares(node, "threads", **asked) == threads


@pytest.mark.parametrize(
    ("node", "asked", "gpus"),
    [
        ([rank([0], "abc")] * 3, {}, ["0", "1", "2"]),
        ([rank([0], "abcd")] * 2, {}, ["02", "13"]),
        ([rank([0], "ab")] * 3, {}, ["0", "1", "0"]),
        ([rank([0], "ab"), rank([0], "cd")] * 2, {}, ["0", "0", "1", "1"]),
        # As under `jsrun -r 2 -g 3`, where each rank calls its own cards 0, 1 and 2.
        ([rank([0], "abc"), rank([0], "def")], {}, ["012", "012"]),
        ([rank([0], "ab"), rank([0], "ba")], {}, ["0", "0"]),
        ([rank([0], "abc"), rank([0], "a")], {}, ["12", "0"]),
        ([rank([0], "ab")] * 2, {"workers": 2}, ["00", "11"]),
        ([rank([0], "ab")] * 2, {"device": "cuda:1"}, ["1", "1"]),
    ],
)
def test_ranks_share_a_gpu_only_when_asked_to_or_short_of_them(node, asked, gpus):
    assert shares(node, "device", **asked) == [[f"cuda:{gpu}" for gpu in own] for own in gpus]


@pytest.mark.parametrize(
    ("node", "asked", "trainers"),
    [
        ([rank(range(8), "a")], {}, [[3]]),
        ([rank(range(4), "ab")], {}, [[2, 2]]),
        ([rank(range(8), "a")], {"workers": 1}, [[1]]),
        ([rank(range(8), "a")] * 2, {}, [[1], [1]]),
        ([rank(range(2))], {}, [[1, 1]]),
    ],
)
def test_a_gpu_may_get_further_trainers_if_there_are_cores_for_them(node, asked, trainers):
    assert shares(node, "most_trainers", **asked) == trainers


@pytest.mark.parametrize(
    ("asked", "cause"),
    [({"device": "cuda"}, "sees 0 GPU"), ({"device": "tpu"}, "Unknown"), ({"workers": 0}, "least 1")],
)
def test_impossible_hardware_is_refused(asked, cause):
    with pytest.raises(MenndlError, match=cause):
        share_out(Hardware(**asked), [rank([0])], 0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_a_real_affinity_mask_is_respected():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); from menndl.runtime.slots import *;"
        "hardware = Hardware(device='cpu'); print(share_out(hardware, [find_allocation(hardware)], 0))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[Slot(device='cpu', threads=1)]"
    )


@pytest.mark.parametrize(("text", "most"), [("1", 1), (" 4,2", 4), ("", None), ("many", None)])
def test_the_openmp_thread_limit_is_read_from_the_environment(monkeypatch, text, most):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert find_allocation(Hardware(device="cpu")).most_threads == most
