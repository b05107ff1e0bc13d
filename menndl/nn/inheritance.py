"""Start a child from its parent's weights."""

import math
import re
from collections.abc import Mapping

import torch

from menndl.graph.graph import Graph
from menndl.nn.network import Network
from menndl.store.files import Arrays


@torch.no_grad()
def inherit(network: Network, parent: Arrays, layer_map: Mapping[int, int] | None) -> None:
    """Copy what each mapped layer has in common with the parent's. Without a map, every layer keeps its name.

    Inputs and kernel taps that the parent lacked start at zero in the inherited units, so a wider child computes what
    its parent did. New units keep their fresh weights, and so can learn. A new residual projection is the identity.
    """
    state = network.state_dict()
    flat_nodes, positions = _after_flattening(network.graph)
    for name in state:
        if name.endswith("_projection.weight"):
            torch.nn.init.dirac_(state[name])
    for name, array in parent.items():
        target = state.get(child_name := name if layer_map is None else _name_in_child(name, layer_map))
        source = torch.tensor(array)
        # Whitening filters of another patch size have nothing in common.
        if target is None or target.ndim != source.ndim or (name.startswith("whiten") and target.shape != source.shape):
            continue
        node = child_name.partition(".")[0]
        if source.ndim == flat_nodes.get(node) and source.shape[-1] % positions == 0:
            source, target = _by_channel(source, positions), _by_channel(target, positions)
        sizes = list(zip(source.shape, target.shape, strict=True))
        # Channels align at the start, and kernels at the centre.
        common = [(min(pair), axis >= 2) for axis, pair in enumerate(sizes)]
        source_part, target_part = (
            tuple(
                slice(start := (side - size) // 2 * centred, start + size)
                for side, (size, centred) in zip(tensor.shape, common, strict=True)
            )
            for tensor in (source, target)
        )
        target[target_part[:1]] = 0
        target[target_part] = source[source_part].to(target.device)


def _after_flattening(graph: Graph) -> tuple[dict[str, int], int]:
    """Find the nodes that read channels interleaved by position, and the number of positions.

    Each node comes with the number of axes of its tensors that run over those inputs: a dense layer's bias does not.
    """
    operations = [node.operation for node in graph.nodes]
    if "flatten" not in operations:
        return {}, 1
    start = operations.index("flatten")
    flatten, *norms, dense = graph.nodes[start : operations.index("linear", start) + 1]
    positions = math.prod(graph.footprints()[flatten.inputs[0]].shape[1:])
    return {node.name: 1 for node in norms} | {dense.name: 2}, positions


def _by_channel(weight: torch.Tensor, positions: int) -> torch.Tensor:
    return weight.unflatten(-1, (positions, -1)).mT


def _name_in_child(name: str, layer_map: Mapping[int, int]) -> str:
    """Renumber a name of the form `<kind>_<gene id>[_<part>].<parameter>`. The classifier's has no id."""
    if not (match := re.fullmatch(r"(\w+?_)(\d+)([_.].*)", name)):
        return name
    gene = layer_map.get(int(match[2]))
    return "" if gene is None else f"{match[1]}{gene}{match[3]}"
