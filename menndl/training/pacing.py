"""How far through its schedule a training is, and the learning rate there."""

import time
from collections.abc import Callable

_WARM_UP = 0.1


def learning_rate(progress: float) -> float:
    """A share of the peak: a straight line up, then a straight line down to nothing."""
    return max(1e-3, min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)))


class Pace:
    """Progress follows the steps, or the clock if that runs ahead, so the rate has annealed when time is up."""

    def __init__(
        self, steps: int, done: float, seconds: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._steps, self._done, self._seconds, self._clock = steps, done, seconds, clock
        self._began = clock()

    def progress(self, step: int) -> float:
        by_steps = step / self._steps
        if self._seconds is None:
            return by_steps
        spent = (self._clock() - self._began) / max(self._seconds, 1e-9)
        return min(1.0, max(by_steps, self._done + (1 - self._done) * spent))
