"""Least squares that makes each layer of a reduced network give the outputs that it gave before."""

import math
from collections.abc import Set

import torch
from torch import Tensor, nn
from torch.nn import functional

from ensemble.convolution import zero_padded
from ensemble.supermodel.layers import Layer, Layers, Unit, kept_rows, trimmed, without
from ensemble.supermodel.network import Stage, build

_EQUATIONS_PER_WEIGHT = 6
_FEWEST_EQUATIONS = 2048
_RIDGE = 1e-3
# More ridge where there are few equations for each unknown.
_SCARCITY_RIDGE = 0.1


@torch.no_grad()
def refitted(original: Layers, changed: Layers, gone: Set[Unit], sample: Tensor) -> Layers:
    """Remove `gone` from `changed`, and fit it layer by layer to `original`, which has the same units."""
    generator, wanted = torch.Generator().manual_seed(0), {}
    for layer, _, output in build(original, sample).walk(sample):
        if layer.mixes:
            count = max(_FEWEST_EQUATIONS, _EQUATIONS_PER_WEIGHT * layer.tensors["weight"][0].numel())
            places = torch.randperm(len(sample) * math.prod(layer.size), generator=generator)[:count].to(sample.device)
            wanted[layer.name] = places, by_place(output)[places][:, kept_rows(layer, gone)]

    def refit(stage: Stage, operand: Tensor) -> None:
        if stage.layer.mixes:
            places, outputs = wanted[stage.layer.name]
            _fit(stage, _patches(stage.layer, operand, places), outputs)

    network = build(tuple(_with_bias(layer) for layer in without(changed, gone)), sample)
    for _ in network.walk(sample, before=refit):
        pass
    return trimmed(network.layers())


def by_place(values: Tensor) -> Tensor:
    """Reshape to a row for each position of each image, and a column for each unit."""
    return values.movedim(1, -1).flatten(0, -2)


def _with_bias(layer: Layer) -> Layer:
    """Give a layer a bias, which can take over the mean of what was removed."""
    lacks = layer.operation in ("conv", "linear") and "bias" not in layer.tensors
    return layer.having(bias=torch.zeros(layer.width)) if lacks else layer


def _patches(layer: Layer, operand: Tensor, places: Tensor) -> Tensor:
    if layer.operation == "linear":
        return operand.flatten(1)[places]
    settings, windows = layer.settings, zero_padded(operand, layer.settings["padding"])
    for axis, (kernel, dilation, stride) in enumerate(
        zip(layer.tensors["weight"].shape[2:], settings["dilation"], settings["stride"], strict=True), start=2
    ):
        windows = windows.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return windows.movedim(1, 1 + len(layer.size))[torch.unravel_index(places, (len(operand), *layer.size))].flatten(1)


def _fit(stage: Stage, inputs: Tensor, outputs: Tensor) -> None:
    """Solve for a change of the weights, so that whatever the sample does not show stays as it was trained."""
    weight, bias = stage.weight, getattr(stage, "bias", None)
    if not isinstance(weight, nn.Parameter):
        return
    assert bias is not None
    errors = outputs - functional.linear(inputs, weight.flatten(1), bias)
    if errors.norm() <= 1e-4 * outputs.norm():
        return
    centre = inputs.mean(0)
    inputs, (equations, unknowns) = inputs - centre, inputs.shape
    ridge = (_RIDGE + _SCARCITY_RIDGE * unknowns / equations) * inputs.square().sum() / unknowns + 1e-8
    gram = inputs.T @ inputs if unknowns <= equations else inputs @ inputs.T
    gram.diagonal().add_(ridge)
    if unknowns <= equations:
        change = torch.linalg.solve(gram, inputs.T @ errors)
    else:
        change = inputs.T @ torch.linalg.solve(gram, errors - errors.mean(0))
    weight.add_(change.T.reshape(weight.shape))
    bias += errors.mean(0) - centre @ change
