"""Convolution in two or three dimensions, around the faults of torch 2.13's backward pass on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# The floats in the widest vector register.
_FEWEST_SAFE_CHANNELS = 16


def convolve(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
) -> Tensor:
    solid, strided = len(stride) == 3, max(stride) > 1
    # torch.fx passes a proxy, and must record the plain operation.
    if (solid or strided) and isinstance(images, Tensor) and torch.is_grad_enabled():
        # A strided 1×1 kernel on few channels-last inputs corrupts the heap.
        subsamples = strided and max(weight.shape[2:]) == 1 and weight.shape[1] < _FEWEST_SAFE_CHANNELS
        # In bfloat16, an input that is no longer than its padding gives wrong gradients for the weights.
        thin = any(side <= 2 * each for side, each in zip(images.shape[2:], padding, strict=True))
        if thin or (subsamples and any(padding)):
            images, padding = zero_padded(images, padding), (0,) * len(stride)
        if subsamples:
            steps = (slice(None), slice(None), *(slice(None, None, step) for step in stride))
            images, stride = images[steps], (1,) * len(stride)
        # With AMX, a stride along a last axis that has room for one window gives wrong gradients too.
        window = dilation[-1] * (weight.shape[-1] - 1) + 1
        if solid and stride[-1] > 1 and images.shape[-1] + 2 * padding[-1] < window + stride[-1]:
            images, padding, stride = zero_padded(images, padding)[..., :window], (0, 0, 0), (*stride[:2], 1)
    return (functional.conv3d if solid else functional.conv2d)(images, weight, bias, stride, padding, dilation, groups)


def zero_padded(images: Tensor, padding: Sequence[int]) -> Tensor:
    return functional.pad(images, [each for each in reversed(padding) for _ in range(2)])
