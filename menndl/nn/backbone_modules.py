"""The torch modules of the operations that only pretrained networks have.

Tokens are shaped (images, channels, tokens), with the class token first. Like images, they lie in memory channels last.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.graph.operations import Shape

_NORM_EPSILON = 1e-6
_ON_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _interpolation(old: int, new: int, antialias: bool) -> Tensor:
    """Give bicubic resizing along one axis as a matrix, which every export format can hold."""
    return functional.interpolate(torch.eye(old)[None, None], (new, old), mode="bicubic", antialias=antialias)[0, 0]


def _averaging(old: int, new: int) -> Tensor:
    return functional.adaptive_avg_pool1d(torch.eye(old), new).T


def in_float32(pixels: Tensor) -> AbstractContextManager[object]:
    """Keep pixels out of autocast. A backbone's first layer takes their rounding for texture."""
    device = pixels.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


class _Resampling(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows.contiguous(), persistent=False)
        self.register_buffer("columns", columns.T.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.rows @ (images @ self.columns)


class BackboneInput(_Resampling):
    """Turn the run's normalised images into three channels of the scale and size that a backbone expects."""

    weight: Tensor
    bias: Tensor

    def __init__(self, shape: Shape, size: Shape) -> None:
        super().__init__(_interpolation(shape[1], size[0], True), _interpolation(shape[2], size[1], True))
        self.register_buffer("weight", torch.zeros(3, shape[0]))
        self.register_buffer("bias", torch.zeros(3))

    def forward(self, images: Tensor) -> Tensor:
        with in_float32(images):
            colours = functional.linear(images.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)
            return super().forward(colours).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


class BackboneColours(nn.Module):
    """Turn the run's normalised images into three channels of the scale that a backbone expects, at their own size."""

    weight: Tensor
    bias: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(3, shape[0]))
        self.register_buffer("bias", torch.zeros(3))

    def forward(self, images: Tensor) -> Tensor:
        with in_float32(images):
            return functional.linear(images.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)


class VolumeSlices(nn.Module):
    """Turn each volume into square images: the means of some slabs across each axis, without the two outermost."""

    def __init__(self, shape: Shape, side: int, count: int) -> None:
        super().__init__()
        for axis, length in enumerate(shape[1:]):
            self.register_buffer(f"slabs_{axis}", _averaging(length, count + 2)[1:-1].T.contiguous(), persistent=False)
            self.register_buffer(f"pixels_{axis}", _interpolation(length, side, True).contiguous(), persistent=False)

    def forward(self, volumes: Tensor) -> Tensor:
        slices = []
        with in_float32(volumes):
            for axis in range(3):
                rows, columns = (self.get_buffer(f"pixels_{other}") for other in range(3) if other != axis)
                slabs = (volumes.movedim(2 + axis, -1) @ self.get_buffer(f"slabs_{axis}")).movedim(-1, 1)
                slices.append(rows @ slabs @ columns.T)
        return torch.cat(slices, 1).flatten(0, 1)


class PatchConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        with in_float32(input) if self.in_channels == 3 else nullcontext():
            return super().forward(input)


class GridMean(_Resampling):
    def __init__(self, shape: Shape, grid: int) -> None:
        super().__init__(*(_averaging(side, min(side, grid)) for side in shape[1:]))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).flatten(1)


class TokenGridMean(GridMean):
    def __init__(self, shape: Shape, grid: int, rows: int) -> None:
        self._size = rows, (shape[1] - 1) // rows
        super().__init__((shape[0], *self._size), grid)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[..., 0], super().forward(tokens[..., 1:].unflatten(-1, self._size))], 1)


class PatchTokens(_Resampling):
    """Turn patches into tokens, add the embeddings of their positions, and put the class token first."""

    def __init__(self, shape: Shape, positions: int) -> None:
        super().__init__(*(_interpolation(positions, side, False) for side in shape[1:]))
        self._positions = positions
        self.cls_token = nn.Parameter(torch.zeros(1, 1, shape[0]))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + positions**2, shape[0]))

    def forward(self, patches: Tensor) -> Tensor:
        grid = self.position_embeddings[:, 1:].mT.unflatten(-1, (self._positions, self._positions))
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(patches.shape[0], -1, -1)
        return torch.cat([first, (patches + super().forward(grid)).flatten(2).mT], 1).mT


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape, heads: int) -> None:
        super().__init__()
        self._heads = heads

    def forward(self, *projections: Tensor) -> Tensor:
        query, key, value = (each.mT.unflatten(-1, (self._heads, -1)).transpose(1, 2) for each in projections)
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2).mT


