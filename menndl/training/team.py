"""The workers that train one network together, and the collectives between them, on torch.distributed."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, distributed

from menndl.errors import first_line

Address = tuple[str, int]
_LOOPBACK = "127.0.0.1"
# Its stubs lack what it takes to build a group directly.
_TORCH: Any = distributed


class TeamBrokenError(Exception):
    """A member has gone, or did not answer in time."""


class Team:
    """A team of one, which has nothing to exchange. In a larger one, every member must make the same calls in turn."""

    rank, size = 0, 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def shard(self, positions: np.ndarray) -> np.ndarray:
        """Give this member's share. All shares are equally long, so the first few positions may be in two."""
        return np.resize(positions, -(-len(positions) // self.size) * self.size)[self.rank :: self.size]

    def gather(self, own: Tensor, count: int) -> Tensor:
        """Join the members' results for their shares of `count` positions, in the order of those."""
        return own

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by the members' mean."""

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by the leader's."""

    def agree(self, *values: float) -> list[float]:
        """Give the leader's values, for whatever depends on a clock or a signal."""
        return list(values)

    def close(self) -> None:
        """Leave, which the others notice at once."""


ALONE = Team()


class MeetingPoint:
    """The leader's store, at which one team forms. It has no authentication, so it listens only where it must."""

    def __init__(self, one_host: bool) -> None:
        listener = socket.create_server((own_address(one_host), 0), backlog=socket.SOMAXCONN)
        self.address: Address = listener.getsockname()
        self._store = _TORCH.TCPStore(
            *self.address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class Group(Team):
    """Several workers. Weights go by NCCL or RCCL with `own_gpus`, and all else by gloo. No pickle is ever sent.

    A member waits `patience` seconds for the others, and one and a half times that for them to arrive.
    """

    def __init__(self, address: Address, rank: int, size: int, patience: float, own_gpus: bool = False) -> None:
        self.rank, self.size, self._patience = rank, size, timedelta(seconds=patience)
        self._nccl: Any = None
        with _noticing_breaks():
            store = _TORCH.TCPStore(*address, timeout=1.5 * self._patience)
            gloo = _TORCH.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=own_address(address[0] == _LOOPBACK))]
            options._timeout = 1.5 * self._patience
            self._gloo = gloo(_TORCH.PrefixStore("gloo", store), rank, size, options)
            self._gloo.set_timeout(self._patience)
            if own_gpus:
                # By default a lost member ends the others' processes too.
                os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
                nccl = _TORCH.ProcessGroupNCCL
                self._nccl = nccl(_TORCH.PrefixStore("nccl", store), rank, size, nccl.Options())

    def gather(self, own: Tensor, count: int) -> Tensor:
        shares = [torch.empty_like(own) for _ in range(self.size)]
        with _noticing_breaks():
            self._gloo.allgather([shares], [own]).wait()
        return torch.stack(shares, 1).flatten(0, 1)[:count]

    def average(self, tensors: Sequence[Tensor]) -> None:
        with self._as_one(tensors) as flat:
            self._await((self._nccl or self._gloo).allreduce([flat.div_(self.size)]))

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        with self._as_one(tensors) as flat:
            self._await((self._nccl or self._gloo).broadcast([flat]))

    def agree(self, *values: float) -> list[float]:
        decided = torch.tensor(values, dtype=torch.float64)
        with _noticing_breaks():
            self._gloo.broadcast([decided]).wait()
        return decided.tolist()

    def close(self) -> None:
        if self._nccl:
            self._nccl.abort()
        self._gloo = self._nccl = None

    def _await(self, work: Any) -> None:
        # Without a time limit NCCL would not wait, and an update could be queued behind an average that never ends.
        work.wait(self._patience)

    @contextmanager
    def _as_one(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """Give a flat copy of the tensors to exchange. They change only if that succeeds."""
        with torch.no_grad():
            flat = torch.cat([each.reshape(-1) for each in tensors])
            with _noticing_breaks():
                yield flat
            parts = flat.split([each.numel() for each in tensors])
            torch._foreach_copy_(
                list(tensors), [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
            )


def own_address(one_host: bool) -> str:
    """Choose the address at which the rest of a team reaches this worker."""
    if one_host:
        return _LOOPBACK
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    for each in psutil.net_if_addrs().get(interface, ()):
        if each.family == socket.AF_INET:
            return each.address
    raise TeamBrokenError(f"GLOO_SOCKET_IFNAME is {interface}, which has no IPv4 address on {socket.gethostname()}")


@contextmanager
def _noticing_breaks() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise TeamBrokenError(first_line(error)) from None
