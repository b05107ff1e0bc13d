"""Take one step towards a cheaper genome, trying the mildest change first."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from menndl.genome.expression import node_name
from menndl.genome.genes import Genome
from menndl.genome.space import SearchSpace
from menndl.graph.graph import Cost
from menndl.graph.operations import Footprint


def smaller(genome: Genome, footprints: Mapping[str, Footprint], cost: Cost, space: SearchSpace) -> Genome | None:
    return next(_reductions(genome, footprints, cost, space), None)


def _reductions(
    genome: Genome, footprints: Mapping[str, Footprint], cost: Cost, space: SearchSpace
) -> Iterator[Genome]:
    too_many_parameters = cost.parameters > space.max_parameters

    def burden(name: str) -> int:
        footprint = footprints[name]
        return footprint.parameters if too_many_parameters else footprint.macs

    global_readouts = [readout for readout in space.readout if readout != "flatten"]
    pooled = [replace(genome, readout=readout) for readout in global_readouts if genome.readout == "flatten"]
    if too_many_parameters:
        yield from pooled

    costliest_first = sorted(genome.genes, key=lambda gene: -burden(node_name(gene)))
    for settings, direction in ((("channels", "units"), -1), (("kernel", "patch"), -1), (("stride",), 1)):
        for gene in costliest_first:
            for setting in gene.settings.keys() & settings:
                choices = space.choices(setting)
                position = choices.index(gene.settings[setting]) + direction
                if 0 <= position < len(choices):
                    yield genome.with_gene(gene.having(**{setting: choices[position]}))

    yield from pooled
    for gene in costliest_first:
        if gene.kind != "pool" and (gene.kind != "conv" or genome.count("conv") > space.min_convolutions):
            yield genome.without(gene)