class PointwiseLinear(nn.Module):
    def __init__(self, shape: Shape, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(channels, shape[0])), nn.Parameter(torch.zeros(channels))

    def forward(self, values: Tensor) -> Tensor:
        rows = values.movedim(1, -1)
        is_plain = not (self.training or torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting())
        if not (_ON_AMD and values.is_cpu and is_plain):
            return functional.linear(rows, self.weight, self.bias).movedim(-1, 1)
        # In float32 a convolution goes to oneDNN, and a product to MKL, which can take twice as long on AMD processors.
        column = rows.flatten(1, -2).unsqueeze(2).movedim(-1, 1)
        mixed = functional.conv2d(column, self.weight[..., None, None], self.bias)
        return mixed.movedim(1, -1).reshape(*rows.shape[:-1], -1).movedim(-1, 1)


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class ChannelScale(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(shape[0]))

    def forward(self, values: Tensor) -> Tensor:
        return (values.movedim(1, -1) * self.gamma).movedim(-1, 1)


class RadialBasis(nn.Module):
    """Standardise features, and give their Gaussian likeness to each of some centres. Only released heads have it."""

    mean: Tensor
    scale: Tensor
    centres: Tensor

    def __init__(self, shape: Shape, centres: int) -> None:
        super().__init__()
        for name, size in (("mean", shape), ("scale", shape), ("centres", (centres, *shape))):
            self.register_buffer(name, torch.zeros(size))

    def forward(self, features: Tensor) -> Tensor:
        points = (features - self.mean) * self.scale
        lengths = points.square().sum(1, keepdim=True) + self.centres.square().sum(1)
        return (2 * points @ self.centres.T - lengths).exp()


class KernelFeatures(nn.Module):
    """Standardise features, and expand them so that the product of two expansions is nearly a Gaussian kernel.

    The kernel's linear term is exact. The higher ones are random waves (Rahimi and Recht, 2007) along some axes.
    """

    mean: Tensor
    scale: Tensor
    axes: Tensor
    frequencies: Tensor

    def __init__(self, shape: Shape, axes: int, waves: int) -> None:
        super().__init__()
        sizes = {"mean": shape, "scale": shape, "axes": (axes, *shape), "frequencies": (waves, axes)}
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self, features: Tensor) -> Tensor:
        points = (features - self.mean) * self.scale
        along, length = functional.linear(points, self.axes), points.square().sum(1, keepdim=True)
        off_the_axes = (length - along.square().sum(1, keepdim=True)).clamp(min=0)
        phases, envelope = functional.linear(along, self.frequencies), (-length).exp()
        # The waves' own linear term comes off, since it is there exactly.
        waves = (phases.cos() + phases.sin()) * (-off_the_axes).exp() - phases * envelope
        return torch.cat([2**0.5 * envelope * points, waves / len(self.frequencies) ** 0.5], 1)


BACKBONE_MODULES: dict[str, Callable[..., nn.Module]] = {
    "backbone_input": BackboneInput,
    "volume_slices": VolumeSlices,
    "patch_conv": lambda shape, channels, kernel: PatchConv(shape[0], channels, kernel, kernel),
    "overlapping_max_pool": lambda shape: nn.MaxPool2d(3, 2, 1),
    "hard_swish": lambda shape: nn.Hardswish(),
    "hard_sigmoid": lambda shape: nn.Hardsigmoid(),
    "channel_norm": lambda shape: ChannelNorm(shape[0], _NORM_EPSILON),
    "channel_scale": ChannelScale,
    "pointwise_linear": PointwiseLinear,
    "patch_tokens": PatchTokens,
    "self_attention": SelfAttention,
    "grid_mean": GridMean,
    "token_grid_mean": TokenGridMean,
    "radial_basis": RadialBasis,
    "kernel_features": KernelFeatures,
}
