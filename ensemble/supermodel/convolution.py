"""A convolution that is safe to train on a processor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

# The floats in the widest vector register.
_FEWEST_SAFE_CHANNELS = 16


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    if _is_unsafe(weight.shape[1], weight.shape[2:]):
        padded = functional.pad(images, (padding[1],) * 2 + (padding[0],) * 2) if any(padding) else images
        return functional.conv2d(_subsampled(padded, stride), weight, bias)
    return functional.conv2d(images, weight, bias, stride, padding)


class Convolution(nn.Conv2d):
    """Of a square kernel, padded so that only the stride changes the size."""

    def __init__(self, inputs: int, channels: int, kernel: int, stride: int, bias: bool) -> None:
        super().__init__(inputs, channels, kernel, stride, kernel // 2, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        # Not `convolve`: under torch.fx the weight has no shape to branch on.
        if _is_unsafe(self.in_channels, self.kernel_size):
            return functional.conv2d(_subsampled(input, self.stride), self.weight, self.bias)
        return super().forward(input)


def _is_unsafe(inputs: int, kernel: Sequence[int]) -> bool:
    """With torch 2.13, the backward pass of a strided 1×1 kernel on few channels-last inputs corrupts the heap."""
    return torch.is_grad_enabled() and tuple(kernel) == (1, 1) and inputs < _FEWEST_SAFE_CHANNELS


def _subsampled(images: Tensor, stride: tuple[int, ...]) -> Tensor:
    return images[..., :: stride[0], :: stride[1]]
