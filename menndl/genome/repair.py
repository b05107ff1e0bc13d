"""Make any genome valid for a problem, and shrink it to the limits on cost."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from menndl.errors import MenndlError
from menndl.genome.expression import node_name
from menndl.genome.genes import SHORTEST_RESIZED_SIDE, STAGE, Gene, Genome, Training
from menndl.genome.layers import LAYER_TYPES
from menndl.genome.space import OPTIONAL, SEARCHED_TRAINING, Problem, SearchSpace
from menndl.graph.graph import Cost
from menndl.graph.operations import Footprint

# Values held for one image in a forward pass. At batch 128 in float32, this is 2 GB.
_AFFORDABLE_ACTIVATIONS = 4_000_000
# Large images need more than that before any network has halved them.
_AFFORDABLE_ACTIVATIONS_PER_VALUE = 20
# And so do the networks of a large plan. A ResNet-50 has about this many multiply-adds to an activation.
_MACS_PER_ACTIVATION = 100


def repair(genome: Genome, problem: Problem) -> Genome:
    """Make a genome valid, and leave a valid one as it is."""
    genome = _tidy(fit_depth(_clamp(genome, problem.space), problem.space), problem)
    genome = replace(genome, spectrogram=problem.of_spectrograms)
    sizes = problem.space.choices("batch_size")
    # This loop is most of the master's work, so each step builds one graph.
    while True:
        footprints = problem.graph(genome).footprints()
        cost = Cost.of(footprints.values())
        # Images are shrunk as they are read.
        activations = cost.activations - math.prod(problem.image_shape) * (genome.shrink > 1)
        has_memory = min(sizes) * activations <= problem.batch_activations
        if has_memory and fits(cost, problem):
            break
        if not (shrunk := next(_reductions(genome, footprints, cost, problem), None)):
            break
        genome = _tidy(shrunk, problem)
    if not within_limits(cost, problem):
        raise MenndlError(
            f"The space holds no network within max_parameters and max_macs: shrinking ends at {cost.parameters:,} "
            f"parameters and {cost.macs:,} multiply-adds for these images. Raise the limit, or allow fewer channels."
        )
    if genome.training.batch_size * activations <= problem.batch_activations:
        return genome
    size = max((each for each in sizes if each * activations <= problem.batch_activations), default=min(sizes))
    return replace(genome, training=replace(genome.training, batch_size=size))


def within_limits(cost: Cost, problem: Problem) -> bool:
    return cost.parameters <= problem.most_parameters and cost.macs <= (problem.space.max_macs or math.inf)


def fits(cost: Cost, problem: Problem) -> bool:
    """Tell whether a cost is within the user's limits, the plan's limit and the usual limit on activations."""
    channels, *size = problem.image_shape
    activations = max(_AFFORDABLE_ACTIVATIONS, _AFFORDABLE_ACTIVATIONS_PER_VALUE * max(3, channels) * math.prod(size))
    if problem.affordable_macs < math.inf:
        activations = max(activations, round(problem.affordable_macs / _MACS_PER_ACTIVATION))
    return within_limits(cost, problem) and cost.macs <= problem.affordable_macs and cost.activations <= activations


def _clamp(genome: Genome, space: SearchSpace) -> Genome:
    def clamped(gene: Gene) -> Gene:
        settings = {"dilation": 1, **gene.settings} if gene.convolutions else gene.settings
        nearest = {name: space.nearest(name, value) for name, value in settings.items()}
        # An optional setting that is off is left out, so that equal genomes compare equal.
        return Gene(gene.id, gene.kind, {name: value for name, value in nearest.items() if value != OPTIONAL.get(name)})

    features, head = (
        tuple(clamped(gene) for gene in section if space.allows(gene.kind))
        for section in (genome.features, genome.head)
    )
    training = clamped_training(genome.training, space)
    readout, padding, shrink = (space.nearest(name, getattr(genome, name)) for name in ("readout", "padding", "shrink"))
    return Genome(features, readout, head, training, padding, shrink)


def clamped_training(training: Training, space: SearchSpace) -> Training:
    return replace(training, **{name: space.nearest(name, getattr(training, name)) for name in SEARCHED_TRAINING})


def fit_depth(genome: Genome, space: SearchSpace) -> Genome:
    """Add or remove layers to keep within the limits on depth. Only single convolutions count towards the least."""
    for kind, most in (("conv", space.max_convolutions or len(genome.genes)), ("dense", space.max_dense)):
        if excess := [gene for gene in genome.genes if gene.kind == kind][most:]:
            genome = genome.without(*excess)
    while genome.count("conv") < space.min_convolutions:
        block = (
            Gene(genome.next_id(), "conv", {"channels": 32, "kernel": 3, "stride": 1}),
            Gene(genome.next_id() + 1, "activation", {"activation": "relu"}),
        )
        genome = _clamp(replace(genome, features=genome.features + block), space)
    while genome.convolutions > (space.max_convolutions or math.inf):
        genome = genome.without([gene for gene in genome.features if gene.kind == STAGE][-1])
    return genome


def _tidy(genome: Genome, problem: Problem) -> Genome:
    """Drop the layers and settings that would do nothing, so that they cannot pile up or pass for a new genome."""
    shrink = min(genome.shrink, problem.shrinks()[-1])
    side = problem.side(shrink)
    convolutions_ahead = genome.count("conv")
    features: list[Gene] = []
    for gene in genome.features:
        convolutions_ahead -= gene.kind == "conv"
        useless = {"pool": side == 1, "whiten": bool(features), "residual": convolutions_ahead == 0}
        if not useless.get(gene.kind) and not _repeats(gene, features):
            features.append(gene)
            side = math.ceil(side / (2 if gene.kind == "pool" else int(gene.settings.get("stride", 1))))
    head: list[Gene] = []
    for gene in genome.head:
        if not _repeats(gene, head):
            head.append(gene)
    # A flattened vector has one length only, and tiny images have no detail to spare.
    resizable = genome.readout != "flatten" and max(problem.image_shape[1:]) > SHORTEST_RESIZED_SIDE
    training = genome.training if resizable else replace(genome.training, resize=False)
    if training.drop_path and not any(
        gene.kind == "residual" or gene.settings.get("block", "plain") != "plain" for gene in features
    ):
        training = replace(training, drop_path=problem.space.drop_path[0])
    if problem.dims == 1:
        training = replace(training, flip_vertical=False, rotate=0.0, zoom=0.0)
    if problem.dims == 1 or problem.image_shape[-1] != problem.image_shape[-2]:
        training = replace(training, quarter_turns=False)
    return replace(genome, features=tuple(features), head=tuple(head), training=training, shrink=shrink)


def _repeats(gene: Gene, earlier: list[Gene]) -> bool:
    """Tell whether the gene's kind has already appeared since the last layer that changes the shape."""
    for other in reversed(earlier):
        if LAYER_TYPES[other.kind].stacks:
            return False
        if other.kind == gene.kind:
            return True
    return False


