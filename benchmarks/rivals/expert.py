"""No search: one well-designed residual CNN gets the whole budget.  usage: expert.py DATA.npz SECONDS [WIDTH] [SEED]"""

import sys

import torch
from common import accuracy, fit_for, load, residual_cnn

path, seconds, w, seed = sys.argv[1], *map(int, (sys.argv[2:] + ["32", "0"][len(sys.argv) - 3 :]))
torch.manual_seed(seed)
x, y, tx, ty = load(path)
model = residual_cnn(x.shape[1], w, int(y.max()) + 1)
epochs = fit_for(model, x, y, seconds)
print(f"expert width {w}: {epochs:.1f} epochs, test {accuracy(model, tx, ty):.4f}")
