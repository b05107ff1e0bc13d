"""The largest data that is taken. Each limit is checked on headers, before the memory is asked for."""

from menndl.errors import MenndlError

MOST_IMAGES = 20_000_000
MOST_CLASSES = 20_000
MOST_CHANNELS = 1024
MOST_VALUES_IN_A_FILE = 500_000_000
MOST_VALUES_FOR_A_NETWORK = 2**24
MOST_TABLE_BYTES = 2**30


def require_within(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise MenndlError(f"There are {count:,} {what}, and the limit is {limit:,}. {remedy}")
