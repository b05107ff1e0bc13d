"""Time a command."""

import subprocess
import time


def timed(*command: object) -> tuple[str, float]:
    """Run a command, and return its output and the seconds that it took."""
    began = time.monotonic()
    output = subprocess.check_output([str(part) for part in command], text=True)
    return output, round(time.monotonic() - began, 1)
