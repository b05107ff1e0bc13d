"""The family of heads on a frozen trunk, and the sizes and costs of trunks."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from menndl.genome.architectures import ARCHITECTURES
from menndl.genome.backbones import Backbone, shared_readouts, trunk_graph
from menndl.genome.expression import largest_head_graph
from menndl.genome.genes import Genome, Training, Trunk
from menndl.genome.random_filters import has_random_filters, work_of_one_filter
from menndl.genome.space import Problem
from menndl.graph.graph import Cost
from menndl.graph.operations import Shape

# With up to this many images, a head gives out-of-fold logits for each, which takes cubic time.
MOST_OUT_OF_FOLD = 4000
_CNN_STRIDE, _USUAL_EXPANSION = 32, 12_000
# The widths of a head's kernel, in the order in which they are tried.
BANDWIDTHS = (0.7, 1.4)
_FILTER_BANDWIDTHS = (4.0, 1.4)
_HEAD_TRAINING = Training("kernel-ridge", 1.0, 1.0, 0, 0.0, 0.0, False)


@lru_cache(4096)
def trunk_cost(trunk: Trunk, image_shape: Shape) -> Cost:
    return trunk_graph(trunk, image_shape).cost()


_readouts = lru_cache(256)(shared_readouts)


def exact_head_macs(examples: int, inversions: int = 4) -> float:
    """Count the work of a head with out-of-fold logits: its kernel, and inversions in double precision."""
    return examples**2 * (_USUAL_EXPANSION + inversions * examples)


def is_within_limits(genome: Genome, problem: Problem, labelled: float = math.inf) -> bool:
    """Tell whether a genome on a trunk is within the limits that the user set. A head grows with the `labelled`."""
    space = problem.space
    if not (space.max_macs or space.max_parameters):
        return True
    if genome.trunk and genome.is_frozen:
        cost = largest_head_graph(genome.trunk, problem.image_shape, problem.outputs, labelled).cost()
    else:
        cost = problem.cost(genome)
    return cost.macs <= (space.max_macs or math.inf) and cost.parameters <= (space.max_parameters or math.inf)


@dataclass(frozen=True)
class HeadFamily:
    """The heads for a problem with this many `labelled` examples, those for validation included."""

    problem: Problem
    labelled: int

    def sizes(self, backbone: Backbone, smallest: int, largest: int) -> list[Trunk]:
        """List a whole backbone at the input sizes in this range of which its strides leave nothing over."""
        architecture = ARCHITECTURES[backbone.architecture]
        step = architecture.step if architecture.has_tokens else _CNN_STRIDE
        return [backbone.whole(side) for side in range(step * math.ceil(smallest / step), largest + 1, step)]

    def work(self, whole: Trunk) -> int:
        """Count the multiply-adds that a frozen pass spends on one example, or as many as would take as long."""
        if has_random_filters(whole):
            return whole.side * work_of_one_filter(self.problem.image_shape)
        return trunk_cost(whole, self.problem.image_shape).macs

    def heads(self, whole: Trunk) -> list[Genome]:
        """List the heads within the limits that one pass of a frozen trunk serves: each readout, at each bandwidth."""
        readouts = _readouts(whole, self.problem.image_shape, self.labelled)
        bandwidths = _FILTER_BANDWIDTHS if has_random_filters(whole) else BANDWIDTHS
        trunks = (replace(readout, bandwidth=bandwidth) for bandwidth in bandwidths for readout in readouts)
        heads = (Genome((), "mean", (), _HEAD_TRAINING, trunk=each) for each in trunks)
        return [each for each in heads if is_within_limits(each, self.problem, self.labelled)]
