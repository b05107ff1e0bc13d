"""Signals that ask a job to checkpoint and stop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# "Try again later": a batch script requeues on it.
REQUEUE_STATUS = os.EX_TEMPFAIL
# One Ctrl-C can arrive twice: from the terminal, and again from a launcher.
_ECHO_SECONDS = 1.0


def end_quietly_on_interrupt() -> None:
    """If this process is the menndl command, let Ctrl-C end it without a traceback while it starts."""
    # While `python -m` imports its package, the package's name is not yet in `argv`.
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else Path("".join(sys.argv[:1])).name
    if program == "menndl" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_at_once)


def restore_interrupt() -> None:
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


class Stopped(Exception):
    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(cause)
        self.cause = cause

    @property
    def status(self) -> int:
        return REQUEUE_STATUS if self.cause == signal.SIGUSR1 else 128 + self.cause

    def as_exit(self) -> BaseException:
        """Make the exception that ends the calling program as the signal would have."""
        return KeyboardInterrupt() if self.cause == signal.SIGINT else SystemExit(self.status)


class StopRequest:
    """Whether a stop was asked for. `cause` is the first signal, and a second Ctrl-C waits for nothing."""

    def __init__(self) -> None:
        self.cause: signal.Signals | None = None
        self._asked_at, self._at_once = 0.0, False

    def ask(self, cause: signal.Signals) -> None:
        if self.cause is None:
            self.cause, self._asked_at = cause, time.monotonic()

    def raise_if_asked(self) -> None:
        if self.cause:
            raise Stopped(self.cause)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the stop signals. Python gives them to the main thread alone, so elsewhere this does nothing."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {each: signal.signal(each, self._handle) for each in STOP_SIGNALS if is_main}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Raise as soon as a signal comes, during long work that leaves nothing to save."""
        self._at_once = True
        try:
            self.raise_if_asked()
            yield
        finally:
            self._at_once = False

    def _handle(self, number: int, frame: object) -> None:
        if number == self.cause == signal.SIGINT and time.monotonic() > self._asked_at + _ECHO_SECONDS:
            raise KeyboardInterrupt
        self.ask(signal.Signals(number))
        if self._at_once:
            self._at_once = False
            self.raise_if_asked()
