"""A graph as a torch module."""

import numpy as np
import torch
from torch import Tensor, nn

from menndl.graph.graph import INPUT, Graph
from menndl.nn.modules import MODULES, Whiten
from menndl.store.files import Arrays
from menndl.store.model_file import StoredModel


class Network(nn.Module):
    """A graph as a module. Each node is the child of its name, so a weight is `<node>.<parameter>`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        footprints = graph.footprints()
        for node in graph.nodes:
            self.add_module(node.name, MODULES[node.operation](footprints[node.inputs[0]].shape, **node.arguments))
        self._last_reader = {name: node.name for node in graph.nodes for name in node.inputs}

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
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def initialise(self, sample: Tensor, as_identity: bool = True) -> None:
        """Fit the whitening, and start convolutions as the identity where they can be: deep stacks learn sooner."""
        for node, module in zip(self.graph.nodes, self.children(), strict=True):
            if isinstance(module, Whiten):
                module.fit(sample)
            elif (
                as_identity
                and isinstance(module, nn.Conv2d)
                and module.groups == 1
                and node.inputs != (INPUT,)
                and module.out_channels >= module.in_channels
            ):
                nn.init.dirac_(module.weight.data[: module.in_channels])

    def weights(self) -> dict[str, np.ndarray]:
        return to_arrays(self.state_dict())


def stored_networks(model: StoredModel) -> list[Network]:
    networks = [Network(member.graph).eval() for member in model.members]
    for network, member in zip(networks, model.members, strict=True):
        load_weights(network, member.weights)
    return networks


def load_weights(network: nn.Module, weights: Arrays) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def to_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}
