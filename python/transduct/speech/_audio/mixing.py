"""Measures a recording, and mixes its channels into one at a level that a model can hear."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transduct.speech._audio.pieces import Piece, Samples

# A channel whose correlation with the loudest one is lower than this would cancel it in the mean.
_OPPOSITE_PHASE = -0.5
# Audio with more than 16 bits is raised to this. With 16, what is that faint is mostly dither.
_LEAST_PEAK = 1e-3
# The level of a recording is the one that it exceeds for this long in all, or for this share of
# its sound if that is less. A sample that is so many octaves above that level is an outlier.
_LEVEL_SECONDS, _LEVEL_SHARE, _OUTLIER_OCTAVES = 0.05, 0.02, 5
_OCTAVES = 1100  # More than float64 has on each side of 1.
_POWERS_PER_SECOND = 100


@dataclass(frozen=True)
class Mix:
    """How to turn pieces into one channel."""

    weights: dict[int, NDArray[np.float64]]  # For each number of channels.
    ceiling: float  # A sample above it is an outlier.

    def apply(self, piece: Piece) -> Samples:
        channels = _cleaned(piece, self.ceiling)
        weights = self.weights[len(channels)].astype(channels.dtype)
        return np.asarray(np.einsum("c,cn->n", weights, channels), np.float32)


def _cleaned(piece: Piece, ceiling: float) -> NDArray[Any]:
    """The samples, with 0 for outliers and NaN. A lossy decoder's are clipped to full scale."""
    limit = min(ceiling, float(np.finfo(piece.channels.dtype).max)) if piece.is_fine else 1
    if -limit <= piece.channels.min() and piece.channels.max() <= limit:
        return piece.channels
    if piece.is_fine:
        return np.where(np.abs(piece.channels) <= limit, piece.channels, 0)
    return np.asarray(np.nan_to_num(piece.channels).clip(-1, 1))


class Survey:
    """What one pass over the pieces shows. Samples above `ceiling` count as 0."""

    def __init__(self, pieces: Iterable[Piece], ceiling: float = math.inf) -> None:
        self.rate = 0  # Of the first piece.
        self.seconds = 0.0
        self.first_not_finite: float | None = None  # In seconds.
        self.peak = 0.0
        self._ceiling = ceiling
        self._is_fine = False
        self._octaves = np.zeros(2 * _OCTAVES, np.int64)  # How many samples lie in each.
        self._products: dict[int, NDArray[np.float64]] = {}  # For each number of channels.
        self._powers: list[NDArray[np.float64]] = []
        with np.errstate(all="ignore"):  # Outliers overflow, in a survey that is then repeated.
            for piece in pieces:
                self._add(piece)

    def _add(self, piece: Piece) -> None:
        self.rate = self.rate or piece.rate
        channels = _cleaned(piece, self._ceiling)
        if channels is not piece.channels and self.first_not_finite is None:
            is_finite = np.isfinite(piece.channels).all(0)
            if not is_finite.all():
                self.first_not_finite = piece.start + int(is_finite.argmin()) / piece.rate
        self.peak = max(self.peak, float(channels.max()), -float(channels.min()))
        if piece.is_fine:
            self._is_fine = True
            octaves = np.frexp(channels[channels != 0])[1] + _OCTAVES
            self._octaves += np.bincount(octaves, minlength=2 * _OCTAVES)
        centred = channels - channels.mean(1, np.float64, keepdims=True)
        products = np.einsum("an,bn->ab", centred, centred)
        self._products[len(channels)] = self._products.get(len(channels), 0) + products
        before, self.seconds = self.seconds, self.seconds + channels.shape[1] / piece.rate
        first, stop = (math.ceil(_POWERS_PER_SECOND * x) for x in (before, self.seconds))
        places = (np.arange(first, stop) / _POWERS_PER_SECOND - before) * piece.rate
        edges = places.astype(int).clip(0, channels.shape[1] - 1)
        self._powers.append(np.add.reduceat(np.einsum("cn,cn->n", centred, centred), edges))

    def powers(self) -> Samples:
        """The power in every 10 ms, of which the greatest is 1."""
        powers = np.nan_to_num(np.concatenate(self._powers))
        return np.asarray(powers / (powers.max() or 1), np.float32)

    def outlier_ceiling(self) -> float:
        """The magnitude above which a sample is a fault, and would make the rest seem faint."""
        # Random bytes in a file of floats fill all octaves alike, up to the 128th. Sound does not.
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
        """The mean of the channels, after those in opposite phase to the loudest are inverted."""
        gain = 1.0
        if self.peak > 1:  # Floats may be on the scale of integers.
            gain = 1 / self.peak
        elif self._is_fine and 0 < self.peak < _LEAST_PEAK:  # Wide integers may hold 16-bit values.
            gain = min(_LEAST_PEAK / self.peak, 1e30)
        weights = {count: gain * _signs(x) / count for count, x in self._products.items()}
        return Mix(weights, self._ceiling)


def _signs(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    deviations = np.sqrt(covariance.diagonal())
    loudest = deviations.argmax()
    is_opposite = covariance[loudest] < _OPPOSITE_PHASE * deviations[loudest] * deviations
    return np.where(is_opposite, -1.0, 1.0)
