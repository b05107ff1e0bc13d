"""The torch modules that describe a signal by fixed statistics. A signal is shaped (signals, channels, 1, samples)."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from menndl.graph.operations import FILTER_TAPS, FRAMES_IN_A_COLUMN, Shape, intervals_of, spectrogram_window
from menndl.nn.backbone_modules import in_float32

# A response counts as above its threshold by degrees, over this many deviations, so that rounding flips no count.
_RAMP = 0.1
# Shares of a signal vary less than the other statistics, and a head plays down what hardly varies.
_SHARE_SCALE = 3.0
_SLOPE_SMOOTHING, _FLAT_VARIANCE = 5, 1e-8
# A spectrogram shows power down to 60 dB below the signal's own mean, and silence as this much.
_RELATIVE_FLOOR = 1e-6
_SILENCE = 1e-10
# The natural logarithm of a standardised recording's power has about this mean and this deviation.
_USUAL_LOG_POWER = -4.0
_LOG_POWER_DEVIATION = 4.0


class FilterBank(nn.Module):
    """Filter a signal, and pool each response above its threshold in several ways, as MultiRocket does.

    They are the share of the samples, that share away from the ends, the mean excess, the mean position and the mean
    length of a run. A `local` bank first standardises each window, so it sees shape alone, and adds its best match.
    """

    weight: Tensor
    bias: Tensor
    floor: Tensor
    poolings: Tensor

    def __init__(self, shape: Shape, filters: int, dilation: int, local: bool) -> None:
        super().__init__()
        (channels, self._length), self._dilation, self._local = shape, dilation, local
        self.register_buffer("weight", torch.zeros(filters, channels * FILTER_TAPS))
        self.register_buffer("bias", torch.zeros(filters))
        # What is added to a window's variance, so that a flat stretch is not blown up.
        self.register_buffer("floor", torch.ones(channels, 1))
        places = torch.linspace(-1, 1, self._length)
        inside = places.abs() <= max(1 - (FILTER_TAPS - 1) * dilation / self._length, 2 / self._length)
        poolings = torch.stack([torch.ones_like(places) / self._length, inside / inside.sum(), places / self._length])
        self.register_buffer("poolings", poolings, persistent=False)

    def windows(self, signals: Tensor) -> Tensor:
        """Give the samples under the filter at each place, shaped (signals, channels, taps, places)."""
        reach = self._dilation * (FILTER_TAPS // 2)
        padded = functional.pad(signals[:, :, 0], (reach, reach), mode="replicate")
        return padded.unfold(-1, self._length, self._dilation)

    def responses(self, signals: Tensor) -> Tensor:
        """Give the responses less their thresholds, shaped (signals, places, filters)."""
        windows = self.windows(signals)
        if self._local:
            windows = windows - windows.mean(2, keepdim=True)
            windows = windows * (windows.square().mean(2, keepdim=True) + self.floor[..., None]).rsqrt()
        # As a channels-last convolution, which a CPU does several times faster than so thin a product.
        rows = windows.flatten(1, 2).mT.contiguous()[:, None].movedim(-1, 1)
        return functional.conv2d(rows, self.weight[..., None, None], self.bias)[:, :, 0].mT

    def forward(self, signals: Tensor) -> Tensor:
        responses, one = self.responses(signals), 1 / self._length
        best = [functional.max_pool2d(responses.mT[:, :, None], (1, self._length)).flatten(1)] if self._local else []
        excess = responses.relu()
        above = excess.clamp(max=_RAMP)
        share, inner_share, moment = (self.poolings @ above / _RAMP).unbind(1)
        stays = (above[:, 1:] * above[:, :-1]).sum(1) * (one / _RAMP**2)
        run = ((share + one) / ((share - stays).clamp(min=0) + one)).log()
        means = excess.mean(1) / (share + one), moment / (share + one)
        return torch.cat([_SHARE_SCALE * share, _SHARE_SCALE * inner_share, *means, run, *best], 1)


class IntervalQuantiles(nn.Module):
    """Give quantiles of intervals of a signal, of two of its differences and of its spectrum, as QUANT does."""

    scale: Tensor
    waves: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, length = shape
        self._intervals = intervals_of(length)
        self.register_buffer("scale", torch.ones(4 * channels, 1))
        # The spectrum is as long as the signal, and is a product so that every export format can hold it.
        phases = torch.outer(torch.arange(length).double(), torch.arange(length) * math.pi / length)
        self.register_buffer("waves", torch.stack([phases.cos(), phases.sin()]).float(), persistent=False)

    def series(self, signals: Tensor) -> Tensor:
        values, reach = signals[:, :, 0], _SLOPE_SMOOTHING // 2
        padded = functional.pad(values, (reach + 1, reach), mode="replicate")
        slopes = padded[..., _SLOPE_SMOOTHING:] - padded[..., :-_SLOPE_SMOOTHING]
        bends = functional.pad(values, (1, 1), mode="replicate")
        spectrum = ((values @ self.waves[0]).square() + (values @ self.waves[1]).square() + _FLAT_VARIANCE).sqrt()
        return torch.cat([values, slopes, bends[..., 2:] + bends[..., :-2] - 2 * values, spectrum], 1)

    def forward(self, signals: Tensor) -> Tensor:
        series, found = self.series(signals) * self.scale, []
        for size, step, ranks in self._intervals:
            windows = series.unfold(-1, size, step)
            quantiles = windows.sort(-1).values[..., list(ranks)]
            # Every second one is taken from the interval's mean, and so tells its spread whatever its level.
            found += [quantiles[..., ::2], quantiles[..., 1::2] - windows.mean(-1, keepdim=True)][: len(ranks)]
        return torch.cat([each.flatten(1) for each in found], 1)


class LogSpectrogram(nn.Module):
    """Turn each channel into a square image of log power: rows are bands that widen with frequency, columns time."""

    taper: Tensor
    bands: Tensor

    def __init__(self, shape: Shape, side: int) -> None:
        super().__init__()
        length = shape[1]
        frames = FRAMES_IN_A_COLUMN * side
        self._window = spectrogram_window(length, side)
        self._hop = math.ceil(length / frames)
        missing = (frames - 1) * self._hop + self._window - length
        self._padding = (missing // 2, missing - missing // 2)
        taper = torch.hann_window(self._window)
        self.register_buffer("taper", taper / taper.norm(), persistent=False)
        self.register_buffer("bands", _band_means(self._window // 2 + 1, side), persistent=False)

    def forward(self, signals: Tensor) -> Tensor:
        with in_float32(signals):
            frames = functional.pad(signals[:, :, 0], self._padding).unfold(-1, self._window, self._hop)
            spectra = torch.view_as_real(torch.fft.rfft(frames * self.taper))
            power = (spectra[..., 0].square() + spectra[..., 1].square()) @ self.bands
            power = power.unflatten(2, (-1, FRAMES_IN_A_COLUMN)).mean(3).mT
            floor = _RELATIVE_FLOOR * power.mean((2, 3), keepdim=True) + _SILENCE
            return ((power + floor).log() - _USUAL_LOG_POWER) / _LOG_POWER_DEVIATION


def _band_means(frequencies: int, bands: int) -> Tensor:
    """Give the matrix that averages a spectrum in bands, of which the highest is five times as wide as the lowest."""
    edges = np.round(frequencies / 4 * (np.geomspace(1, 5, bands + 1) - 1)).astype(int)
    matrix = torch.zeros(frequencies, bands)
    for band, (low, high) in enumerate(pairwise(edges.tolist())):
        width = max(1, high - low)
        matrix[low : low + width, band] = 1 / width
    return matrix


class FlatValues(nn.Module):
    """Give the values as a vector. With `variates`, each channel follows again, standardised by itself."""

    def __init__(self, shape: Shape, variates: bool) -> None:
        super().__init__()
        self._variates = variates

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._variates:
            return inputs.flatten(1)
        centred = inputs - inputs.mean(-1, keepdim=True)
        variates = centred * (centred.square().mean(-1, keepdim=True) + _FLAT_VARIANCE).rsqrt()
        return torch.cat([inputs.flatten(1), variates.flatten(1)], 1)


SIGNAL_MODULES: dict[str, Callable[..., nn.Module]] = {
    "filter_bank": FilterBank,
    "interval_quantiles": IntervalQuantiles,
    "log_spectrogram": LogSpectrogram,
    "flat_values": FlatValues,
}