def _reductions(genome: Genome, footprints: Mapping[str, Footprint], cost: Cost, problem: Problem) -> Iterator[Genome]:
    """Yield genomes that are one step cheaper, the mildest change first."""
    space, too_many_parameters = problem.space, cost.parameters > problem.most_parameters

    def burden(gene: Gene) -> int:
        name = node_name(gene)
        nodes = [node for node in footprints if node.startswith(f"{name}_")] if gene.kind == STAGE else [name]
        return sum(footprints[node].parameters if too_many_parameters else footprints[node].macs for node in nodes)

    global_readouts = [readout for readout in space.readout if readout != "flatten"]
    pooled = [replace(genome, readout=readout) for readout in global_readouts if genome.readout == "flatten"]
    if too_many_parameters:
        yield from pooled

    costliest_first = sorted(genome.genes, key=lambda gene: -burden(gene))
    for settings, direction in ((("channels", "units", "blocks"), -1), (("kernel", "patch"), -1), (("stride",), 1)):
        for gene in costliest_first:
            for setting in filter(gene.settings.__contains__, settings):
                choices = space.choices(setting)
                position = choices.index(gene.settings[setting]) + direction
                if 0 <= position < len(choices):
                    yield genome.with_gene(gene.having(**{setting: choices[position]}))

    yield from pooled
    for gene in costliest_first:
        if gene.kind != "pool" and (gene.kind != "conv" or genome.count("conv") > space.min_convolutions):
            yield genome.without(gene)
