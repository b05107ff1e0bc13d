"""The order in which a search first tries its recipes. `python -m benchmarks.suite portfolio` learns it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("portfolio.json")
# The names of the arms.
FINE_TUNES = "fine-tunes"
FROM_SCRATCH = "from scratch"
ON_SPECTROGRAMS = "from scratch on spectrograms"
CONVOLUTIONAL_HEADS = "convolutional heads"
TRANSFORMER_HEADS = "transformer heads"
FILTER_HEADS = "heads on random filters"


class Step(NamedTuple):
    """An arm, and the name of one of its designs if it has several."""

    arm: str
    design: str = ""


def kind_of_input(dims: int, has_spectrograms: bool) -> str:
    return "long signals" if has_spectrograms else {1: "short signals", 2: "images", 3: "volumes"}[dims]


def portfolio_for(dims: int, has_spectrograms: bool) -> list[Step]:
    """List the steps for inputs with this many axes, the most useful first."""
    return [Step(**each) for each in json.loads(FILE.read_text())[kind_of_input(dims, has_spectrograms)]]


def designs_of(arm: str, steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(each.design for each in steps if each.arm == arm)
