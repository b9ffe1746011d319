"""Measures a recording, and mixes its channels into one at a level that a model can hear."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transduct.speech._audio.buffers import Buffer, Samples

# A channel whose correlation with the loudest one is lower than this would cancel it in the mean.
_OPPOSITE_PHASE = -0.5
# Fainter audio is raised to this peak if it has over 16 bits. In 16 bits it is mostly dither.
_LEAST_PEAK = 1e-3
# A recording's level is the amplitude that it exceeds for `_LEVEL_SECONDS` in all, or for
# `_LEVEL_SHARE` of its samples if that is less. A sample that is `_OUTLIER_OCTAVES` doublings above
# the level is an outlier.
_LEVEL_SECONDS, _LEVEL_SHARE, _OUTLIER_OCTAVES = 0.05, 0.02, 5
_OCTAVES = 1100  # An octave is a doubling of amplitude. float64 has fewer on each side of 1.
_POWERS_PER_SECOND = 100


@dataclass(frozen=True)
class Mix:
    """How to turn buffers into one channel."""

    weights: dict[int, NDArray[np.float64]]  # For each number of channels C, their [C] weights.
    ceiling: float  # A sample above it is an outlier.

    def apply(self, buffer: Buffer) -> Samples:
        channels = _cleaned(buffer, self.ceiling)
        weights = self.weights[len(channels)].astype(channels.dtype)
        return np.asarray(np.einsum("c,cn->n", weights, channels), np.float32)


def _cleaned(buffer: Buffer, ceiling: float) -> NDArray[Any]:
    """The samples, with 0 for outliers and NaN. A lossy decoder's are clipped to full scale."""
    limit = (
        min(ceiling, float(np.finfo(buffer.channels.dtype).max)) if buffer.is_high_resolution else 1
    )
    if -limit <= buffer.channels.min() and buffer.channels.max() <= limit:
        return buffer.channels
    if buffer.is_high_resolution:
        return np.where(np.abs(buffer.channels) <= limit, buffer.channels, 0)
    return np.asarray(np.nan_to_num(buffer.channels).clip(-1, 1))


class Levels:
    """A recording's length, peak, power and channel correlations, from one pass over its buffers.

    Samples above `ceiling` count as 0.
    """

    def __init__(self, buffers: Iterable[Buffer], ceiling: float = math.inf) -> None:
        self.rate = 0  # The sampling rate of the first buffer.
        self.seconds = 0.0
        self.first_not_finite: float | None = None  # In seconds.
        self.peak = 0.0
        self._ceiling = ceiling
        self._is_high_resolution = False
        self._octaves = np.zeros(2 * _OCTAVES, np.int64)  # How many samples lie in each octave.
        # For each number of channels C, their [C, C] covariance, not divided by the length.
        self._products: dict[int, NDArray[np.float64]] = {}
        self._powers: list[NDArray[np.float64]] = []
        # Outliers may overflow. The caller then measures again, with a ceiling.
        with np.errstate(all="ignore"):
            for buffer in buffers:
                self._add(buffer)

    def _add(self, buffer: Buffer) -> None:
        self.rate = self.rate or buffer.rate
        channels = _cleaned(buffer, self._ceiling)
        if channels is not buffer.channels and self.first_not_finite is None:
            is_finite = np.isfinite(buffer.channels).all(0)
            if not is_finite.all():
                self.first_not_finite = buffer.start + int(is_finite.argmin()) / buffer.rate
        self.peak = max(self.peak, float(channels.max()), -float(channels.min()))
        if buffer.is_high_resolution:
            self._is_high_resolution = True
            octaves = np.frexp(channels[channels != 0])[1] + _OCTAVES
            self._octaves += np.bincount(octaves, minlength=2 * _OCTAVES)
        centred = channels - channels.mean(1, np.float64, keepdims=True)
        products = np.einsum("an,bn->ab", centred, centred)
        self._products[len(channels)] = self._products.get(len(channels), 0) + products
        before, self.seconds = self.seconds, self.seconds + channels.shape[1] / buffer.rate
        first, stop = (math.ceil(_POWERS_PER_SECOND * x) for x in (before, self.seconds))
        places = (np.arange(first, stop) / _POWERS_PER_SECOND - before) * buffer.rate
        edges = places.astype(int).clip(0, channels.shape[1] - 1)
        self._powers.append(np.add.reduceat(np.einsum("cn,cn->n", centred, centred), edges))

    def powers(self) -> Samples:
        """The power in every 10 ms, scaled so that the greatest is 1."""
        powers = np.nan_to_num(np.concatenate(self._powers))
        return np.asarray(powers / (powers.max() or 1), np.float32)

    def outlier_ceiling(self) -> float:
        """The magnitude above which a sample is a fault, and would make the rest seem faint."""
        # Random bytes in a file of floats fill all octaves alike, up to the 128th. Sound does not.
        # So the usual count of those high octaves, and four deviations, are taken off every count.
        background = float(np.median(self._octaves[_OCTAVES + 40 : _OCTAVES + 128]))
        counts = np.maximum(self._octaves - background - 4 * math.sqrt(background), 0)
        if not counts.any():
            return math.inf
        few = min(_LEVEL_SECONDS * self.rate, _LEVEL_SHARE * counts.sum())
        level = np.flatnonzero(counts[::-1].cumsum()[::-1] > few)[-1] - _OCTAVES
        ceiling = 2.0 ** min(int(level) + _OUTLIER_OCTAVES, 1023)
        # Within full scale a click is sound like any other, unless the rest will be raised.
        return ceiling if 2.0 ** int(level) < _LEAST_PEAK / 100 else max(ceiling, 1)

    def mix(self) -> Mix:
        """Takes the mean of the channels, after inverting any in opposite phase to the loudest."""
        gain = 1.0
        if self.peak > 1:  # Floats may be on the scale of integers.
            gain = 1 / self.peak
        elif self._is_high_resolution and 0 < self.peak < _LEAST_PEAK:
            # Wide integers may hold 16-bit values.
            gain = min(_LEAST_PEAK / self.peak, 1e30)
        weights = {count: gain * _signs(x) / count for count, x in self._products.items()}
        return Mix(weights, self._ceiling)


def _signs(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    deviations = np.sqrt(covariance.diagonal())
    loudest = deviations.argmax()
    is_opposite = covariance[loudest] < _OPPOSITE_PHASE * deviations[loudest] * deviations
    return np.where(is_opposite, -1.0, 1.0)
