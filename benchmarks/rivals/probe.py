"""No training of a network: logistic regression on frozen DINOv2-small features.  usage: probe.py DATA.npz [SIDE]"""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from common import BF16, load
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

x, y, tx, ty = load(sys.argv[1])
side = int((sys.argv[2:] or [112])[0])
backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval()


@torch.no_grad()
def features(images: torch.Tensor) -> np.ndarray:
    rows = []
    for batch in images.split(32):
        with torch.autocast("cpu", torch.bfloat16, enabled=BF16):
            pixels = F.interpolate(batch, side, mode="bicubic", antialias=True).expand(-1, 3, -1, -1)
            tokens = backbone(pixel_values=pixels).last_hidden_state.float()
        rows.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(rows).numpy()


start = time.time()
head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500)).fit(features(x), y.numpy())
took = time.time() - start
print(f"probe at {side} pixels: {took:.0f} s, test {head.score(features(tx), ty.numpy()):.4f}")
