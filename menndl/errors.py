import errno
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TypeVar

from ensemble.errors import EnsembleError

Choice = TypeVar("Choice")
USER_ERROR_STATUS = 2
PLUGIN_HINT = " If it is your own, import its module first, or name that in MENNDL_PLUGINS."
_OUT_OF_MEMORY = (
    "There is not enough memory. Close other programs or ask the scheduler for more, or give fewer or smaller images."
)


class MenndlError(Exception):
    """A problem that the user can fix. The message gives its cause and the remedy."""


class DiskFullError(MenndlError):
    pass


class DamagedFileError(MenndlError):
    def __init__(self, message: str, path: os.PathLike[str] | None = None) -> None:
        super().__init__(message)
        self.path = path


def warn(message: str) -> None:
    """Log a warning, which goes to stderr unless the calling program has set up logging."""
    logging.getLogger("menndl").warning(message)


def look_up(table: Mapping[str, Choice], name: str, what: str, hint: str = "") -> Choice:
    if name not in table:
        raise MenndlError(f"Unknown {what} {name!r}. Choose from: {', '.join(table)}.{hint}")
    return table[name]


def require_positive(value: int | None, flag: str) -> None:
    if value is not None and (not isinstance(value, Integral) or value < 1):
        raise MenndlError(f"{flag} is {value!r}, and must be a whole number of at least 1.")


@contextmanager
def user_errors() -> Iterator[None]:
    """Give callers one exception to catch for what they can fix."""
    try:
        yield
    except EnsembleError as error:
        raise MenndlError(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError.
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory|bad_alloc", str(error)):
            raise
        raise MenndlError(_OUT_OF_MEMORY) from error
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MenndlError(_OUT_OF_MEMORY) from error
        where = f" {error.filename}" if error.filename else " a file"
        raise MenndlError(f"Cannot use{where}: {error.strerror or error}.") from error


@contextmanager
def needing_room(path: os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(
            f"There is no room to write {path}: {error.strerror}. Nothing stored is harmed. "
            "Free some space and repeat the command; a search can also be given --disk."
        ) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def listing(items: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def printable(name: str) -> str:
    """Escape the bytes of a file's name that are not valid text."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
