"""No search: one well-designed residual CNN gets the whole budget.  usage: expert.py DATA.npz SECONDS [WIDTH] [SEED]"""

import sys

import torch
from common import accuracy, conv, fit_for, head, load
from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


path, seconds, w, seed = sys.argv[1], *map(int, (sys.argv[2:] + ["32", "0"][len(sys.argv) - 3 :]))
torch.manual_seed(seed)
x, y, tx, ty = load(path)
model = nn.Sequential(
    conv(x.shape[1], w, True),
    conv(w, 2 * w),
    conv(2 * w, 4 * w, True),
    Residual(conv(4 * w, 4 * w), conv(4 * w, 4 * w)),
    conv(4 * w, 4 * w, True),
    head(4 * w, int(y.max()) + 1),
).to(memory_format=torch.channels_last)
epochs = fit_for(model, x, y, seconds)
print(f"expert width {w}: {epochs:.1f} epochs, test {accuracy(model, tx, ty):.4f}")
