"""Logits in float32, so that any machine reproduces them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from menndl.training.images import ImageSource
from menndl.training.network import Network

# Activations in one batch: few enough to stay in a processor's cache, or enough to fill a GPU.
_BATCH_VALUES = {"cpu": 8_000_000, "cuda": 256_000_000}


def batch_size(network: Network, device: torch.device) -> int:
    return min(4096, max(1, _BATCH_VALUES[device.type] // network.description.cost().activations))


@torch.no_grad()
def predict_logits(
    network: Network, source: ImageSource, positions: np.ndarray, view: Callable[[Tensor], Tensor] = lambda batch: batch
) -> np.ndarray:
    was_training = network.training
    network.eval()
    batches = source.indices(positions).split(batch_size(network, source.device))
    # cuDNN would otherwise round float32 convolutions to ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = torch.cat([network(view(source.batch(indices))) for indices in batches])
    network.train(was_training)
    return logits.cpu().numpy()
