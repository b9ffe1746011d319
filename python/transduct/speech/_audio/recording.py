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

from transduct.speech._audio.mixing import Mix, Survey
from transduct.speech._audio.pieces import (
    Piece,
    Samples,
    channels_of,
    checked_rate,
    split_channels,
)
from transduct.speech._notices import require

if TYPE_CHECKING:
    from transduct.speech._audio.decoding import Decoding

# A file with no more samples than this, over all channels, is decoded only once and then kept.
_MOST_KEPT_VALUES = 2**21

_Pieces = Callable[[], Iterable[Piece]]


@dataclass(frozen=True, eq=False)
class Recording:
    """A file, a stretch of one, or samples in memory. Its times count from its own start."""

    path: Path | None
    rate: int  # The first sampling rate, if the file has several.
    duration: float  # In seconds, as counted in reading: a header may be wrong.
    damage: tuple[str, ...]  # A message for each stretch that could not be read.
    notes: tuple[str, ...]  # Warnings that are not about damage.
    powers: Samples = field(repr=False)  # Of every 10 ms, for a plot.
    _pieces: _Pieces = field(repr=False)
    _mix: Mix = field(repr=False)

    @property
    def length(self) -> int:
        return round(self.duration * self.rate)

    @property
    def milliseconds(self) -> int:
        return 1000 * self.length // self.rate

    def blocks(self, rate: int) -> Iterator[Samples]:
        """The mix of the channels at `rate`. There are `round(duration * rate)` samples in all."""
        seconds, given = 0.0, 0

        def mixed(pieces: Iterable[Piece]) -> Iterator[Samples]:
            nonlocal seconds
            for piece in pieces:
                seconds += piece.channels.shape[1] / piece.rate
                yield self._mix.apply(piece)

        for own_rate, pieces in itertools.groupby(self._pieces(), lambda piece: piece.rate):
            blocks = mixed(pieces)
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


class _FilePieces:
    """Decodes a stretch of a file at each call, unless it was short enough to keep."""

    def __init__(self, path: Path, start: float, end: float) -> None:
        self.first_pass = _decoding(path)
        self._path, self._identity = path.absolute(), _identity(path)
        self._times = start, end
        self._kept: list[Piece] | None = None
        self._is_first = True

    def __call__(self) -> Iterator[Piece]:
        if self._kept is not None:
            yield from self._kept
        elif self._is_first:
            self._is_first = False
            yield from self._read_first()
        else:
            for piece in _decoding(self._path).pieces(*self._times):
                if _identity(self._path) != self._identity:
                    raise ValueError(f"{self._path} changed while it was being read")
                yield piece

    def _read_first(self) -> Iterator[Piece]:
        kept, values = [], 0
        for piece in self.first_pass.pieces(*self._times):
            values += piece.channels.size
            kept.append(piece)
            if values > _MOST_KEPT_VALUES:
                kept.clear()
            yield piece
        self._kept = kept if values <= _MOST_KEPT_VALUES else None


def _survey(pieces: _Pieces) -> Survey:
    survey = Survey(pieces())
    ceiling = survey.outlier_ceiling()
    return Survey(pieces(), ceiling) if survey.peak > ceiling else survey


def _open_file(path: Path, start: float, end: float) -> Recording:
    pieces = _FilePieces(path, start, end)
    survey = _survey(pieces)
    damage = pieces.first_pass.damage.messages(start, end)
    if survey.seconds == 0:
        place = f" from {start:g} s on" if start else ""
        raise ValueError(": ".join([f"{path} has no samples{place}", *damage[:1]]))
    if (seconds := survey.first_not_finite) is not None:
        damage.append(
            f"a sample is NaN or infinite, at {seconds:.3f} s, and all such are taken for silence"
        )
    said = tuple(damage), tuple(pieces.first_pass.notes)
    return Recording(
        path, survey.rate, survey.seconds, *said, survey.powers(), pieces, survey.mix()
    )


def _open_samples(samples: Any, sampling_rate: Any, start: float, end: float) -> Recording:
    channels, rate = channels_of(samples), checked_rate(sampling_rate)
    channels = channels[:, round(start * rate) : round(min(end * rate, channels.shape[1]))]
    if channels.size == 0:
        raise ValueError(f"the audio has no samples from {start:g} s on")
    pieces = functools.partial(split_channels, channels, rate)
    survey = _survey(pieces)
    if (seconds := survey.first_not_finite) is not None:
        raise ValueError(f"the audio has a sample that is NaN or infinite, at {seconds:.3f} s")
    return Recording(None, rate, survey.seconds, (), (), survey.powers(), pieces, survey.mix())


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
    """Returns the recording, if it is long enough to give each of so many words a time."""
    if recording.milliseconds < words:
        name = recording.path or "the recording"
        raise ValueError(f"{name} is too short: it has less than a millisecond for each word")
    return recording


def check_recording(path: Path, words: int) -> None:
    """Refuses a file that has no audio, or too little for the words. It reads only the start."""
    if not any(1000 * piece.end > words for piece in _decoding(path).pieces()):
        check_length(open_recording(path), words)


def read_samples(
    path: str | os.PathLike[str], rate: int, offset: float = 0, duration: float | None = None
) -> Samples:
    """A stretch of a file as one channel at `rate`. Damage within it is a ValueError."""
    recording = open_recording(path, None, offset, duration)
    if recording.damage:
        raise ValueError(f"{path}: {recording.damage[0]}")
    return np.concatenate([np.empty(0, np.float32), *recording.blocks(rate)])
