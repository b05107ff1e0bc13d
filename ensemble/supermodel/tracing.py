"""Read a torch module into layers."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ensemble.errors import EnsembleError
from ensemble.supermodel.layers import INPUT, Layer, Layers, Units, trimmed
from ensemble.supermodel.network import build
from ensemble.supermodel.operations import Operation, UnsupportedError, operation_of


@dataclass(frozen=True)
class _Value:
    units: Units
    size: tuple[int, ...]
    # The module holds this value with its channels last, which decides the order of a flat vector's weights.
    channels_last: bool = False


class _Reader(fx.Interpreter):
    """Record a module's layers while running it, so that every shape is known."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.layers: list[Layer] = []
        self._values: dict[fx.Node, _Value] = {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        operands = [node for node in _nodes_in(n) if node in self._values]
        if n.op == "placeholder" and not self._values:
            self._values[n] = _Value(tuple((INPUT, each) for each in range(result.shape[1])), tuple(result.shape[2:]))
        elif n.op == "output":
            if not isinstance(result, Tensor) or result.ndim != 2 or self._values[operands[0]].size != (1,):
                raise EnsembleError("Cannot merge a network that does not end in one logit for each class.")
            self.layers.append(Layer("logits", "scale", (self._values[operands[0]].units,), (1,), {"factor": 1.0}))
        elif operands and isinstance(result, Tensor):
            self._read(n, operands, result)
        return result

    def _read(self, node: fx.Node, operands: list[fx.Node], result: Tensor) -> None:
        target = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        try:
            parsed = operation_of(target, arguments, keywords, result)
            self._values[node] = self._apply(node.name, parsed, [self._values[each] for each in operands], result)
        except UnsupportedError as error:
            name = node.target if node.op == "call_module" else node.name
            kind = getattr(target, "__name__", target if isinstance(target, str) else type(target).__name__)
            raise EnsembleError(f"Cannot merge the layer {name!r} ({kind}): {error}.") from None
        if parsed.operation in ("relu", "silu") and result is arguments[0]:
            # It worked in place, so whatever reads its input later sees its output.
            self._values[operands[0]] = self._values[node]

    def _apply(self, name: str, parsed: Operation, operands: list[_Value], result: Tensor) -> _Value:
        first, operation = operands[0], parsed.operation
        if operation == "identity" or (operation == "flatten" and len(first.size) == 1):
            return first
        if first.channels_last and len(first.size) > 1 and operation != "flatten":
            raise UnsupportedError("only flattening may follow a permutation")
        if operation == "channels_last":
            return replace(first, channels_last=True)
        if operation == "channel_gate":
            if operands[1].size != (1,):
                raise UnsupportedError("its gates are not one value for each channel")
        elif any((other.size, other.channels_last) != (first.size, first.channels_last) for other in operands):
            raise UnsupportedError("its inputs differ in shape")
        if operation == "concatenate":
            if first.channels_last:
                raise UnsupportedError("it joins vectors that were flattened with their channels last")
            return replace(first, units=tuple(unit for operand in operands for unit in operand.units))
        if len(operands) != (2 if operation in ("add", "channel_gate") else 1) or len(operands[-1].units) != len(
            first.units
        ):
            raise UnsupportedError("it does not take its inputs channel by channel")
        tensors = {key: value.detach().clone() for key, value in parsed.tensors.items()}
        size: tuple[int, ...]
        if operation == "linear":
            tensors["weight"], size = _by_unit(tensors["weight"], first), (1,)
        elif len(first.size) == 1:
            tensors, size = {key: _by_unit(value, first) for key, value in tensors.items()}, first.size
        else:
            size = (math.prod(first.size),) if operation == "flatten" else tuple(result.shape[2:]) or (1,)
        sources = tuple(operand.units for operand in operands)
        layer = Layer(f"{name}_{len(self.layers)}", operation, sources, size, parsed.settings, tensors)
        self.layers.append(layer)
        return _Value(layer.units, size, first.channels_last and size != (1,))


def _nodes_in(node: fx.Node) -> list[fx.Node]:
    """List a node's operands, with repeats, as in x + x."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def _by_unit(tensor: Tensor, vector: _Value) -> Tensor:
    """Split a last axis that runs over a flat vector into (units, values of each)."""
    if vector.channels_last:
        return tensor.unflatten(-1, (-1, len(vector.units))).transpose(-1, -2).contiguous()
    return tensor.unflatten(-1, (len(vector.units), -1))


@torch.no_grad()
def trace(module: nn.Module, image_shape: tuple[int, ...]) -> Layers:
    """Read a module, in evaluation mode, into layers. `image_shape` is the channels and two or three sides."""
    module = copy.deepcopy(module).cpu().eval()
    try:
        reader = _Reader(fx.symbolic_trace(module))
    except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
        raise EnsembleError(f"Cannot merge {type(module).__name__}, which torch.fx does not trace: {error}") from None
    example = torch.randn(2, *image_shape, generator=torch.Generator().manual_seed(0))
    expected = reader.run(example.clone())
    layers = trimmed(tuple(reader.layers))
    if (build(layers, example)(example) - expected).abs().max() > 1e-3 * expected.abs().max():
        raise EnsembleError(f"Cannot merge {type(module).__name__}: its layers, read one by one, give other logits.")
    return layers
