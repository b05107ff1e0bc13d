"""The allow-listed operations, with the shape and cost of each. Shapes leave out the batch axis.

Kernels and windows extend along every spatial axis of their input: one for a signal, and three for a volume.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

Shape = tuple[int, ...]
FILTER_TAPS = 9
FRAMES_IN_A_COLUMN = 2
_INTERVAL_DEPTHS, _QUANTILES_AT_A_DEPTH = 6, 64


class Footprint(NamedTuple):
    """A node's output and cost. `views` is the number of mirror images of each input that its output holds.

    `inner` counts the values that it works with on the way to its output.
    """

    shape: Shape
    parameters: int = 0
    macs: int = 0
    views: float = 1
    inner: int = 0

    @property
    def held(self) -> float:
        return (math.prod(self.shape) + self.inner) * self.views


def tensor_shape(shape: Shape) -> Shape:
    """Give the shape in which torch holds an input. A signal is one row, since 2-D kernels can be channels-last."""
    return (shape[0], 1, shape[1]) if len(shape) == 2 else shape


def _reduced(size: Shape, stride: int) -> Shape:
    # Rounding up keeps every pixel and never reaches zero, whatever the image size.
    return tuple(math.ceil(side / stride) for side in size)


def _conv(
    shape: Shape, channels: int, kernel: int, stride: int, bias: bool, dilation: int = 1, padding: Shape = ()
) -> Footprint:
    """Count a convolution. Without `padding` for each axis, only the stride changes the size."""
    reach = dilation * (kernel // 2)
    size = shape[1:]
    if padding:
        size = tuple(side + 2 * (pad - reach) for side, pad in zip(size, padding, strict=True))
    size, weights = _reduced(size, stride), channels * shape[0] * kernel ** len(size)
    return Footprint((channels, *size), weights + bias * channels, weights * math.prod(size))


def _depthwise_conv(
    shape: Shape, kernel: int, stride: int, dilation: int = 1, padding: Shape = (), bias: bool = False
) -> Footprint:
    return _conv((1, *shape[1:]), shape[0], kernel, stride, bias, dilation, padding)


def _whiten(shape: Shape, kernel: int, stride: int) -> Footprint:
    """Count one fitted, untrained filter for each direction of the patches' variance, and its negative."""
    convolution = _conv(shape, 2 * shape[0] * kernel ** len(shape[1:]), kernel, stride, bias=False)
    return convolution._replace(parameters=0)


