"""Amounts of disk, as users type and read them."""

import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter

from menndl.errors import MenndlError

Size = str | int


def to_bytes(size: Size) -> int:
    """Takes `500MB`, `50G`, `1.5 TiB`, or plain bytes."""
    # ByteSize would read the start of "1,5GB" and pass over the rest.
    if re.fullmatch(r"[0-9]*\.?[0-9]+ *[a-zA-Z]*", text := str(size).strip()):
        with suppress(ValueError):
            if count := TypeAdapter(ByteSize).validate_python(text):
                return int(count)
    raise MenndlError(f"--disk is {size!r}. Give a size such as 500MB, 50GB or 1.5TiB.")


def readable_size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")
