"""The backbones that a search can use: at which sizes, at what speed, and whether their weights are there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from menndl.errors import warn
from menndl.evolution.policy import Choice, Trunks
from menndl.genome.interface import BACKBONES, RANDOM_FILTERS, SPECTROGRAM_SIDE, Backbone, HeadFamily, Trunk
from menndl.store.trial import Failure, Speed


class Weights(Protocol):
    """The run's pretrained weights. `named` is the user's own choice of a backbone."""

    @property
    def named(self) -> Backbone | None: ...

    @property
    def is_downloading(self) -> bool: ...

    def can_be_had(self, source: str) -> bool: ...

    def fetch(self, backbone: Backbone, wait: bool) -> bool:
        """Put weights into the run, and tell whether they are there. Without `wait`, a download goes on aside."""


@dataclass
class Backbones:
    """What the arms on trunks share.

    Attributes:
        heads: The family of heads, which knows the data's shape.
        weights: The run's pretrained weights.
        speed: That of fine-tuning, as far as it is known before any has been timed.
        awaits_downloads: Whether the search stands still during a download, so as not to use up a budget of networks.
    """

    heads: HeadFamily
    weights: Weights
    speed: Speed
    awaits_downloads: bool
    _left_out: set[str] = field(default_factory=set)
    _proven: set[str] = field(default_factory=set)

    def sizes(self, choices: Sequence[Choice]) -> list[Trunk]:
        """List each backbone that can be had at each of its input sizes. One that was named takes the place of all."""
        named, problem = self.weights.named, self.heads.problem
        if named:
            choices = [Choice(named.source, Trunks.SMALLEST_NAMED, Trunks.USUAL_SIDE)]
        # A backbone sees a signal as its spectrogram, and the slices of a volume are about as large.
        own_side = math.isqrt(math.prod(problem.image_shape[-2:])) if problem.dims == 2 else SPECTROGRAM_SIDE
        found = []
        for source, smallest, largest, smallest_of_all, most_enlargement in choices:
            largest = max(smallest, int(min(largest, most_enlargement * own_side)))
            if smallest_of_all and own_side < smallest:
                smallest = max(smallest_of_all, own_side)
            if problem.dims == 3:
                largest = min(largest, Trunks.LARGEST_SLICE)
            elif largest >= Trunks.USUAL_SIDE:
                largest = max(largest, min(own_side, Trunks.LARGEST_SIDE))
            if source not in self._left_out and self.weights.can_be_had(source):
                found += self.heads.sizes(named or BACKBONES[source], smallest, largest)
        return found

    def fetch(self, trunk: Trunk) -> bool:
        if trunk.source == RANDOM_FILTERS:
            return True
        return self.weights.fetch(self.weights.named or BACKBONES[trunk.source], self.awaits_downloads)

    def note(self, trunk: Trunk, failure: Failure | None) -> None:
        """Note how a network ended. A backbone is left out if its first network fails for a cause that would recur."""
        if failure is None:
            self._proven.add(trunk.source)
        elif trunk.source not in self._proven | self._left_out and failure.traceback:
            warn(f"A worker could not run {trunk.source}, so it is left out: {failure.cause}.")
            self._left_out.add(trunk.source)
