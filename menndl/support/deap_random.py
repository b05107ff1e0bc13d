"""DEAP's operators draw from the global `random`. This is the one place that touches it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def drawing_from(rng: random.Random) -> Iterator[None]:
    callers_state = random.getstate()
    random.seed(rng.getrandbits(64))
    try:
        yield
    finally:
        random.setstate(callers_state)
