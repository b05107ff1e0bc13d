"""Run a job on the back end that fits how this process was started."""

import sys
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar, cast

from menndl.errors import MenndlError
from menndl.runtime.local import LocalWorkers
from menndl.runtime.ranks import MASTER, RankWorkers, serve
from menndl.runtime.slots import Hardware, find_allocation, share_out
from menndl.runtime.world import World, join_world
from menndl.tasks import Workers

Result = TypeVar("Result")
INTERRUPTED_STATUS = 130


def launch(job: Callable[[Workers], Result], hardware: Hardware) -> Result:
    """Under MPI every rank must call this. The job runs on rank 0, and all get its result or its `MenndlError`."""
    if world := join_world():
        return _launch_on_ranks(job, hardware, world)
    slots = share_out(hardware, [find_allocation(hardware)], 0)
    if hardware.debug:
        from menndl.runtime.inline import InlineWorkers

        return job(InlineWorkers(slots[0]))
    with closing(LocalWorkers(slots)) as workers:
        return job(workers)


def is_master() -> bool:
    world = join_world()
    return world is None or world.rank == MASTER


def _launch_on_ranks(job: Callable[[Workers], Result], hardware: Hardware, world: World) -> Result:
    if hardware.debug:
        raise MenndlError("--debug trains in one process. Run it without the MPI launcher.")
    try:
        outcome = _outcome_on_ranks(job, hardware, world)
    except BaseException as error:
        # The other ranks would wait for this one for ever.
        interrupted = isinstance(error, KeyboardInterrupt)
        if not interrupted:
            print(f"Rank {world.rank} failed:\n{traceback.format_exc()}", file=sys.__stderr__, flush=True)
        world.abort(INTERRUPTED_STATUS if interrupted else 1)
        raise
    if isinstance(outcome, MenndlError):
        raise outcome
    return cast("Result", outcome)


def _outcome_on_ranks(job: Callable[[Workers], object], hardware: Hardware, world: World) -> object:
    node, position = world.gather_on_node(find_allocation(hardware))
    slots = _result_or_error(lambda: share_out(hardware, node, position))
    counts = world.gather(slots if isinstance(slots, MenndlError) else len(slots))
    for count in counts:
        if isinstance(count, MenndlError):
            return count
    assert not isinstance(slots, MenndlError)
    with closing(LocalWorkers(slots)) as local:
        if world.rank != MASTER:
            return serve(world, local)
        workers = RankWorkers(world, local, cast("list[int]", counts))
        outcome = _result_or_error(lambda: job(workers))
        workers.stop(outcome)
        return outcome


def _result_or_error(action: Callable[[], Result]) -> Result | MenndlError:
    try:
        return action()
    except MenndlError as error:
        return error
