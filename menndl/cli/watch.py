"""Show a run's status until it ends."""

import time
from collections.abc import Callable

from menndl.analysis.status import RunStatus

_SECONDS_BETWEEN = 1.0


def watch(read: Callable[[], RunStatus], show: Callable[[RunStatus], str]) -> RunStatus:
    """Show the status, in place on a terminal or at each change in a log, and return the last one."""
    # Imported here so that a plain `status` does not wait for it.
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, shown = Console(stderr=True), None
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            began, status = time.monotonic(), read()
            if status.state != "running":
                return status
            if console.is_terminal:
                live.update(Text(show(status)), refresh=True)
            elif shown != (shown := (status.trained, status.copies, status.failed)):
                console.out(show(status), end="\n\n", highlight=False)
            # A large run takes seconds to read, on a file system that others share.
            time.sleep(max(_SECONDS_BETWEEN, 5 * (time.monotonic() - began)))
