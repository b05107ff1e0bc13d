"""Run a job on the back end that fits how this process was started."""

import atexit
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar, cast

from menndl.errors import USER_ERROR_STATUS, MenndlError, listing
from menndl.evolution.workers import Workers
from menndl.runtime.local import LocalWorkers
from menndl.runtime.ranks import MASTER, MasterSilent, RankWorkers, serve
from menndl.runtime.slots import Hardware, Slot, find_allocation, share_out
from menndl.runtime.world import World, join_world
from menndl.store.staging import remove_staged_images
from menndl.support.signals import Stopped, StopRequest

Result = TypeVar("Result")


def launch(job: Callable[[Workers], Result], hardware: Hardware) -> Result:
    """Run the job on rank 0. Under MPI every rank must call this, and all get its result, error or stop."""
    world, stop = join_world(), StopRequest()
    try:
        with stop.listening():
            result = _launch_on_ranks(job, hardware, world, stop) if world else _launch_here(job, hardware, stop)
        # A warning that came as the job finished needs no requeue. Any other signal must still end the caller.
        if stop.cause != signal.SIGUSR1:
            stop.raise_if_asked()
    except Stopped as stopped:
        raise stopped.as_exit() from None
    finally:
        remove_staged_images()
    return result


def is_master() -> bool:
    world = join_world()
    return world is None or world.rank == MASTER


def own_slots(hardware: Hardware, world: World | None) -> list[Slot]:
    """Find this rank's share of its node. Under MPI every rank must call this."""
    allocation = find_allocation(hardware)
    return share_out(hardware, *(world.gather_on_node(allocation) if world else ([allocation], 0)))


def _launch_here(job: Callable[[Workers], Result], hardware: Hardware, stop: StopRequest) -> Result:
    slots = own_slots(hardware, None)
    if hardware.debug:
        from menndl.runtime.executor import InlineWorkers

        return job(InlineWorkers(slots[0], stop))
    with closing(LocalWorkers(slots, hardware.hang_seconds, stop)) as workers:
        return job(workers)


def _launch_on_ranks(job: Callable[[Workers], Result], hardware: Hardware, world: World, stop: StopRequest) -> Result:
    if hardware.debug:
        raise MenndlError("--debug trains in one process. Run it without the MPI launcher.")
    try:
        outcome = _outcome_on_ranks(job, hardware, world, stop)
    except BaseException as error:
        # The other ranks would wait for this one for ever.
        interrupted = isinstance(error, KeyboardInterrupt)
        if not interrupted:
            print(f"Rank {world.rank} failed:\n{traceback.format_exc()}", file=sys.__stderr__, flush=True)
        world.abort(128 + signal.SIGINT if interrupted else 1)
        raise
    if isinstance(outcome, MenndlError | Stopped):
        raise outcome
    return cast("Result", outcome)


def _outcome_on_ranks(job: Callable[[Workers], object], hardware: Hardware, world: World, stop: StopRequest) -> object:
    shares = world.gather(_result_or_error(lambda: own_slots(hardware, world)))
    for share in shares:
        if isinstance(share, Exception):
            return share
    slots_by_rank = cast("list[list[Slot]]", shares)
    with closing(LocalWorkers(slots_by_rank[world.rank], hardware.hang_seconds, stop)) as local:
        if world.rank != MASTER:
            if isinstance(outcome := serve(world, local), MasterSilent):
                _abandon(world, {MASTER}, outcome)
            return outcome
        workers = RankWorkers(world, local, slots_by_rank)
        outcome = _result_or_error(lambda: job(workers))
        if silent := workers.end(outcome):
            _abandon(world, silent, outcome)
        return outcome


def _abandon(world: World, silent: set[int], outcome: object) -> None:
    """Have the job end when this process does, with the outcome's status. MPI would wait for silent ranks for ever."""
    print(f"Rank {listing(sorted(silent))} did not answer, so the job ends by force.", file=sys.__stderr__, flush=True)
    status = outcome.status if isinstance(outcome, Stopped) else USER_ERROR_STATUS * isinstance(outcome, MenndlError)
    atexit.register(world.abort, status)


def _result_or_error(action: Callable[[], Result]) -> Result | MenndlError | Stopped:
    try:
        return action()
    except (MenndlError, Stopped) as error:
        return error
