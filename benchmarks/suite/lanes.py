"""Share out resumable jobs among the processor's cores, and among several commands that run at once."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout


def on_every_lane(cores: int, work: Callable[[], None]) -> None:
    """Call `work` in as many processes as there are sets of this many cores, each pinned to its own set."""
    available = sorted(os.sched_getaffinity(0))
    lanes = [available[start : start + cores] for start in range(0, len(available) - cores + 1, cores)]
    if not lanes:
        raise SystemExit(f"--cores {cores} asks for more than the {len(available)} that this command may use.")
    with ProcessPoolExecutor(len(lanes), multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_pinned, lane, work) for lane in lanes]:
            future.result()


def _pinned(cores: list[int], work: Callable[[], None]) -> None:
    os.sched_setaffinity(0, cores)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[variable] = str(len(cores))
    work()


@contextmanager
def claim(folder: Path) -> Iterator[bool]:
    """Try to take the job that writes this folder, and tell whether it is ours. A killed process holds no claim."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "claim.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def append_row(table: Path, row: dict[str, object], work: Path) -> None:
    """Add a row to a CSV file to which other processes add too."""
    table.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "rows.lock"):
        pd.DataFrame([row]).to_csv(table, mode="a", header=not table.exists(), index=False)
