"""A merged network as a graph of allow-listed operations, which is stored and loaded like any other."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from ensemble.supermodel.layers import INPUT, Layer, Layers, Units, gathering
from menndl.graph.graph import Argument, Graph, Node
from menndl.graph.operations import Shape
from menndl.nn.network import Network

_WEIGHT_NAMES = {"mean": "running_mean", "variance": "running_var"}


def _filters(layer: Layer) -> dict[str, Argument]:
    return {"channels": layer.width, "kernel": layer.tensors["weight"].shape[2], "stride": layer.settings["stride"][0]}


def _window(layer: Layer) -> dict[str, Argument]:
    """Give a convolution's geometry, leaving out what a graph has by default."""
    kernel, (dilation, _), padding = (
        layer.tensors["weight"].shape[2],
        layer.settings["dilation"],
        layer.settings["padding"],
    )
    unusual = {"dilation": dilation, "padding": padding} if (dilation, padding) != (1, (kernel // 2,) * 2) else {}
    return {"kernel": kernel, "stride": layer.settings["stride"][0], **unusual}


_ARGUMENTS: dict[str, Callable[[Layer], Mapping[str, Argument]]] = {
    "conv": lambda layer: _window(layer) | {"channels": layer.width, "bias": "bias" in layer.tensors},
    "depthwise_conv": _window,
    "fixed_conv": _filters,
    "linear": lambda layer: {"units": layer.width},
    "max_pool": lambda layer: {"size": layer.settings["kernel_size"][0]},
    "mean_pool": lambda layer: {"size": layer.settings["kernel_size"][0]},
    "dropout": lambda layer: {"rate": layer.settings["p"]},
    "scale": lambda layer: layer.settings,
    "edge_pad": lambda layer: layer.settings,
}


def to_network(layers: Layers, image_shape: Shape) -> Network:
    """Convert layers that came from a `Network` back. A graph cannot express other paddings and windows."""
    widths = {INPUT: image_shape[0]} | {layer.name: layer.width for layer in layers}
    sizes = {INPUT: image_shape[1:]} | {layer.name: layer.size for layer in layers}
    nodes, weights = list[Node](), dict[str, torch.Tensor]()

    def operand(name: str, units: Units) -> str:
        names, picks = gathering(units, widths)
        if picks is None and len(names) == 1:
            return names[0]
        nodes.append(Node(name, "gather", names, {"picks": _stored_picks(units, names, widths, sizes[names[0]])}))
        return name

    for layer in layers:
        inputs = tuple(operand(f"{layer.name}_input_{number}", units) for number, units in enumerate(layer.sources))
        arguments = _ARGUMENTS[layer.operation](layer) if layer.operation in _ARGUMENTS else {}
        nodes.append(Node(layer.name, layer.operation, inputs, arguments))
        for key, tensor in layer.tensors.items():
            flat = len(layer.size) == 1 and tensor.ndim > 1
            weights[f"{layer.name}.{_WEIGHT_NAMES.get(key, key)}"] = tensor.mT.flatten(-2) if flat else tensor
    network = Network(Graph(image_shape, tuple(nodes)))
    counters = {key: value for key, value in network.state_dict().items() if key.endswith("num_batches_tracked")}
    network.load_state_dict(weights | counters)
    return network.eval()


def _stored_picks(units: Units, names: tuple[str, ...], widths: Mapping[str, int], size: Shape) -> tuple[int, ...]:
    """Index units in a graph's layout, whose flat vectors hold all the channels of one position at a time."""
    positions = math.prod(size) if len(size) == 1 else 1
    ends = np.cumsum([widths[name] * positions for name in names]).tolist()
    starts = dict(zip(names, [0, *ends], strict=False))
    return tuple(starts[name] + place * widths[name] + channel for place in range(positions) for name, channel in units)
