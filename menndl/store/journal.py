"""The master's record of a run, one JSON object to a line. Times are seconds since the epoch."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, cast

from pydantic import Field, TypeAdapter, ValidationError

from menndl.errors import MenndlError, needing_room
from menndl.store.checksums import checksummed_line, line_matches
from menndl.store.plan import Plan
from menndl.store.trial import Candidate, Outline, Role, Trial

HEARTBEAT_SECONDS = 10.0


@dataclass(frozen=True)
class Budget:
    """Time and networks, as totals across restarts. The search ends at whichever comes first."""

    seconds: float | None = None
    networks: int | None = None


@dataclass(frozen=True)
class Began:
    at: float
    role: Role
    budget: Budget
    slots: int
    host: str
    pid: int
    event: Literal["began"] = "began"


@dataclass(frozen=True)
class Dispatched:
    at: float
    candidate: Candidate
    # The host of each member, if a team trains it.
    team: tuple[str, ...] = ()
    event: Literal["dispatched"] = "dispatched"


@dataclass
class DispatchedOutline:
    """A `Dispatched` whose genome is still text. Decoding genomes is most of the work of reading a journal."""

    at: float
    candidate: Outline
    team: tuple[str, ...] = ()
    event: Literal["dispatched"] = "dispatched"
    line: bytes = b""

    def whole(self) -> Candidate:
        try:
            return cast(Dispatched, _CODEC.validate_json(self.line)).candidate
        except ValidationError:
            raise MenndlError(
                f"The journal's line that dispatches {self.candidate.id} is damaged. Delete it."
            ) from None


@dataclass(frozen=True)
class Reported:
    at: float
    trial: Trial
    event: Literal["reported"] = "reported"


@dataclass(frozen=True)
class Interrupted:
    """A worker failed, and its candidate will be tried again."""

    at: float
    trial: Trial
    event: Literal["interrupted"] = "interrupted"


@dataclass(frozen=True)
class Planned:
    at: float
    plan: Plan
    event: Literal["planned"] = "planned"


@dataclass(frozen=True)
class Piloted:
    """A worker spent these seconds on a trial that stored no network. Only earlier releases wrote this."""

    at: float
    arm: str
    seconds: float
    event: Literal["piloted"] = "piloted"


@dataclass(frozen=True)
class SlotsChanged:
    """The job has this many slots, now that it knows how many trainers suit a GPU."""

    at: float
    slots: int
    event: Literal["slots"] = "slots"


@dataclass(frozen=True)
class Retired:
    """A slot gets no more work in this job."""

    at: float
    slot: int
    host: str
    device: str
    cause: str
    event: Literal["retired"] = "retired"


@dataclass(frozen=True)
class WeightsDropped:
    """A network's weights were dropped."""

    at: float
    id: str
    file_bytes: int
    event: Literal["thinned"] = "thinned"


@dataclass(frozen=True)
class Heartbeat:
    at: float
    event: Literal["heartbeat"] = "heartbeat"


@dataclass(frozen=True)
class Ended:
    at: float
    complete: bool
    event: Literal["ended"] = "ended"


_Brief = (
    Began | Reported | Interrupted | Planned | Piloted | SlotsChanged | Retired | WeightsDropped | Heartbeat | Ended
)
Event = _Brief | Dispatched
_CODEC: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
_SKIMMING: TypeAdapter[_Brief | DispatchedOutline] = TypeAdapter(
    Annotated[_Brief | DispatchedOutline, Field(discriminator="event")]
)


def read_journal(path: Path, skim: bool = False) -> Iterator[Event | DispatchedOutline]:
    if path.exists():
        with path.open("rb", buffering=2**20) as lines:
            for line in lines:
                if line_matches(line) is False:
                    continue
                try:
                    event = (_SKIMMING if skim else _CODEC).validate_json(line)
                except ValidationError:
                    # A kill can tear a line. Whatever it said of a trained network is in that network's file.
                    continue
                if isinstance(event, DispatchedOutline):
                    event.line = line
                yield event


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        with needing_room(path):
            self._file = path.open("a+b")
        if self._file.tell():
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")

    def append(self, event: Event) -> None:
        with needing_room(self._path):
            self._file.write(checksummed_line(_CODEC.dump_json(event)))
            self._file.flush()
            # NFS shows other hosts nothing that has not been synced.
            if isinstance(event, Began | Heartbeat | Ended):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        # Only a line that `append` has already failed on can be left to write.
        with suppress(OSError):
            self._file.close()
