"""A merged network as a graph of allow-listed operations, which is stored and loaded like any other."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from ensemble.supermodel.layers import INPUT, Layer, Layers, Units, gathering
from menndl.graph.graph import Argument, Graph, Node
from menndl.graph.operations import Shape, tensor_shape
from menndl.nn.network import Network

_WEIGHT_NAMES = {"mean": "running_mean", "variance": "running_var"}


def _arguments(layer: Layer, dims: int) -> Mapping[str, Argument]:
    """Give a layer's arguments as a graph has them: for `dims` axes, and without what is there by default."""
    operation, settings = layer.operation, layer.settings
    if operation.endswith("conv"):
        kernel = layer.tensors["weight"].shape[-1]
        arguments: dict[str, Argument] = {"kernel": kernel, "stride": settings["stride"][-1]}
        dilation, padding = settings["dilation"][-1], settings["padding"][-dims:]
        if operation != "fixed_conv" and (dilation, padding) != (1, (kernel // 2,) * dims):
            arguments |= {"dilation": dilation, "padding": padding}
        arguments |= {} if operation == "depthwise_conv" else {"channels": layer.width}
        return arguments | ({"bias": "bias" in layer.tensors} if operation == "conv" else {})
    if operation.endswith("_pool"):
        return {"size": max(settings["kernel_size"])}
    if operation == "edge_pad":
        return {**settings, "sides": settings["sides"][: 2 * dims]}
    if operation == "dropout":
        return {"rate": settings["p"]}
    return {"units": layer.width} if operation == "linear" else settings if operation == "scale" else {}


def to_network(layers: Layers, image_shape: Shape) -> Network:
    """Convert layers that came from a `Network` back. A graph cannot express other paddings and windows."""
    widths = {INPUT: image_shape[0]} | {layer.name: layer.width for layer in layers}
    sizes = {INPUT: tensor_shape(image_shape)[1:]} | {layer.name: layer.size for layer in layers}
    nodes, weights = list[Node](), dict[str, torch.Tensor]()

    def operand(name: str, units: Units) -> str:
        names, picks = gathering(units, widths)
        if picks is None and len(names) == 1:
            return names[0]
        nodes.append(Node(name, "gather", names, {"picks": _stored_picks(units, names, widths, sizes[names[0]])}))
        return name

    for layer in layers:
        inputs = tuple(operand(f"{layer.name}_input_{number}", units) for number, units in enumerate(layer.sources))
        nodes.append(Node(layer.name, layer.operation, inputs, _arguments(layer, len(image_shape) - 1)))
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
