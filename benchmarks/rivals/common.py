"""The network and the training that cleanlab is given in label_errors.py, and two parts that other rivals use."""

import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BF16 = any(on for name, on in torch.cpu.get_capabilities().items() if name.endswith("bf16"))


def load(path: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(train x, y, test x, y) from an npz of uint8 images, normalised and channels-last."""
    d = np.load(path)
    x, t = (torch.tensor(d[k]).float() for k in ("x_train", "x_test"))
    x, t = ((a[:, None] if a.ndim == 3 else a.permute(0, 3, 1, 2)) for a in (x, t))
    mean, std = x.mean(), x.std()
    x, t = (((a - mean) / std).contiguous(memory_format=torch.channels_last) for a in (x, t))
    return x, torch.tensor(d["y_train"]).long(), t, torch.tensor(d["y_test"]).long()


def conv(cin: int, cout: int, pool: bool = False, k: int = 3) -> nn.Module:
    pooling = [nn.MaxPool2d(2)] if pool else []
    return nn.Sequential(nn.Conv2d(cin, cout, k, padding=k // 2, bias=False), *pooling, nn.BatchNorm2d(cout), nn.ReLU())


def head(cin: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(cin, classes))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_cnn(channels: int, w: int, classes: int) -> nn.Module:
    return nn.Sequential(
        conv(channels, w, True),
        conv(w, 2 * w),
        conv(2 * w, 4 * w, True),
        Residual(conv(4 * w, 4 * w), conv(4 * w, 4 * w)),
        conv(4 * w, 4 * w, True),
        head(4 * w, classes),
    ).to(memory_format=torch.channels_last)


def batches(n: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(n).split(size)[:-1]


def step(model: nn.Module, opt: torch.optim.Optimizer, x: Tensor, y: Tensor, lr: float, progress: float) -> None:
    for group in opt.param_groups:
        group["lr"] = lr * max(1e-3, min(progress / 0.15, (1 - progress) / 0.85))
    with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
        z = model(x)
    opt.zero_grad()
    F.cross_entropy(z.float(), y, label_smoothing=0.1).backward()
    opt.step()


def fit_for(model: nn.Module, x: Tensor, y: Tensor, seconds: float, lr: float = 3e-3, decay: float = 0.1) -> float:
    """Train until the clock runs out; returns epochs done."""
    opt = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
    start, seen = time.time(), 0
    model.train()
    for i in batches(len(x), 128):
        progress = (time.time() - start) / seconds
        if progress >= 1:
            break
        step(model, opt, x[i], y[i], lr, progress)
        seen += len(i)
    return seen / len(x)
