"""The torch module for each allow-listed operation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.graph.operations import Shape
from menndl.nn.backbone_modules import BACKBONE_MODULES

# Keeps the filters for directions in which the patches hardly vary from amplifying noise.
_VARIANCE_FLOOR = 5e-4
_MOST_PATCHES = 200_000
# The floats in the widest vector register.
_FEWEST_SAFE_CHANNELS = 16


class Convolution(nn.Conv2d):
    """A convolution with a square kernel, by default padded so that only the stride changes the size."""

    def __init__(
        self,
        shape: Shape,
        channels: int,
        kernel: int,
        stride: int,
        bias: bool,
        dilation: int = 1,
        padding: Shape = (),
        groups: int = 1,
    ) -> None:
        rows, columns = padding or (dilation * (kernel // 2),) * 2
        super().__init__(shape[0], channels, kernel, stride, (rows, columns), dilation, groups, bias)

    def forward(self, input: Tensor) -> Tensor:
        # With torch 2.13, the backward pass of a strided 1×1 kernel on few channels-last inputs corrupts the heap.
        if torch.is_grad_enabled() and self.kernel_size == (1, 1) and self.in_channels < _FEWEST_SAFE_CHANNELS:
            return functional.conv2d(
                input[..., :: self.stride[0], :: self.stride[1]], self.weight, self.bias, groups=self.groups
            )
        return super().forward(input)


class Whiten(nn.Module):
    """A fixed convolution that decorrelates the image's patches, so that later layers learn in fewer steps."""

    weight: Tensor

    def __init__(self, shape: Shape, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        rows, columns = (max(0, kernel - stride + -side % stride) for side in shape[1:])
        self.padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        self.register_buffer("weight", torch.zeros(2 * shape[0] * kernel**2, shape[0], kernel, kernel))

    def fit(self, images: Tensor) -> None:
        patches = functional.unfold(self._padded(images), self.kernel, stride=self.stride).transpose(1, 2).flatten(0, 1)
        patches = patches[:: 1 + len(patches) // _MOST_PATCHES].double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances.clamp(min=0) + _VARIANCE_FLOOR).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).reshape(self.weight.shape))

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(self._padded(images), self.weight, stride=self.stride)

    def _padded(self, images: Tensor) -> Tensor:
        return functional.pad(images, self.padding, mode="replicate") if any(self.padding) else images


class FixedConv(nn.Module):
    weight: Tensor

    def __init__(self, shape: Shape, channels: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("weight", torch.zeros(channels, shape[0], kernel, kernel))

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(images, self.weight, stride=self.stride)


class Gather(nn.Module):
    """Joins its inputs along the channels, and picks some."""

    picks: Tensor

    def __init__(self, shape: Shape, picks: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("picks", torch.tensor(picks), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        joined = torch.cat(inputs, 1) if inputs[1:] else inputs[0]
        # Picking along the last axis keeps images channels-last.
        return joined.movedim(1, -1).index_select(-1, self.picks).movedim(-1, 1)


class DropPath(nn.Module):
    """Stochastic depth: in training, drop a residual branch for a share of the images."""

    def __init__(self, shape: Shape, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        return (
            branch * functional.dropout(branch.new_ones(len(branch), 1, 1, 1), self.rate) if self.training else branch
        )


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _layer_norm(channels: int) -> nn.Module:
    def needing_gradient(norm: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        # With torch 2.13, the backward pass crashes on channels-last images that need no gradient, as a first layer's.
        unsafe = torch.is_grad_enabled() and not inputs[0].requires_grad and not torch.compiler.is_exporting()
        return inputs[0].detach().requires_grad_() if unsafe else None

    norm = nn.GroupNorm(1, channels)
    norm.register_forward_pre_hook(needing_gradient)
    return norm


def _flat(images: Tensor) -> Tensor:
    # Channels last, as they lie in memory.
    return images.permute(0, 2, 3, 1).flatten(1)


def _with_mirror_images(images: Tensor, axes: tuple[int, ...]) -> Tensor:
    views = [images]
    for axis in axes:
        views += [view.flip(axis) for view in views]
    return torch.stack([view.movedim(1, -1) for view in views], 1).flatten(0, 1).movedim(-1, 1)


MODULES: dict[str, Callable[..., nn.Module]] = {
    "conv": Convolution,
    "whiten": Whiten,
    "linear": lambda shape, units: nn.Linear(shape[0], units),
    "batch_norm": lambda shape: (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0]),
    "layer_norm": lambda shape: _layer_norm(shape[0]) if len(shape) == 3 else nn.LayerNorm(shape[0]),
    "max_pool": lambda shape, size: nn.MaxPool2d(size, ceil_mode=True),
    "mean_pool": lambda shape, size: nn.AvgPool2d(size, ceil_mode=True),
    "global_max": lambda shape: Function(lambda images: images.amax((2, 3))),
    "global_mean": lambda shape: Function(lambda images: images.mean((2, 3))),
    "flatten": lambda shape: Function(_flat),
    "relu": lambda shape: nn.ReLU(),
    "gelu": lambda shape: nn.GELU(),
    "silu": lambda shape: nn.SiLU(),
    "dropout": lambda shape, rate: nn.Dropout(rate),
    "scale": lambda shape, factor: Function(lambda values: values * factor),
    "add": lambda shape: Function(torch.add),
    "fixed_conv": FixedConv,
    "edge_pad": lambda shape, sides, circular=False: Function(
        lambda images: functional.pad(images, sides, mode="circular" if circular else "replicate")
    ),
    "gather": Gather,
    "depthwise_conv": lambda shape, bias=False, **window: Convolution(
        shape, shape[0], bias=bias, groups=shape[0], **window
    ),
    "channel_sigmoid": lambda shape: Function(torch.sigmoid),
    "channel_gate": lambda shape: Function(lambda images, gates: images * gates.unsqueeze(-1).unsqueeze(-1)),
    "drop_path": DropPath,
    "mirror_views": lambda shape, axes: Function(lambda images: _with_mirror_images(images, axes)),
    "mean_of_views": lambda shape, count: Function(lambda logits: logits.unflatten(0, (-1, count)).mean(1)),
    "softmax": lambda shape: nn.Softmax(1),
    "logarithm": lambda shape: Function(lambda shares: shares.clamp(min=torch.finfo(shares.dtype).tiny).log()),
    **BACKBONE_MODULES,
}
