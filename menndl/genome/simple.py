"""The simple model: one linear layer on the values themselves, which every search must beat."""

import math
from dataclasses import dataclass

from menndl.genome.genes import SIMPLE, Genome, Training, Trunk
from menndl.genome.layers import GraphBuilder
from menndl.graph.operations import Shape

SMOOTHING_WINDOW = 13
# The method of a simple model that had nothing to learn from.
CONSTANT = "a constant, as there are too few examples"
# Neighbours are averaged until no more values are left than this, by the number of axes. A fit takes their cube.
_MOST_VALUES = {1: 2048, 2: 800, 3: 800}
_MANY_EXAMPLES = 500
# Every setting of every method is scored for each output, which more of them would make too slow.
MOST_OUTPUTS = 1000


@dataclass(frozen=True)
class Treatment:
    """What is done to the values first. Scatter is corrected by the standard normal variate (SNV)."""

    name: str
    derivative: int = 0
    corrects_scatter: bool = False
    standardises: bool = False


_TREATMENTS = (
    Treatment("the values"),
    Treatment("the first derivative", derivative=1),
    Treatment("the second derivative", derivative=2),
    Treatment("scatter-corrected values", corrects_scatter=True),
    Treatment("the scatter-corrected first derivative", derivative=1, corrects_scatter=True),
    Treatment("standardised values", standardises=True),
)


def treatments_for(shape: Shape) -> tuple[Treatment, ...]:
    """List the treatments of values of this shape, the most usual first. All but two are for spectra."""
    if len(shape) > 2:
        return _TREATMENTS[:1]
    return _TREATMENTS if shape[1] >= 2 * SMOOTHING_WINDOW else (_TREATMENTS[0], _TREATMENTS[-1])


def simple_genome(shape: Shape, examples: int) -> Genome:
    """Give the genome of a data set's simple model. Its trunk's `side` is how many times smaller it sees the input."""
    channels, *sides = shape
    most = _MOST_VALUES[len(sides)] / (2 if len(sides) == 1 and examples > _MANY_EXAMPLES else 1)
    fitting = (each for each in range(1, max(sides)) if channels * _places(sides, each) <= most)
    trunk = Trunk(SIMPLE, SIMPLE, next(fitting, max(sides)), 1, 1)
    return Genome((), "flatten", (), Training("linear-models", 1.0, 1.0, 0, 0.0, 0.0, False), trunk=trunk)


def values_builder(trunk: Trunk, shape: Shape) -> GraphBuilder:
    graph = GraphBuilder(shape, "zeros", 0.0)
    if trunk.side > 1:
        graph.add("shrink", "mean_pool", size=trunk.side)
    graph.add("readout", "flat_values", variates=any(each.corrects_scatter for each in treatments_for(graph.shape)))
    return graph


def seen_shape(trunk: Trunk, shape: Shape) -> Shape:
    return shape[0], *(math.ceil(side / trunk.side) for side in shape[1:])


def _places(sides: list[int], shrink: int) -> int:
    return math.prod(math.ceil(side / shrink) for side in sides)
