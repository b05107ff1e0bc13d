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

from menndl.errors import MenndlError, printable
from menndl.store.files import from_json, replacing, to_json
from menndl.store.journal import HEARTBEAT_SECONDS
from menndl.store.run import Run

HEARTBEAT_TIMEOUT = 3 * HEARTBEAT_SECONDS
# A note that seems this old is stale, whatever is wrong with the clocks.
_SURELY_STALE_SECONDS = 600
# Two that start together see each other. Both step back for a random moment.
_ATTEMPTS, _LONGEST_BACK_OFF = 4, 0.3


@dataclass(frozen=True)
class Owner:
    """A master's process. `since` is a moment at which it lived, and `folder` and `inode` are those of its run."""

    host: str
    pid: int
    since: float
    folder: str | None = None
    inode: int | None = None

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def owns_another(self, folder: Path) -> bool:
        """Tell whether this note was copied with a run. Other hosts may number a folder differently."""
        return (
            self.is_here
            and self.inode not in (None, folder.stat().st_ino)
            and self.folder != printable(str(folder.resolve()))
        )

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
                folder = self._run.folder.resolve()
                self._owner = Owner(
                    socket.gethostname(), os.getpid(), time.time(), printable(str(folder)), folder.stat().st_ino
                )
                path.write_text(to_json(self._owner), encoding="utf-8")
            others = (note for note in self._run.folder.glob(".master-*") if note != self._note)
            if not (rival := next(filter(None, map(self._live_owner, others)), None)):
                threading.Thread(target=self._keep_fresh, daemon=True).start()
                return
            self._note.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_BACK_OFF))
        assert rival
        if rival.is_here and rival.folder not in (None, self._owner.folder):
            raise MenndlError(
                f"{self._run.folder} was moved from {rival.folder} while process {rival.pid} was running on it. "
                "That job stops within seconds. Repeat this command then."
            )
        raise MenndlError(
            f"{self._run.folder} is in use by process {rival.pid} on {rival.host}. Wait for it, or use another --out."
        )

    def require_held(self) -> None:
        folder = self._run.folder
        # A worker that finishes makes the folder anew, so the note is what tells.
        self._lost = self._lost or not self._note.exists()
        if self._lost and not self._run.exists():
            raise MenndlError(
                f"{folder} was moved or deleted while this job was running. To go on, give its new place as --out."
            )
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
            if (
                owner.lives_here() and not owner.owns_another(self._run.folder)
                if owner.is_here
                else self._is_refreshed(note)
            ):
                return owner
        note.unlink(missing_ok=True)
        return None

    def _is_refreshed(self, note: Path) -> bool:
        """Wait to see whether a note is touched. Its age proves little: Lustre stamps it by its writer's clock."""
        first, give_up = _changed_at(note), time.monotonic() + HEARTBEAT_TIMEOUT
        if _changed_at(self._note) > first + _SURELY_STALE_SECONDS:
            return False
        while time.monotonic() < give_up:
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


def is_copy_of_live_run(run: Run) -> bool:
    """Tell whether a run's folder was copied while its master ran, so that the master is not this folder's."""
    with suppress(OSError, ValueError):
        owners = [from_json(Owner, note.read_bytes()) for note in run.folder.glob(".master-*")]
        return bool(owners) and all(owner.owns_another(run.folder) for owner in owners)
    return False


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