def _fixed_conv(shape: Shape, channels: int, kernel: int, stride: int) -> Footprint:
    """Count a convolution that is neither padded nor trained."""
    size = tuple((side - kernel) // stride + 1 for side in shape[1:])
    return Footprint((channels, *size), 0, channels * shape[0] * kernel ** len(size) * math.prod(size))


def _edge_pad(shape: Shape, sides: tuple[int, ...], circular: bool = False) -> Footprint:
    """Count padding. `sides` has a pair for each axis, from the last to the first."""
    added = [before + after for before, after in zip(sides[::2], sides[1::2], strict=True)]
    return Footprint((shape[0], *(side + more for side, more in zip(shape[1:], reversed(added), strict=True))))


def _linear(shape: Shape, units: int) -> Footprint:
    return Footprint((units,), (shape[0] + 1) * units, shape[0] * units)


def _norm(shape: Shape) -> Footprint:
    return Footprint(shape, 2 * shape[0])


def _pool(shape: Shape, size: int) -> Footprint:
    return Footprint((shape[0], *_reduced(shape[1:], size)))


def _global_pool(shape: Shape) -> Footprint:
    return Footprint(shape[:1])


def _elementwise(shape: Shape, **_: float) -> Footprint:
    return Footprint(shape)


def _backbone_input(shape: Shape, size: Shape) -> Footprint:
    channels, height, width = shape
    return Footprint((3, *size), 0, 3 * (channels * height * width + height * size[1] * (width + size[0])))


def _patch_conv(shape: Shape, channels: int, kernel: int) -> Footprint:
    return _fixed_conv(shape, channels, kernel, kernel)._replace(parameters=channels * (shape[0] * kernel**2 + 1))


def _pointwise_linear(shape: Shape, channels: int) -> Footprint:
    return Footprint((channels, *shape[1:]), (shape[0] + 1) * channels, channels * math.prod(shape))


def _patch_tokens(shape: Shape, positions: int) -> Footprint:
    return Footprint((shape[0], 1 + math.prod(shape[1:])), (2 + positions**2) * shape[0])


def _grid_mean(shape: Shape, grid: int) -> Footprint:
    return Footprint((shape[0] * math.prod(min(side, grid) for side in shape[1:]),))


def _token_grid_mean(shape: Shape, grid: int, rows: int) -> Footprint:
    return Footprint((shape[0] + _grid_mean((shape[0], rows, (shape[1] - 1) // rows), grid).shape[0],))


def _kernel_features(shape: Shape, axes: int, waves: int) -> Footprint:
    products = axes * (shape[0] + waves)
    return Footprint((shape[0] + waves,), 2 * shape[0] + products, products)


def _filter_bank(shape: Shape, filters: int, dilation: int, local: bool) -> Footprint:
    windows = FILTER_TAPS * math.prod(shape)
    return Footprint(((5 + local) * filters,), 0, filters * windows, inner=windows + filters * shape[1])


def intervals_of(length: int) -> list[tuple[int, int, Shape]]:
    """List the size of a signal's intervals at each depth, the step between them, and the ranks that are kept."""
    found = []
    for depth in range(min(_INTERVAL_DEPTHS, length.bit_length())):
        size = length >> depth
        count = min(math.ceil(size / 4), _QUANTILES_AT_A_DEPTH >> depth)
        ranks = tuple(round(each * (size - 1) / (count - 1)) for each in range(count)) if count > 1 else (size // 2,)
        found.append((size, math.ceil(size / 2), ranks))
    return found


def _interval_quantiles(shape: Shape) -> Footprint:
    channels, length = shape
    count = sum((1 + (length - size) // step) * len(ranks) for size, step, ranks in intervals_of(length))
    return Footprint((4 * channels * count,), 0, 2 * channels * length**2)


def spectrogram_window(length: int, side: int) -> int:
    """Give the samples in one frame of a spectrogram: a power of two, and enough that neighbouring frames overlap."""
    return 2 ** math.ceil(math.log2(max(4 * side, length / side)))


def _spectrogram(shape: Shape, side: int) -> Footprint:
    channels, length = shape
    frames, window = channels * FRAMES_IN_A_COLUMN * side, spectrogram_window(length, side)
    transform = 2 * window * round(math.log2(window))
    return Footprint((channels, side, side), 0, frames * (transform + side * window // 2), inner=2 * frames * window)


def _coarser(shape: Shape, factors: Shape, channels: int = 1) -> Footprint:
    return Footprint((shape[0] * channels, *(side // each for side, each in zip(shape[1:], factors, strict=True))))


def _finer(shape: Shape, factors: Shape, channels: int = 1) -> Footprint:
    return Footprint((shape[0] // channels, *(side * each for side, each in zip(shape[1:], factors, strict=True))))


OPERATIONS: dict[str, Callable[..., Footprint]] = {
    "conv": _conv,
    "whiten": _whiten,
    "linear": _linear,
    "batch_norm": _norm,
    "layer_norm": _norm,
    "max_pool": _pool,
    "mean_pool": _pool,
    "global_max": _global_pool,
    "global_mean": _global_pool,
    "flatten": lambda shape: Footprint((math.prod(shape),)),
    "relu": _elementwise,
    "gelu": _elementwise,
    "silu": _elementwise,
    "dropout": _elementwise,
    "scale": _elementwise,
    "add": _elementwise,
    "fixed_conv": _fixed_conv,
    "edge_pad": _edge_pad,
    "gather": lambda shape, picks: Footprint((len(picks), *shape[1:])),
    # New names have an underscore, so that none can be a user's registered layer.
    "depthwise_conv": _depthwise_conv,
    "channel_sigmoid": _elementwise,
    "channel_gate": _elementwise,
    "drop_path": _elementwise,
    "mirror_views": lambda shape, axes: Footprint(shape, views=2 ** len(axes)),
    "mean_of_views": lambda shape, count: Footprint(shape, views=1 / count),
    "softmax": _elementwise,
    "logarithm": _elementwise,
    "log_odds": _elementwise,
    "backbone_input": _backbone_input,
    "patch_conv": _patch_conv,
    "overlapping_max_pool": lambda shape: _pool(shape, 2),
    "hard_swish": _elementwise,
    "hard_sigmoid": _elementwise,
    "channel_norm": _norm,
    "channel_scale": lambda shape: Footprint(shape, shape[0]),
    "pointwise_linear": _pointwise_linear,
    "patch_tokens": _patch_tokens,
    "self_attention": lambda shape, heads: Footprint(shape, 0, 2 * shape[0] * shape[1] ** 2),
    "grid_mean": _grid_mean,
    "token_grid_mean": _token_grid_mean,
    "radial_basis": lambda shape, centres: Footprint((centres,), (centres + 2) * shape[0], centres * shape[0]),
    "kernel_features": _kernel_features,
    "filter_bank": _filter_bank,
    "interval_quantiles": _interval_quantiles,
    "log_spectrogram": _spectrogram,
    "volume_slices": lambda shape, side, count: Footprint((shape[0], side, side), views=3 * count),
    "flat_values": lambda shape, variates: Footprint(((1 + variates) * math.prod(shape),)),
    "side_by_side": lambda shape, width: Footprint((width,)),
    # Those of networks that give maps. They take any size that is a multiple of `Graph.steps`.
    "space_to_depth": lambda shape, factors: _coarser(shape, factors, math.prod(factors)),
    "depth_to_space": lambda shape, factors: _finer(shape, factors, math.prod(factors)),
    "axis_max_pool": _coarser,
    "axis_repeat": _finer,
    "concatenate": lambda shape, channels: Footprint((channels, *shape[1:])),
    "backbone_colours": lambda shape: Footprint((3, *shape[1:]), 0, 3 * math.prod(shape)),
    "mean_of_mirrored_maps": lambda shape, axes: Footprint(shape, views=1 / 2 ** len(axes)),
}
