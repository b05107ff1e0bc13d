"""No search: an ImageNet ResNet-18 is fine-tuned for the whole budget.  usage: finetune.py DATA.npz SECONDS [SEED]"""

import sys
import time

import torch
import torch.nn.functional as F
from common import BF16, accuracy, load, step
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        stride = cout // cin
        self.conv1, self.bn1 = nn.Conv2d(cin, cout, 3, stride, 1, bias=False), nn.BatchNorm2d(cout)
        self.conv2, self.bn2 = nn.Conv2d(cout, cout, 3, 1, 1, bias=False), nn.BatchNorm2d(cout)
        projection = [nn.Conv2d(cin, cout, 1, stride, bias=False), nn.BatchNorm2d(cout)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes: int, side: int) -> None:
        super().__init__()
        self.side, self.conv1, self.bn1 = side, nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for n, (cin, cout) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
            self.add_module(f"layer{n}", nn.Sequential(Block(cin, cout), Block(cout, cout)))
        self.head = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, self.side, mode="bilinear", antialias=True).expand(-1, 3, -1, -1)
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x.contiguous(memory_format=torch.channels_last)))), 3, 2, 1)
        return self.head(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


path, seconds, seed = sys.argv[1], int(sys.argv[2]), int((sys.argv[3:] or [0])[0])
torch.manual_seed(seed)
x, y, tx, ty = load(path)
model = ResNet18(int(y.max()) + 1, min(max(x.shape[-1], 64), 128))
missing = model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), strict=False)
assert missing.missing_keys == ["head.weight", "head.bias"]
model.to(memory_format=torch.channels_last).train()
opt = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
start, seen, size, pad = time.time(), 0, 32 if len(x) < 10_000 else 64, x.shape[-1] // 16
while (progress := (time.time() - start) / seconds) < 1:
    i, (top, left) = torch.randint(len(x), (size,)), torch.randint(2 * pad + 1, (2,)).tolist()
    shifted = F.pad(x[i], (pad,) * 4, mode="replicate")[..., top : top + x.shape[2], left : left + x.shape[3]]
    step(model, opt, shifted, y[i], 1e-3, progress)
    seen += size
print(
    f"finetune at {model.side} pixels, bfloat16 {BF16}: {seen / len(x):.1f} epochs, test {accuracy(model, tx, ty):.4f}"
)
