"""Lengths of time, as users type and read them."""

import math
import re
from datetime import timedelta

from menndl.errors import MenndlError

Duration = str | float | timedelta
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_UNITS = {"d|days?": 86400, "h|hrs?|hours?": 3600, "m|mins?|minutes?": 60, "s|secs?|seconds?": 1}
_WITH_UNITS = re.compile("".join(f"(?:{_NUMBER} *(?:{unit}) *)?" for unit in _UNITS))
_AS_A_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def to_seconds(duration: Duration, flag: str = "--time") -> float:
    """Takes `90s`, `10m`, `1h30m`, `[D-]HH:MM:SS`, or plain seconds."""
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
