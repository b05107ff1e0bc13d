"""Layers as one torch module."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.convolution import convolve
from ensemble.supermodel.layers import INPUT, Layer, Layers, Units, gathering

_STATISTICS = ("mean", "variance")
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _conv(images: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    return convolve(images, weight, bias, **window)


def _by_axes(flat: Callable[..., Tensor], solid: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda images, **arguments: (solid if images.ndim == 5 else flat)(images, **arguments)


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(values.flatten(1), weight.flatten(1), bias)[..., None]


def _batch_norm(values: Tensor, training: bool, eps: float, **tensors: Tensor) -> Tensor:
    mean, variance, weight, bias = (tensors[key].view(-1) for key in (*_STATISTICS, "weight", "bias"))
    shaped = values.flatten(1) if values.ndim == 3 else values
    return functional.batch_norm(shaped, mean, variance, weight, bias, training, eps=eps).reshape(values.shape)


def _layer_norm(values: Tensor, eps: float, weight: Tensor, bias: Tensor) -> Tensor:
    if values.ndim == 3:
        return functional.layer_norm(values, weight.shape, weight, bias, eps)
    # With torch 2.13, the backward pass crashes on channels-last images that need no gradient.
    return functional.group_norm(
        values if values.requires_grad else values.detach().requires_grad_(), 1, weight, bias, eps
    )


# A vector is shaped (images, units, values of each unit).
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "conv": _conv,
    "fixed_conv": _by_axes(functional.conv2d, functional.conv3d),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "max_pool": _by_axes(functional.max_pool2d, functional.max_pool3d),
    "mean_pool": _by_axes(functional.avg_pool2d, functional.avg_pool3d),
    "global_max": lambda images: images.amax(tuple(range(2, images.ndim)))[..., None],
    "global_mean": lambda images: images.mean(tuple(range(2, images.ndim)))[..., None],
    "flatten": lambda images: images.flatten(2),
    "edge_pad": lambda images, sides, circular=False: functional.pad(
        images, sides, "circular" if circular else "replicate"
    ),
    "depthwise_conv": lambda images, kernel, **arguments: _conv(images, groups=images.shape[1], **arguments),
    "channel_sigmoid": torch.sigmoid,
    "channel_gate": lambda images, gates: images * gates[..., *[None] * (images.ndim - 3)],
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "dropout": functional.dropout,
    "scale": lambda values, factor: values * factor,
    "add": torch.add,
}


class _Gather(nn.Module):
    picks: Tensor | None

    def __init__(self, units: Units, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.names, picks = gathering(units, widths)
        self.register_buffer("picks", None if picks is None else torch.tensor(picks), persistent=False)

    def forward(self, values: Mapping[str, Tensor]) -> Tensor:
        joined = torch.cat([values[name] for name in self.names], 1) if self.names[1:] else values[self.names[0]]
        # Picking along the last axis keeps images channels-last.
        return joined if self.picks is None else joined.movedim(1, -1).index_select(-1, self.picks).movedim(-1, 1)


class Stage(nn.Module):
    """One layer, with its own copy of the tensors."""

    def __init__(self, layer: Layer, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.layer = layer
        self.operands = nn.ModuleList(_Gather(units, widths) for units in layer.sources)
        for key, tensor in layer.tensors.items():
            copy = tensor.clone(memory_format=_LAYOUTS.get(tensor.ndim, torch.contiguous_format))
            if key in _STATISTICS or layer.operation == "fixed_conv":
                self.register_buffer(key, copy)
            else:
                self.register_parameter(key, nn.Parameter(copy))

    def forward(self, *operands: Tensor) -> Tensor:
        arguments: dict[str, Any] = {key: getattr(self, key) for key in self.layer.tensors}
        if self.layer.operation in ("batch_norm", "dropout"):
            arguments["training"] = self.training
        return _OPERATIONS[self.layer.operation](*operands, **self.layer.settings, **arguments)

    def current(self) -> Layer:
        tensors = {key: getattr(self, key).detach().to("cpu", copy=True) for key in self.layer.tensors}
        return replace(self.layer, tensors=tensors)


class SkillNetwork(nn.Module):
    """Layers as a torch module, which begins in evaluation mode."""

    def __init__(self, layers: Layers, channels: int) -> None:
        super().__init__()
        self.channels = channels
        widths = {INPUT: channels} | {layer.name: layer.width for layer in layers}
        self._stages = [Stage(layer, widths) for layer in layers]
        self.stages = nn.ModuleList(self._stages)
        last_readers = {name: layer for layer in layers for units in layer.sources for name, _ in units}
        self._spent = [[name for name, reader in last_readers.items() if reader is layer] for layer in layers]
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        for _, _, output in self.walk(images):
            logits = output
        return logits.flatten(1)

    def walk(
        self, images: Tensor, before: Callable[[Stage, Tensor], None] | None = None
    ) -> Iterator[tuple[Layer, Tensor, Tensor]]:
        """Yield each layer with its first operand and its output. `before` may change a stage before it runs."""
        values = {INPUT: images}
        for stage, spent in zip(self._stages, self._spent, strict=True):
            operands = [gather(values) for gather in stage.operands]
            for name in spent:
                del values[name]
            if before:
                before(stage, operands[0])
            values[stage.layer.name] = stage(*operands)
            yield stage.layer, operands[0], values[stage.layer.name]

    def layers(self) -> Layers:
        return tuple(stage.current() for stage in self._stages)

    def save(self, path: Path) -> None:
        torch.save({"channels": self.channels, "layers": [vars(layer) for layer in self.layers()]}, path)

    @classmethod
    def load(cls, path: Path) -> "SkillNetwork":
        stored = torch.load(path, weights_only=True)
        return cls(tuple(Layer(**fields) for fields in stored["layers"]), stored["channels"])


def build(layers: Layers, like: Tensor) -> SkillNetwork:
    """Build a network for batches such as this one, on their device."""
    return SkillNetwork(layers, like.shape[1]).to(like.device)
