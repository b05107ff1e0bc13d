"""A convolution that is safe to train on a processor."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The floats in the widest vector register.
_FEWEST_SAFE_CHANNELS = 16


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    # In torch 2.13, oneDNN corrupts the heap in the backward pass of a strided 1×1 kernel on few channels-last inputs.
    if torch.is_grad_enabled() and weight.shape[2:] == (1, 1) and weight.shape[1] < _FEWEST_SAFE_CHANNELS:
        padded = functional.pad(images, (padding[1],) * 2 + (padding[0],) * 2) if any(padding) else images
        return functional.conv2d(padded[..., :: stride[0], :: stride[1]], weight, bias)
    return functional.conv2d(images, weight, bias, stride, padding)


class Convolution(nn.Conv2d):
    """Of a square kernel, padded so that only the stride changes the size."""

    def __init__(self, inputs: int, channels: int, kernel: int, stride: int, bias: bool) -> None:
        super().__init__(inputs, channels, kernel, stride, kernel // 2, bias=bias)
        self._padding = (kernel // 2,) * 2

    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight, self.bias, stride=self.stride, padding=self._padding)
