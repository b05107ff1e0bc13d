"""Parse and print lengths of time and amounts of disk."""

import math
import re
from contextlib import suppress
from datetime import timedelta

from pydantic import ByteSize, TypeAdapter

from menndl.errors import MenndlError

Duration = str | float | timedelta
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_UNITS = {"d|days?": 86400, "h|hrs?|hours?": 3600, "m|mins?|minutes?": 60, "s|secs?|seconds?": 1}
_WITH_UNITS = re.compile("".join(f"(?:{_NUMBER} *(?:{unit}) *)?" for unit in _UNITS))
_AS_A_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def to_seconds(duration: Duration, flag: str = "--time") -> float:
    """Parse `90s`, `10m`, `1h30m`, `[D-]HH:MM:SS`, or plain seconds."""
    text = str(duration.total_seconds() if isinstance(duration, timedelta) else duration).strip().lower()
    match = _WITH_UNITS.fullmatch(text + "s" if re.fullmatch(_NUMBER, text) else text) or _AS_A_CLOCK.fullmatch(text)
    seconds = (
        sum(float(part or 0) * unit for part, unit in zip(match.groups(), _UNITS.values(), strict=True)) if match else 0
    )
    if not 0 < seconds < math.inf:
        raise MenndlError(f"{flag} is {duration!r}. Give a length of time such as 90s, 10m, 1h30m or 02:00:00.")
    return seconds


def readable(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


Size = str | int


def to_bytes(size: Size, flag: str = "--disk") -> int:
    """Parse `500MB`, `50G`, `1.5 TiB`, or plain bytes."""
    # ByteSize would read the start of "1,5GB" and pass over the rest.
    if re.fullmatch(r"[0-9]*\.?[0-9]+ *[a-zA-Z]*", text := str(size).strip()):
        with suppress(ValueError):
            if count := TypeAdapter(ByteSize).validate_python(text):
                return int(count)
    raise MenndlError(f"{flag} is {size!r}. Give a size such as 500MB, 50GB or 1.5TiB.")


def readable_size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")
