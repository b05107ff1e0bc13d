"""Scale a genome's depth and width together to another cost, and adapt its recipe to a long training."""

import math
from dataclasses import replace
from itertools import count
from typing import Any

from menndl.genome.genes import STAGE, Gene, Genome
from menndl.genome.repair import fit_depth, repair, within_limits
from menndl.genome.space import Problem, SearchSpace
from menndl.genome.variation import by_resolution

# Depth grows as this power of the cost, and width makes up the rest.
_DEPTH_EXPONENT = 1 / 3
_FEWEST_DEEPER = 1.5
_REGULARISED = {"shift": 0.125, "erase": 0.25, "drop_path": 0.1, "label_smoothing": 0.1}


def scaled(genome: Genome, macs: float, problem: Problem) -> Genome:
    """Deepen the genome, and give it the allowed width whose multiply-adds are nearest to `macs`."""
    deeper = fit_depth(
        _deepened(genome, (macs / problem.cost(genome).macs) ** _DEPTH_EXPONENT, problem.space), problem.space
    )
    estimate = math.sqrt(macs / problem.cost(deeper).macs)
    widths = [_widened(deeper, estimate * 2 ** (step / 8), problem.space) for step in range(-4, 5)]
    costs = [(problem.cost(each), each) for each in widths]
    allowed = [pair for pair in costs if within_limits(pair[0], problem)] or costs[:1]
    return repair(min(allowed, key=lambda pair: abs(math.log(pair[0].macs / macs)))[1], problem)


def regularised(genome: Genome, problem: Problem) -> Genome:
    """Turn on the augmentation and regularisation that pay only in a long training, as far as the space allows."""
    stronger: dict[str, Any] = {
        name: max(value, getattr(genome.training, name)) for name, value in _REGULARISED.items()
    }
    return repair(replace(genome, training=replace(genome.training, resize=False, **stronger)), problem)


def _widened(genome: Genome, factor: float, space: SearchSpace) -> Genome:
    features = (
        gene.having(channels=space.nearest("channels", factor * int(gene.settings["channels"])))
        if gene.convolutions
        else gene
        for gene in genome.features
    )
    return replace(genome, features=tuple(features))


def _deepened(genome: Genome, factor: float, space: SearchSpace) -> Genome:
    """Multiply the blocks of each stage. A genome without stages gets residual ones at its last three resolutions."""
    if stages := [gene for gene in genome.features if gene.kind == STAGE]:
        for stage in stages:
            genome = genome.with_gene(
                stage.having(blocks=space.nearest("blocks", factor * int(stage.settings["blocks"])))
            )
        return genome
    if factor < _FEWEST_DEEPER or not space.allows(STAGE):
        return genome
    groups, ids = by_resolution(genome.features), count(genome.next_id())
    activation = next((gene.settings["activation"] for gene in genome.features if gene.kind == "activation"), "relu")
    blocks = {"block": "residual", "blocks": space.nearest("blocks", factor - 0.5), "kernel": 3, "stride": 1}
    for group in groups[-4:-1] or groups:
        if widths := [gene.settings["channels"] for gene in group if gene.kind == "conv"]:
            group.append(
                Gene(next(ids), STAGE, {**blocks, "channels": widths[-1], "activation": activation, "excite": False})
            )
    return replace(genome, features=tuple(gene for group in groups for gene in group))
