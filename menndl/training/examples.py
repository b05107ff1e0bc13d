"""Serve stored images as normalised batches, and run a network over them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from menndl.data.dataset import Preprocessing
from menndl.nn.network import Network

_RESIDENT_SHARE_OF_FREE_MEMORY = 0.4


class ImageSource:
    """On a GPU with room for them, the images move there once. Otherwise each batch is read from the array."""

    def __init__(
        self,
        images: np.ndarray,
        preprocessing: Preprocessing,
        device: torch.device,
        on_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.device, self._on_batch = device, on_batch
        self._images = images
        self._resident = _tensor(np.array(images)).to(device) if _fits(images, device) else None
        # Repeated along a row: broadcasting over a last axis of three would not vectorise.
        width = preprocessing.image_shape[2]
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device).repeat(width, 1)
            for values in (preprocessing.mean, preprocessing.std)
        )

    def __len__(self) -> int:
        return len(self._images)

    def indices(self, positions: np.ndarray) -> Tensor:
        """Positions, placed where `batch` can use them with no transfer."""
        return torch.tensor(positions, device="cpu" if self._resident is None else self.device)

    def read(self, positions: np.ndarray) -> Tensor:
        return self.batch(self.indices(positions))

    def batch(self, indices: Tensor) -> Tensor:
        self._on_batch()
        if self._resident is None:
            pixels = _tensor(self._images[indices.numpy()]).to(self.device, non_blocking=True)
        else:
            pixels = self._resident[indices]
        return pixels.float().sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)


def _fits(images: np.ndarray, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    needed = images.size * (1 if images.dtype == np.uint8 else 4)
    return needed < _RESIDENT_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]


def _tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False))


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
