"""A graph as a torch module."""

from collections.abc import Collection
from itertools import compress
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from menndl.graph.graph import INPUT, SHRINK, SPECTROGRAM, Graph
from menndl.graph.joining import join
from menndl.nn.modules import MODULES, Whiten
from menndl.store.files import Arrays
from menndl.store.model_file import StoredModel

Module = TypeVar("Module", bound=nn.Module)


class Network(nn.Module):
    """A graph as a module. Each node is the child of its name, so a weight is `<node>.<parameter>`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        footprints = graph.footprints()
        for node in graph.nodes:
            self.add_module(node.name, MODULES[node.operation](footprints[node.inputs[0]].shape, **node.arguments))
        self._last_reader = {name: node.name for node in graph.nodes for name in node.inputs}
        self._frozen: Collection[str] = ()
        # The weights that learn slowly, beside others that learn from scratch.
        self.pretrained: Collection[str] = ()

    def freeze(self, nodes: Collection[str]) -> None:
        """Keep these nodes' weights and statistics as they are while the rest is trained."""
        self._frozen = nodes
        for name in nodes:
            self.get_submodule(name).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.freeze(self._frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        values = {INPUT: images}
        for node, module in zip(self.graph.nodes, self.children(), strict=True):
            inputs = [values[name] for name in node.inputs]
            # Dropping a value at its last use keeps inference to a few layers' memory.
            for name in set(node.inputs):
                if self._last_reader[name] == node.name:
                    del values[name]
            values[node.name] = module(*inputs)
        return values[self.graph.nodes[-1].name]

    def tuned_for(self, device: torch.device) -> "Network":
        return channels_last(self, device)

    def initialise(self, sample: Tensor, as_identity: bool = True) -> None:
        """Fit the whitening, and start convolutions as the identity where they can be: deep stacks learn sooner."""
        for node, module in zip(self.graph.nodes, self.children(), strict=True):
            if node.name in (SPECTROGRAM, SHRINK):
                sample = module(sample)
            elif isinstance(module, Whiten):
                module.fit(sample)
            elif (
                as_identity
                and isinstance(module, nn.Conv2d | nn.Conv3d)
                and module.groups == 1
                and node.inputs not in ((INPUT,), (SPECTROGRAM,), (SHRINK,))
                and module.out_channels >= module.in_channels
            ):
                nn.init.dirac_(module.weight.data[: module.in_channels])

    def weights(self) -> dict[str, np.ndarray]:
        return to_arrays(self.state_dict())


def channels_last(network: Module, device: torch.device) -> Module:
    # Tensor by tensor, since `to` takes one layout, and a model of volumes may also have a backbone for their slices.
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return network.to(device)._apply(lambda each: each.to(memory_format=layouts.get(each.ndim, torch.preserve_format)))


def stored_networks(model: StoredModel) -> list[Network]:
    return [built(member.graph, member.weights) for member in model.members]


class Members(NamedTuple):
    """A model's members as networks, whose outputs side by side hold the members' logits.

    `places` gives each member's place among those, and `nodes` its modules by its own names for them.
    """

    networks: list[Network]
    places: list[int]
    nodes: list[dict[str, nn.Module]]


def sharing_trunks(model: StoredModel) -> Members:
    """Build a model's members, and all pretrained ones as one network that computes each frozen trunk once."""
    members = model.members
    pretrained = [each.graph.has_trunk for each in members]
    networks = [built(each.graph, each.weights) for each, shares in zip(members, pretrained, strict=True) if not shares]
    nodes = [dict(network.named_children()) for network in networks]
    if any(pretrained):
        joined = join([(each.graph, each.weights) for each in compress(members, pretrained)])
        networks.append(built(joined.side_by_side(), joined.weights))
        modules = dict(networks[-1].named_children())
        nodes += [{own: modules[name] for own, name in names.items() if own != INPUT} for names in joined.names]
    places = np.argsort(np.argsort(pretrained, kind="stable")).tolist()
    return Members(networks, places, [nodes[place] for place in places])


def built(graph: Graph, weights: Arrays) -> Network:
    network = Network(graph).eval()
    load_weights(network, weights)
    return network


def load_weights(network: nn.Module, weights: Arrays) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def to_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}
