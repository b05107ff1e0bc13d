"""What a family of genomes offers to evolution, which never looks at their layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol, Self

from menndl.genome.genes import Genome
from menndl.graph.graph import Graph


@dataclass(frozen=True)
class Child:
    """A new genome. `layer_map` takes the id of a layer in its first parent to that layer's id in the child."""

    genome: Genome
    layer_map: dict[int, int]


class Breedable(Protocol):
    """The genomes of one kind that suit a data set and a search space."""

    def designs(self, macs: float, epochs: float, timed: bool) -> Iterator[Genome]:
        """Yield known good genomes for a training of this length, first those nearest to this cost."""

    def sample(self, rng: Random) -> Genome:
        """Draw a valid genome at random."""

    def mutate(self, genome: Genome, mutations: int, rng: Random) -> Child:
        """Make this many random changes, and repair the result."""

    def cross(self, first: Genome, second: Genome, rng: Random) -> Child:
        """Combine two parents. The child is valid only once it has been through `mutate`."""

    def scale(self, genome: Genome, macs: float, regularise: bool) -> Genome:
        """Bring a genome to about this cost, and if asked regularise it more."""

    def features(self, genome: Genome) -> Sequence[float]:
        """Describe a genome by a fixed number of values, in which one mutation is a distance of about 1."""

    def express(self, genome: Genome) -> Graph:
        """Build the network's graph."""

    def describe(self, genome: Genome) -> str:
        """Print a genome as one line. Equal lines mean equal trainings."""

    def changes(self, parent: Genome, child: Genome) -> tuple[str, ...]:
        """Name the ways in which a child differs from its parent."""

    def can_go_on(self, trained: Genome, genome: Genome) -> bool:
        """Tell whether a genome can start from the weights of a trained one, and compute about what that did."""

    def batch_size(self, genome: Genome) -> int:
        """Say how many images one step of training takes."""

    def limited_to(self, macs: float) -> Self:
        """Give the same family, with new genomes shrunk to this cost where they can be."""


class GenomeFamily(Breedable, Protocol):
    """A family of networks from scratch, whose sizes are planned from that of a reference network."""

    @property
    def reference_shrink(self) -> int:
        """How many times smaller the designs see the images."""

    def reference(self, width: float = 1) -> Genome:
        """Give the genome whose cost is the plan's unit, or one that is this many times as wide."""

    def shrunk_for(self, shortage: float) -> "GenomeFamily":
        """Give the same family, with designs that see smaller images if a training is this many times too short."""

    def with_larger_batches(self) -> "GenomeFamily | None":
        """Give the same family with the next batch size for its designs, if there is one."""

    def with_memory_for(self, activations: float) -> "GenomeFamily":
        """Give the same family, with batches of new genomes made small enough for this many activations."""
