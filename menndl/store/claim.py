"""One master to a run, with no file lock: each leaves a note, and goes on only if it then finds no live rival's."""

import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from menndl.errors import MenndlError
from menndl.store.files import from_json, replacing, to_json
from menndl.store.journal import HEARTBEAT_SECONDS
from menndl.store.run import Run

HEARTBEAT_TIMEOUT = 3 * HEARTBEAT_SECONDS
# Two that start together see each other. Both step back for a random moment.
_ATTEMPTS, _LONGEST_BACK_OFF = 4, 0.3


@dataclass(frozen=True)
class Owner:
    """A master's process. `since` is a moment at which it lived."""

    host: str
    pid: int
    since: float

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def lives_here(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # A younger process only has the owner's old id.
            return process.create_time() < self.since + 2 and process.status() != psutil.STATUS_ZOMBIE
        return False


class Claim:
    def __init__(self, run: Run) -> None:
        self._run, self._note = run, run.folder / f".master-{secrets.token_hex(8)}"
        self._released, self._lost = threading.Event(), False

    def take(self) -> None:
        for _ in range(_ATTEMPTS):
            with replacing(self._note) as path:
                path.write_text(to_json(Owner(socket.gethostname(), os.getpid(), time.time())), encoding="utf-8")
            others = (note for note in self._run.folder.glob(".master-*") if note != self._note)
            if not (rival := next(filter(None, map(self._live_owner, others)), None)):
                threading.Thread(target=self._keep_fresh, daemon=True).start()
                return
            self._note.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_BACK_OFF))
        assert rival
        raise MenndlError(
            f"{self._run.folder} is in use by process {rival.pid} on {rival.host}. Wait for it, or use another --out."
        )

    def require_held(self) -> None:
        if self._lost:
            raise MenndlError(f"Another job took over {self._run.folder} while this one was suspended. Let it finish.")

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            self._note.unlink()

    def _live_owner(self, note: Path) -> Owner | None:
        """Return a note's owner if it lives, or else remove the note."""
        with suppress(FileNotFoundError, ValueError):
            owner = from_json(Owner, note.read_bytes())
            if owner.lives_here() if owner.is_here else self._is_refreshed(note):
                return owner
        note.unlink(missing_ok=True)
        return None

    def _is_refreshed(self, note: Path) -> bool:
        """Wait to see whether a note is touched. Both times are the file server's, as hosts' clocks may differ."""
        first, give_up = _changed_at(note), time.monotonic() + HEARTBEAT_TIMEOUT
        while _changed_at(self._note) < first + HEARTBEAT_TIMEOUT and time.monotonic() < give_up:
            time.sleep(HEARTBEAT_SECONDS / 20)
            if _changed_at(note) != first:
                return True
            os.utime(self._note)
        return False

    def _keep_fresh(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            try:
                os.utime(self._note)
            except OSError as error:
                self._lost |= isinstance(error, FileNotFoundError)


def _changed_at(path: Path) -> float:
    # Opening makes NFS ask the server.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


@contextmanager
def claiming(run: Run) -> Iterator[Claim]:
    """Hold the run as its only master. If nothing else gets written, no new folder stays behind."""
    claim, new_folders = Claim(run), [each for each in (run.folder, *run.folder.parents) if not each.exists()]
    try:
        claim.take()
        yield claim
    finally:
        claim.release()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
