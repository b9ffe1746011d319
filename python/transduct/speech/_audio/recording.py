"""A recording that has been read once, so that its length, level and damage are known."""

import functools
import itertools
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from transduct.speech._audio.buffers import (
    Buffer,
    Samples,
    channels_of,
    checked_rate,
    split_channels,
)
from transduct.speech._audio.mixing import Levels, Mix
from transduct.speech._notices import require

if TYPE_CHECKING:
    from transduct.speech._audio.decoding import Decoding

# A file with no more samples than this, over all channels, is decoded only once and then kept.
_MOST_KEPT_VALUES = 2**21

_Buffers = Callable[[], Iterable[Buffer]]


@dataclass(frozen=True, eq=False)
class Recording:
    """A file, a stretch of one, or samples in memory. Times count from the recording's start."""

    path: Path | None
    rate: int  # The first sampling rate, if the file has several.
    duration: float  # In seconds, as counted in reading: a header may be wrong.
    damage: tuple[str, ...]  # A message for each stretch that could not be read.
    notes: tuple[str, ...]  # Warnings that are not about damage.
    powers: Samples = field(repr=False)  # The power in every 10 ms, for a plot.
    _buffers: _Buffers = field(repr=False)
    _mix: Mix = field(repr=False)

    @property
    def length(self) -> int:
        """The number of samples in each channel, at `rate`."""
        return round(self.duration * self.rate)

    @property
    def milliseconds(self) -> int:
        return 1000 * self.length // self.rate

    def blocks(self, rate: int) -> Iterator[Samples]:
        """The mix of the channels at `rate`. There are `round(duration * rate)` samples in all."""
        seconds, given = 0.0, 0

        def mixed(buffers: Iterable[Buffer]) -> Iterator[Samples]:
            nonlocal seconds
            for buffer in buffers:
                seconds += buffer.channels.shape[1] / buffer.rate
                yield self._mix.apply(buffer)

        for own_rate, buffers in itertools.groupby(self._buffers(), lambda buffer: buffer.rate):
            blocks = mixed(buffers)
            if own_rate != rate:
                require("av")
                from transduct.speech._audio.resampling import resample

                blocks = resample(blocks, own_rate, rate)
            for block in blocks:
                kept = block[: max(round(seconds * rate) - given, 0)]
                given += len(kept)
                if len(kept) > 0:
                    yield kept


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is a folder, a pipe or a device, but audio must be a file")
    return status.st_size, status.st_mtime_ns


def _decoding(path: Path) -> "Decoding":
    _identity(path)
    require("av")
    from transduct.speech._audio.decoding import Decoding

    return Decoding(path)


class _FileBuffers:
    """Decodes a stretch of a file at each call, unless it was short enough to keep."""

    def __init__(self, path: Path, start: float, end: float) -> None:
        self.first_pass = _decoding(path)
        self._path, self._identity = path.absolute(), _identity(path)
        self._times = start, end
        self._kept: list[Buffer] | None = None
        self._is_first = True

    def __call__(self) -> Iterator[Buffer]:
        if self._kept is not None:
            yield from self._kept
        elif self._is_first:
            self._is_first = False
            yield from self._read_first()
        else:
            for buffer in _decoding(self._path).buffers(*self._times):
                if _identity(self._path) != self._identity:
                    raise ValueError(f"{self._path} changed while it was being read")
                yield buffer

    def _read_first(self) -> Iterator[Buffer]:
        kept, values = [], 0
        for buffer in self.first_pass.buffers(*self._times):
            values += buffer.channels.size
            kept.append(buffer)
            if values > _MOST_KEPT_VALUES:
                kept.clear()
            yield buffer
        self._kept = kept if values <= _MOST_KEPT_VALUES else None


def _measure(buffers: _Buffers) -> Levels:
    """Measures the levels, and once more without the outliers if there are any."""
    levels = Levels(buffers())
    ceiling = levels.outlier_ceiling()
    return Levels(buffers(), ceiling) if levels.peak > ceiling else levels


def _open_file(path: Path, start: float, end: float) -> Recording:
    buffers = _FileBuffers(path, start, end)
    levels = _measure(buffers)
    damage = buffers.first_pass.damage.messages(start, end)
    if levels.seconds == 0:
        place = f" from {start:g} s on" if start else ""
        raise ValueError(": ".join([f"{path} has no samples{place}", *damage[:1]]))
    if (seconds := levels.first_not_finite) is not None:
        damage.append(
            f"a sample is NaN or infinite, at {seconds:.3f} s, and all such are taken for silence"
        )
    said = tuple(damage), tuple(buffers.first_pass.notes)
    return Recording(
        path, levels.rate, levels.seconds, *said, levels.powers(), buffers, levels.mix()
    )


def _open_samples(samples: Any, sampling_rate: Any, start: float, end: float) -> Recording:
    channels, rate = channels_of(samples), checked_rate(sampling_rate)
    channels = channels[:, round(start * rate) : round(min(end * rate, channels.shape[1]))]
    if channels.size == 0:
        raise ValueError(f"the audio has no samples from {start:g} s on")
    buffers = functools.partial(split_channels, channels, rate)
    levels = _measure(buffers)
    if (seconds := levels.first_not_finite) is not None:
        raise ValueError(f"the audio has a sample that is NaN or infinite, at {seconds:.3f} s")
    return Recording(None, rate, levels.seconds, (), (), levels.powers(), buffers, levels.mix())


def open_recording(
    source: Any, sampling_rate: int | None = None, offset: float = 0, duration: float | None = None
) -> Recording:
    """Reads a file, or samples at `sampling_rate`, from `offset` for at most `duration` seconds."""
    if isinstance(source, Recording):
        return source
    if not (0 <= offset < math.inf and (duration is None or duration > 0)):
        raise ValueError(f"the offset {offset} must be 0 or more, and the duration {duration} more")
    end = math.inf if duration is None else offset + duration
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(os.fsdecode(source)), offset, end)
    return _open_samples(source, sampling_rate, offset, end)


def check_length(recording: Recording, words: int) -> Recording:
    """Returns the recording, unless it is too short to give each of `words` words a millisecond."""
    if recording.milliseconds < words:
        name = recording.path or "the recording"
        raise ValueError(f"{name} is too short: it has less than a millisecond for each word")
    return recording


def check_recording(path: Path, words: int) -> None:
    """Refuses a file that has no audio, or too little for the words. Only its start is read."""
    if not any(1000 * buffer.end > words for buffer in _decoding(path).buffers()):
        check_length(open_recording(path), words)


def read_samples(
    path: str | os.PathLike[str], rate: int, offset: float = 0, duration: float | None = None
) -> Samples:
    """A stretch of a file as one channel at `rate`. Damage within it is a ValueError."""
    recording = open_recording(path, None, offset, duration)
    if recording.damage:
        raise ValueError(f"{path}: {recording.damage[0]}")
    return np.concatenate([np.empty(0, np.float32), *recording.blocks(rate)])
