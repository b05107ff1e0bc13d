"""Compare each backbone's outputs with those of its publisher's code, and print the table of backbones.

It needs timm and transformers. timm imports torchvision, which it does not use here.
"""

import sys
from unittest.mock import MagicMock

import numpy as np
import torch
from transformers import AutoModel

from menndl.genome.backbones import BACKBONES, Backbone
from menndl.nn.pretrained import feature_network, input_weights
from menndl.store.hub import load_pretrained
from menndl.task.inputs import Preprocessing


def published_features(backbone: Backbone, images: torch.Tensor) -> torch.Tensor:
    if backbone.architecture.startswith("dinov2"):
        tokens = AutoModel.from_pretrained(backbone.source).eval()(pixel_values=images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    for name in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules.setdefault(f"torchvision{name}", MagicMock())
    import timm

    return timm.create_model(f"hf-hub:{backbone.source}", pretrained=True).eval().forward_features(images).mean((2, 3))


@torch.no_grad()
def main() -> None:
    print("| Backbone | Parameters | Multiply-adds at 224 | Largest relative difference |\n|---|---|---|---|")
    coarse = torch.rand(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(coarse, 224, mode="bilinear")
    as_they_are = Preprocessing((3, 224, 224), (0.0,) * 3, (255.0,) * 3, "uint8", value_range=(0, 255))
    for source, backbone in BACKBONES.items():
        weights = {**load_pretrained(source).weights, **input_weights(as_they_are, backbone)}
        network, _ = feature_network([backbone.whole()], weights, as_they_are.image_shape)
        mean, std = (torch.tensor(each).view(3, 1, 1) for each in (backbone.mean, backbone.std))
        theirs, cost = published_features(backbone, (pixels - mean) / std).numpy(), network.graph.cost()
        gap = np.abs(network(pixels).numpy() - theirs).max() / np.abs(theirs).max()
        print(f"| `{source}` | {cost.parameters / 1e6:.1f}M | {cost.macs / 1e9:.2f}G | {gap:.0e} |")


if __name__ == "__main__":
    main()
