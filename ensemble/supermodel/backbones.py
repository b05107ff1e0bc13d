"""The paper's three backbones, for small images. The defaults are their full sizes."""

from torch import Tensor, nn

_VGG16_STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))


class _Residual(nn.Module):
    """A pre-activation block. `convolutions` are pairs of channels and kernel side."""

    def __init__(self, channels: int, convolutions: list[tuple[int, int]], stride: int, dropout: float) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())
        layers, width = list[nn.Module](), channels
        strided = [kernel for _, kernel in convolutions].index(3)
        for number, (out, kernel) in enumerate(convolutions):
            layers += [nn.BatchNorm2d(width), nn.ReLU(), *_dropout(dropout)] if number else []
            layers.append(nn.Conv2d(width, out, kernel, stride if number == strided else 1, kernel // 2, bias=False))
            width = out
        self.branch = nn.Sequential(*layers)
        # With torch 2.13, the backward pass of a strided 1×1 kernel can corrupt the heap, so subsample first.
        projection = nn.AvgPool2d(1, stride), nn.Conv2d(channels, width, 1, bias=False)
        self.project = nn.Sequential(*projection) if (width, stride) != (channels, 1) else None

    def forward(self, images: Tensor) -> Tensor:
        activated = self.activate(images)
        return self.branch(activated) + (self.project(activated) if self.project else images)


def _dropout(rate: float) -> list[nn.Module]:
    return [nn.Dropout(rate)] if rate else []


def _head(width: int, classes: int, dropout: float) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *_dropout(dropout), nn.Linear(width, classes)]


def _residual_network(
    channels: int, classes: int, stem: int, stages: list[list[tuple[int, int]]], blocks: int, dropout: float
) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(channels, stem, 3, padding=1, bias=False)]
    width = stem
    for stage, convolutions in enumerate(stages):
        for block in range(blocks):
            layers.append(_Residual(width, convolutions, 2 if stage and not block else 1, dropout))
            width = convolutions[-1][0]
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), *_head(width, classes, dropout))


def vgg16(channels: int, classes: int, width: int = 64, dropout: float = 0.0) -> nn.Module:
    layers: list[nn.Module] = []
    for factor, repeats in _VGG16_STAGES:
        for _ in range(repeats):
            layers += [nn.Conv2d(channels, width * factor, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(channels := width * factor), nn.ReLU()]
        layers += [nn.MaxPool2d(2, ceil_mode=True), *_dropout(dropout)]
    pool, flatten, *classifier = _head(channels, classes, dropout)
    dense = [layer for _ in range(2) for layer in (nn.Linear(channels, channels), nn.ReLU())]
    return nn.Sequential(*layers, pool, flatten, *dense, *classifier)


def wide_resnet(channels: int, classes: int, width: int = 160, depth: int = 28, dropout: float = 0.0) -> nn.Module:
    stages = [[(width * factor, 3)] * 2 for factor in (1, 2, 4)]
    return _residual_network(channels, classes, min(16, width), stages, (depth - 4) // 6, dropout)


def resnet164(channels: int, classes: int, width: int = 16, depth: int = 164, dropout: float = 0.0) -> nn.Module:
    stages = [[(width * factor, 1), (width * factor, 3), (4 * width * factor, 1)] for factor in (1, 2, 4)]
    return _residual_network(channels, classes, width, stages, (depth - 2) // 9, dropout)
