"""Find out which of the ways to speed up a step train as the plain step does, on the device at hand."""

from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.errors import first_line, warn
from menndl.genome.genes import Training
from menndl.training.step import Acceleration, RecordingError, TrainingStep

# The last steps are replayed. Their rates differ, so that one frozen into a graph shows.
_RATES = (0.2, 0.2, 1.0, 0.1, 0.5, 0.1)
# As a share of how far the plain steps move a tensor. Rounding to bfloat16 alone gives a few hundredths.
_TOLERANCE = 0.2
# Muon leaves some weights to AdamW, so these cover every optimiser.
_CHECKS = (
    (Acceleration.BATCHED, "Batched Muon updates", ("muon",)),
    (Acceleration.GRAPHS, "CUDA graphs", ("muon", "sgd")),
)


def checked_acceleration(device: torch.device) -> Acceleration:
    """Give the highest level that passes its check, and warn of one that fails. A failed recording raises."""
    passed, trained = Acceleration.PLAIN, cache(partial(_trained, device))
    for level, name, optimisers in _CHECKS:
        try:
            errors = [_error(trained(each, level), trained(each, Acceleration.PLAIN)) for each in optimisers]
            error = float(torch.stack(errors).max())
            problem = None if error <= _TOLERANCE else f"they moved the weights differently, by {error:.0%}"
        except RecordingError:
            raise
        except Exception as failure:
            problem = first_line(failure)
        if problem:
            warn(f"{name} failed their check on {device}: {problem}. Training goes on without them, more slowly.")
            break
        passed = level
    return passed


def _trained(device: torch.device, optimiser: str, level: Acceleration) -> list[Tensor]:
    """Train a small network on noise, and return how each of its tensors moved."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        images, targets = torch.randn(len(_RATES), 32, 8, 8, 3), torch.randint(4, (len(_RATES), 32))
        layers = [
            layer
            for inputs, outputs, kernel in ((3, 16, 3), (16, 32, 1), (32, 24, 3))
            for layer in (nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs), nn.GELU())
        ]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(24 * 4 * 4, 4))
    step = TrainingStep(network, Training(optimiser, 1.0, 1.0, 32, 0.0, 0.0, False), device, True, level)
    tensors = [each for each in network.state_dict().values() if each.is_floating_point()]
    before = [each.clone() for each in tensors]
    for batch, target, rate in zip(images.to(device), targets.to(device), _RATES, strict=True):
        step(batch.permute(0, 3, 1, 2), partial(functional.cross_entropy, target=target), rate)
    return [now - then for now, then in zip(tensors, before, strict=True)]


def _error(moves: list[Tensor], plain: list[Tensor]) -> Tensor:
    return torch.stack([(one - other).norm() / other.norm() for one, other in zip(moves, plain, strict=True)]).max()
