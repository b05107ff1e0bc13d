"""A member's layers and ancestors, ready to draw."""

import math
from dataclasses import dataclass

from menndl.data.dataset import Manifest
from menndl.genome.backbones import INPUT_NODE, READOUT_NODE
from menndl.genome.encoder_decoder import LEVEL, level_node
from menndl.genome.expression import describe, label_of, node_name, to_graph, trunk_label
from menndl.genome.genes import MAP, STAGE, Genome
from menndl.genome.layers import LAYER_TYPES
from menndl.graph.graph import INPUT
from menndl.store.history import History
from menndl.store.trial import Candidate, Success

_MOST_ANCESTORS = 6


@dataclass(frozen=True)
class Block:
    """One layer as drawn. `height` grows with the side of its output, and `width` with its channels."""

    kind: str
    label: str
    shape: str
    height: int
    width: int


@dataclass(frozen=True)
class Ancestor:
    """One of a member's ancestors. `link` says how its child came from it."""

    id: str
    fitness: float | None
    link: str


@dataclass(frozen=True)
class MemberView:
    """A member as shown. `ancestors` run from the parent backwards, and `earlier` counts those beyond them."""

    success: Success
    description: str
    blocks: list[Block]
    ancestors: list[Ancestor]
    earlier: int


def member_view(network_id: str, history: History, data: Manifest) -> MemberView:
    candidate, success = history.candidates[network_id], history.trials[network_id].outcome
    assert isinstance(success, Success)
    line, child = [], candidate
    while child.parents and child.parents[0] in history.candidates:
        parent = history.trials.get(child.parents[0])
        link = _link(child, history.candidates[child.parents[0]])
        fitness = parent.outcome.fitness if parent and isinstance(parent.outcome, Success) else None
        line.append(Ancestor(child.parents[0], fitness, link + ", weights kept" * bool(child.start)))
        child = history.candidates[child.parents[0]]
    blocks = _blocks(candidate.genome, data)
    return MemberView(success, describe(candidate.genome), blocks, line[:_MOST_ANCESTORS], len(line[_MOST_ANCESTORS:]))


def _link(child: Candidate, parent: Candidate) -> str:
    """Say how a network came from its first parent."""
    if child.teachers:
        return "distilled"
    if child.genome == parent.genome and child.start:
        return "went on"
    if child.role == "retrain" or (child.genome == parent.genome and not child.finalist):
        return "retrained"
    if child.finalist:
        return "promoted"
    if child.parents[1:]:
        return f"crossed with {child.parents[1]}"
    return f"mutated ({', '.join(child.mutations)})" if child.mutations else "mutated"


def _blocks(genome: Genome, data: Manifest) -> list[Block]:
    # A plugin's layer keeps its input's shape, so the rest can be drawn without the plugin.
    genome = genome.without(*(gene for gene in genome.genes if gene.kind not in (*LAYER_TYPES, LEVEL)))
    footprints = to_graph(genome, data.preprocessing.image_shape, data.task.output_size).footprints()

    def block(kind: str, label: str, node: str) -> Block:
        channels, *sides = footprints[node].shape
        height = 18 + 70 * math.log1p(max(sides, default=0)) / math.log1p(max(data.preprocessing.image_shape[1:]))
        width = 4 + 1.6 * math.sqrt(min(channels, 1024)) if kind in ("conv", STAGE, "dense", "whiten", "input") else 5
        return Block(
            "conv" if kind == STAGE else kind,
            label,
            "×".join(map(str, (*sides, channels))),
            round(height),
            round(width),
        )

    if genome.readout == MAP:
        down = [block("conv", label_of(gene), level_node(gene)) for gene in genome.features]
        up = [block("pool", "up", f"up_{gene.id}_enlarged") for gene in genome.features[-2::-1]]
        return [block("input", "input", "input"), *down, *up, block("dense", "outputs", "logits")]
    features, head = (
        [block(gene.kind, label_of(gene), node_name(gene)) for gene in section]
        for section in (genome.features, genome.head)
    )
    if genome.trunk:
        shown = INPUT_NODE if genome.trunk.is_pretrained else INPUT
        features = [block("conv", trunk_label(genome.trunk), shown)]
    readout = block("pool", genome.readout, READOUT_NODE)
    return [block("input", "input", "input"), *features, readout, *head, block("dense", "outputs", "classifier")]
