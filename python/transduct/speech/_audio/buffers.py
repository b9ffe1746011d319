"""Buffers of decoded audio, and the checks of samples that a caller gives in memory."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

BUFFER_VALUES = 2**16  # A buffer holds about this many samples, over all its channels.
MOST_RATE = 3_000_000
_MOST_CHANNELS = 64


class Buffer(NamedTuple):
    """A few seconds of audio. The buffers of one file may differ in rate and in channels."""

    channels: NDArray[np.floating[Any]]  # [C, N], where full scale is 1.
    rate: int
    start: float  # In seconds.
    # Whether the audio was stored without loss, in more than 16 bits.
    is_high_resolution: bool = False

    @property
    def end(self) -> float:
        return self.start + int(self.channels.shape[1]) / self.rate


def as_floats(values: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """Integers are scaled so that their type's range becomes -1 to 1."""
    if values.dtype.kind == "f":
        return values.astype(np.float64 if values.itemsize > 4 else np.float32, order="C")
    half_range = np.float32(2.0 ** (8 * values.itemsize - 1))
    floats = values.astype(np.float32, order="C") / half_range
    return floats - 1 if values.dtype.kind == "u" else floats


def checked_rate(rate: Any) -> int:
    """The sampling rate that a caller gave, as an int."""
    if rate is None:
        raise ValueError("samples need their sampling_rate, such as sampling_rate=16000")
    if not (isinstance(rate, numbers.Real) and 1000 <= float(rate) <= MOST_RATE and rate % 1 == 0):
        raise ValueError(
            f"sampling_rate must be a whole number of hertz from 1000 to {MOST_RATE}, not {rate!r}"
        )
    return int(float(rate))


def channels_of(samples: Any) -> NDArray[Any]:
    """`[C, N]` from an array, a tensor or a list. Of two axes, the shorter one is the channels'."""
    if hasattr(samples, "cpu"):  # NumPy takes no tensor on a device, or of bfloat16.
        samples = samples.detach().cpu()
        is_narrow = samples.is_floating_point() and samples.element_size() < 4
        samples = samples.float() if is_narrow else samples
    values = np.asarray(samples)
    if values.dtype.name == "bfloat16":
        values = values.astype(np.float32)
    if values.dtype.kind not in "fiu" or values.ndim == 0:
        kind = f"{type(samples).__name__} of {values.dtype}" if values.ndim else type(samples)
        raise TypeError(f"audio must be a path, or samples that are real numbers, not {kind}")
    if values.size == 0:
        raise ValueError("the audio has no samples")
    channels = np.atleast_2d(values.squeeze())
    if channels.ndim > 2 or min(channels.shape) > _MOST_CHANNELS:
        raise ValueError(
            f"samples must have the shape [N], [channels, N] or [N, channels], with at most "
            f"{_MOST_CHANNELS} channels, not {list(values.shape)}"
        )
    if channels.dtype == np.int64 and -(2**15) <= channels.min() <= channels.max() < 2**15:
        channels = channels.astype(np.int16)  # Python's ints have no range of their own.
    return channels if channels.shape[0] <= channels.shape[1] else channels.T


def split_channels(channels: NDArray[Any], rate: int) -> Iterator[Buffer]:
    """Cuts `[C, N]` samples into buffers. They are copies, so the caller's array never changes."""
    step = BUFFER_VALUES // len(channels)
    is_high_resolution = channels.dtype.kind == "f" or channels.itemsize > 2
    for first in range(0, channels.shape[1], step):
        yield Buffer(
            as_floats(channels[:, first : first + step]), rate, first / rate, is_high_resolution
        )
