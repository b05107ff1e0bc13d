"""The torch modules, functions and methods that can be merged, and the operation that each stands for."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class UnsupportedError(Exception):
    pass


@dataclass(frozen=True)
class Operation:
    operation: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def _for_each_axis(x: Tensor, value: int | Sequence[int]) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (x.ndim - 2) if len(values) == 1 else values


def _weighted(weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    return {"weight": weight} | ({} if bias is None else {"bias": bias})


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Operation:
    depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
    _require(groups == 1 or depthwise, "it is grouped, but not depthwise")
    if isinstance(padding, str):
        _require(padding == "valid" or all(side % 2 for side in weight.shape[2:]), "its padding is uneven")
        padding = [
            step * (side // 2) * (padding == "same")
            for side, step in zip(weight.shape[2:], _for_each_axis(x, dilation), strict=True)
        ]
    settings = {
        "stride": _for_each_axis(x, stride),
        "padding": _for_each_axis(x, padding),
        "dilation": _for_each_axis(x, dilation),
    }
    if depthwise:
        return Operation("depthwise_conv", settings | {"kernel": tuple(weight.shape[2:])}, _weighted(weight, bias))
    return Operation("conv" if weight.requires_grad else "fixed_conv", settings, _weighted(weight, bias))


def _conv_module(conv: nn.Conv2d | nn.Conv3d, x: Tensor) -> Operation:
    _require(conv.padding_mode == "zeros", "it does not pad with zeros")
    return _conv(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _linear(linear: nn.Linear, x: Tensor) -> Operation:
    _require(x.ndim == 2, "its input is not flat")
    return Operation("linear", {}, _weighted(linear.weight, linear.bias))


def _affine(norm: Any, count: int) -> dict[str, Tensor]:
    return {
        "weight": torch.ones(count) if norm.weight is None else norm.weight,
        "bias": torch.zeros(count) if norm.bias is None else norm.bias,
    }


def _batch_norm(norm: Any, x: Tensor) -> Operation:
    _require(norm.track_running_stats, "it keeps no running statistics")
    statistics = {"mean": norm.running_mean, "variance": norm.running_var}
    return Operation("batch_norm", {"eps": norm.eps}, _affine(norm, x.shape[1]) | statistics)


def _layer_norm(norm: Any, x: Tensor) -> Operation:
    whole = norm.num_groups == 1 if isinstance(norm, nn.GroupNorm) else x.ndim == 2
    _require(whole, "only one group of channels, or a flat vector, can be normalised")
    return Operation("layer_norm", {"eps": norm.eps}, _affine(norm, x.shape[1]))


def _window(x: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return {key: _for_each_axis(x, value) for key, value in sizes.items()} | {"ceil_mode": ceil_mode}


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    _require(set(_for_each_axis(x, dilation)) == {1}, "it is dilated")
    return Operation("max_pool", _window(x, kernel_size, stride, padding, ceil_mode))


def _mean_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Operation:
    window = _window(x, kernel_size, stride, padding, ceil_mode)
    return Operation("mean_pool", window | {"count_include_pad": count_include_pad})


def _adaptive(pool: Callable[..., Operation], x: Tensor, output_size: Any, **_: bool) -> Operation:
    sides = [
        divmod(side, wanted or side) for side, wanted in zip(x.shape[2:], _for_each_axis(x, output_size), strict=True)
    ]
    _require(not any(remainder for _, remainder in sides), "its windows differ in size")
    return pool(x, [window for window, _ in sides])


def _reduction(operation: str, x: Tensor, dim: Any = (), keepdim: bool = False) -> Operation:
    axes = sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim))
    _require(
        x.ndim >= 4 and axes == list(range(2, x.ndim)) and not keepdim,
        "it does not reduce each image to one value a channel",
    )
    return Operation(operation)


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Operation:
    _require(mode in ("replicate", "circular"), "it neither repeats the image's edge nor wraps around")
    return Operation("edge_pad", {"sides": tuple(pad)} | ({"circular": True} if mode == "circular" else {}))


def _permute(x: Tensor, *dims: Any) -> Operation:
    _require(
        tuple(dims if dims[1:] else dims[0]) == (0, *range(2, x.ndim), 1), "it does more than put the channels last"
    )
    return Operation("channels_last")


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Operation:
    _require(dim % tensors[0].ndim == 1, "it does not join along the channels")
    return Operation("concatenate")


def _multiply(first: Any, second: Any) -> Operation:
    factor = second if isinstance(first, Tensor) else first
    if isinstance(factor, int | float):
        return Operation("scale", {"factor": float(factor)})
    _require(
        first.ndim >= 4 and second.shape == (*first.shape[:2], *[1] * (first.ndim - 2)),
        "it does not gate images channel by channel",
    )
    return Operation("channel_gate")


def _unsqueeze(x: Tensor, dim: int) -> Operation:
    _require(dim in (-1, x.ndim) and set(x.shape[2:]) <= {1}, "it does more than shape a vector for broadcasting")
    return Operation("identity")


def _activation(operation: str, x: Tensor, inplace: bool = False) -> Operation:
    return Operation(operation)


def _gelu(x: Tensor, approximate: str = "none") -> Operation:
    return Operation("gelu", {} if approximate == "none" else {"approximate": approximate})


_MODULES: dict[type, Callable[[Any, Tensor], Operation]] = {
    **dict.fromkeys((nn.Conv2d, nn.Conv3d), _conv_module),
    nn.Linear: _linear,
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _batch_norm),
    nn.GroupNorm: _layer_norm,
    nn.LayerNorm: _layer_norm,
    **dict.fromkeys(
        (nn.MaxPool2d, nn.MaxPool3d),
        lambda m, x: _max_pool(x, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode),
    ),
    **dict.fromkeys(
        (nn.AvgPool2d, nn.AvgPool3d),
        lambda m, x: _mean_pool(x, m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad),
    ),
    nn.AdaptiveMaxPool2d: lambda m, x: _adaptive(_max_pool, x, m.output_size),
    nn.AdaptiveAvgPool2d: lambda m, x: _adaptive(_mean_pool, x, m.output_size),
    nn.ReLU: lambda m, x: Operation("relu"),
    nn.GELU: lambda m, x: _gelu(x, m.approximate),
    nn.SiLU: lambda m, x: Operation("silu"),
    nn.Dropout: lambda m, x: Operation("dropout", {"p": m.p}),
    nn.Identity: lambda m, x: Operation("identity"),
}
_CALLS: dict[Any, Callable[..., Operation]] = {
    **dict.fromkeys((functional.conv2d, functional.conv3d), _conv),
    functional.max_pool2d: _max_pool,
    functional.avg_pool2d: _mean_pool,
    functional.adaptive_max_pool2d: partial(_adaptive, _max_pool),
    functional.adaptive_avg_pool2d: partial(_adaptive, _mean_pool),
    functional.gelu: _gelu,
    functional.silu: partial(_activation, "silu"),
    functional.dropout: lambda x, p=0.5, training=True, inplace=False: Operation("dropout", {"p": p}),
    torch.cat: _concatenate,
    **dict.fromkeys((torch.sigmoid, "sigmoid"), partial(_activation, "channel_sigmoid")),
    **dict.fromkeys((torch.unsqueeze, "unsqueeze"), _unsqueeze),
    "contiguous": lambda x, **_: Operation("identity"),
    **dict.fromkeys((functional.pad, torch._C._nn.pad), _pad),
    **dict.fromkeys((functional.relu, torch.relu, "relu"), partial(_activation, "relu")),
    **dict.fromkeys((torch.amax, "amax"), partial(_reduction, "global_max")),
    **dict.fromkeys((torch.mean, "mean"), partial(_reduction, "global_mean")),
    **dict.fromkeys((torch.permute, "permute"), _permute),
    **dict.fromkeys((operator.mul, torch.mul, "mul"), _multiply),
    **dict.fromkeys((operator.add, torch.add, "add"), lambda first, second: Operation("add")),
}
_RESHAPES = (torch.flatten, torch.reshape, "flatten", "view", "reshape")


def operation_of(target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Tensor) -> Operation:
    if target in _RESHAPES or type(target) is nn.Flatten:
        _require(result.ndim == 2 and len(result) == len(arguments[0]), "it does more than flatten each image")
        return Operation("flatten")
    if type(target) in _MODULES:
        return _MODULES[type(target)](target, *arguments)
    _require(target in _CALLS, "layers of this kind are not supported")
    try:
        return _CALLS[target](*arguments, **keywords)
    except TypeError:
        raise UnsupportedError("it is called with arguments that are not supported") from None
