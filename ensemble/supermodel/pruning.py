"""Choose whole channels to remove: those that do least harm for the multiply-adds that they save."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ensemble.supermodel.layers import INPUT, Layer, Layers, Unit, macs
from ensemble.supermodel.network import build
from ensemble.supermodel.refitting import by_place

_BATCH = 64
_MOST_IMAGES = 256
_SHRINKAGE = 0.02
# Softened, so that images on which the network is sure count too.
_TEMPERATURE = 2.0


class _Filters:
    """A mixing layer as it loses rows and columns. A column's harm is what the others cannot make up for."""

    def __init__(self, layer: Layer, covariance: Tensor, sensitivity: Tensor) -> None:
        weight = layer.tensors["weight"].flatten(2) * sensitivity.sqrt()[:, None, None]
        self._weight = weight.transpose(0, 1).flatten(1).double()
        variances = covariance.diagonal()
        self._precision = torch.linalg.inv(
            covariance + torch.diag(_SHRINKAGE * variances + 1e-6 * variances.mean() + 1e-12)
        )
        self.rows, self.columns = layer.width, len(layer.sources[0])
        self.macs_per_connection = layer.macs // (self.rows * self.columns)

    def harm(self, column: int) -> float:
        return float(self._weight[column].square().sum() / self._precision[column, column])

    def remove_column(self, column: int) -> None:
        shares = self._precision[column] / self._precision[column, column]
        self._weight.addr_(shares, self._weight[column].clone(), alpha=-1)
        self._precision.addr_(shares, self._precision[column].clone(), alpha=-1)
        self.columns -= 1


@dataclass
class _Channel:
    """Units that stay or go together: the filters that make them, and the columns that read them."""

    units: list[Unit] = field(default_factory=list)
    makers: list[_Filters] = field(default_factory=list)
    readers: list[tuple[_Filters, int]] = field(default_factory=list)

    def saving(self) -> int:
        rows, columns = Counter(self.makers), Counter(reader for reader, _ in self.readers)
        return sum(
            each.macs_per_connection * (rows[each] * each.columns + columns[each] * (each.rows - rows[each]))
            for each in rows.keys() | columns.keys()
        )

    def price(self) -> float:
        return sum(reader.harm(column) for reader, column in self.readers) / max(1, self.saving())

    def is_a_last_input(self) -> bool:
        return any(count >= reader.columns for reader, count in Counter(each for each, _ in self.readers).items())

    def remove(self) -> None:
        for maker in self.makers:
            maker.rows -= 1
        for reader, column in self.readers:
            reader.remove_column(column)


def least_useful(layers: Layers, most_macs: int, sample: Tensor, softmax: bool = True) -> set[Unit]:
    """Find the units whose removal brings the cost down to `most_macs`, or as near as it can come."""
    channels, cost, gone = _channels(layers, _measure(layers, sample, softmax)), macs(layers), set[Unit]()
    queue = sorted((channel.price(), number) for number, channel in enumerate(channels))
    while queue and cost > most_macs:
        _, number = heapq.heappop(queue)
        channel = channels[number]
        if channel.is_a_last_input():
            continue
        # A price rises as the channel's neighbours go, so it is checked only when its turn comes.
        if queue and (price := channel.price()) > queue[0][0]:
            heapq.heappush(queue, (price, number))
            continue
        cost -= channel.saving()
        channel.remove()
        gone.update(channel.units)
    return gone


def _channels(layers: Layers, filters: dict[str, _Filters]) -> list[_Channel]:
    """Group the units that layers without mixing tie together, leaving out the image's and the logits'."""
    every = [unit for layer in layers for units in (*layer.sources, layer.units) for unit in units]
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(every))}
    ties = [
        (numbers[source], numbers[unit])
        for layer in layers
        if not layer.mixes
        for units in layer.sources
        for source, unit in zip(units, layer.units, strict=True)
    ]
    links = coo_array((np.ones(len(ties)), tuple(np.transpose(ties))), shape=(len(numbers),) * 2)
    group = dict(zip(numbers, connected_components(links, directed=False)[1].tolist(), strict=True))
    channels: dict[int, _Channel] = defaultdict(_Channel)
    for unit in numbers:
        channels[group[unit]].units.append(unit)
        if unit[0] in filters:
            channels[group[unit]].makers.append(filters[unit[0]])
    for layer in layers:
        for column, unit in enumerate(layer.sources[0] if layer.mixes else ()):
            channels[group[unit]].readers.append((filters[layer.name], column))
    fixed = {group[unit] for unit in numbers if unit[0] in (INPUT, layers[-1].name)}
    return [channel for number, channel in channels.items() if number not in fixed]


def _measure(layers: Layers, sample: Tensor, softmax: bool) -> dict[str, _Filters]:
    """Measure the covariance of each mixing layer's inputs, and the Fisher information of its outputs."""
    network, generator = build(layers, sample).requires_grad_(False), torch.Generator().manual_seed(0)
    covariances: dict[str, Tensor] = {}
    sensitivities: dict[str, Tensor] = {}
    batches = sample[:_MOST_IMAGES].tensor_split(-(-min(len(sample), _MOST_IMAGES) // _BATCH))
    for batch in batches:
        outputs = {}
        for layer, operand, output in network.walk(batch.clone().requires_grad_()):
            if layer.mixes:
                values = by_place(operand.detach())
                values = values - values.mean(0)
                covariances[layer.name] = covariances.get(layer.name, 0) + (values.T @ values).double() / len(values)
                outputs[layer.name] = output
        direction = torch.randn(output.shape, generator=generator).to(output.device)
        if softmax:
            # So that its covariance is the Fisher matrix of the softmax.
            probabilities = (output.detach() / _TEMPERATURE).softmax(1)
            noise = probabilities.sqrt() * direction
            direction = noise - probabilities * noise.sum(1, keepdim=True)
        for name, gradient in zip(outputs, torch.autograd.grad(output, list(outputs.values()), direction), strict=True):
            sensitivities[name] = sensitivities.get(name, 0) + by_place(gradient).square().sum(0)
    return {
        layer.name: _Filters(layer, covariances[layer.name].cpu(), sensitivities[layer.name].cpu())
        for layer in layers
        if layer.mixes
    }
