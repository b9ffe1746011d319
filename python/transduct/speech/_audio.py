"""Audio files, read in blocks as one channel at a model's rate."""

import contextlib
import io
import os
import stat
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_BLOCK_SECONDS = 4
_MOST_BLOCK_VALUES = 2**20  # Over all channels.
# A channel whose correlation with the loudest one is lower than this would cancel it in the mean.
_OPPOSITE_PHASE = -0.5
# A file with more than 16 bits is raised to this. With 16, what is that faint is mostly dither.
_LEAST_PEAK = 1e-3
_FINE_SUBTYPES = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")
# So much of a file may follow its audio without a warning: tags, say, or a picture.
_TAG_BYTES = 4096
_TAG_SHARE = 0.01
_STANDARD_ERROR = 2
_NOT_MPEG = 7  # libsndfile's code for a bad .mp3. Its message says that the file does not exist.


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read of a seekable file, which damages the next frames of MP3."""

    def seekable(self) -> bool:
        return False


@dataclass(frozen=True)
class Recording:
    """An audio file that has been read once without error."""

    path: Any
    rate: int
    length: int  # As counted in reading: the header of a compressed file may be wrong.
    channel_weights: NDArray[np.float64]
    damage: tuple[str, ...] = ()
    powers: Samples | None = None
    given: Samples | None = None

    @property
    def duration(self) -> float:
        return self.length / self.rate

    @property
    def milliseconds(self) -> int:
        return 1000 * self.length // self.rate

    def blocks(self, rate: int) -> Iterator[Samples]:
        """The mix of the channels, resampled to `rate`."""
        if self.given is not None:
            yield soxr.resample(self.given, self.rate, rate)
            return
        resampler = soxr.ResampleStream(self.rate, rate, num_channels=1, dtype="float32")
        with io.FileIO(self.path) as raw, _open(self.path, raw) as file:
            for block in _read(self.path, file):
                mixed = (block * self.channel_weights).sum(1).astype(np.float32)
                yield mixed if rate == self.rate else resampler.resample_chunk(mixed)
        if rate != self.rate:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


@contextlib.contextmanager
def _calling_libsndfile(path: Path) -> Iterator[None]:
    """Names the file in an error, and hides the notes that the MP3 decoder prints."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(_STANDARD_ERROR), "wb") as saved:
        try:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
        except soundfile.LibsndfileError as error:
            cause = "Format not recognised." if error.code == _NOT_MPEG else error.error_string
            raise ValueError(f"{path} can't be read as audio: {cause}") from error
        except TypeError as error:  # soundfile wants the rate of a .raw file.
            raise ValueError(f"{path} can't be read as audio: it has no header") from error
        finally:
            os.dup2(saved.fileno(), _STANDARD_ERROR)


def _open(path: Path, raw: io.FileIO) -> _SequentialFile:
    """Through `raw` if it can, whose position then shows how far libsndfile has read."""
    with _calling_libsndfile(path):
        try:
            return _SequentialFile(os.dup(raw.fileno()))
        except soundfile.LibsndfileError:  # Formats such as .gsm are known only by their suffix.
            raw.seek(0, os.SEEK_END)
            return _SequentialFile(os.fsencode(path))


def _read(path: Path, file: _SequentialFile) -> Iterator[NDArray[np.float64]]:
    """Blocks of `[samples, channels]`."""
    size = min(_BLOCK_SECONDS * file.samplerate, _MOST_BLOCK_VALUES // file.channels)
    while True:
        with _calling_libsndfile(path):
            block = file.read(size, "float64", always_2d=True)
        if len(block) == 0:
            return
        yield block


def _warn_of_unread_bytes(raw: io.FileIO, seconds: float) -> None:
    """libsndfile stops, with no error, at the length that it finds or guesses at a file's start.

    That is too soon for files that were concatenated, and for a variable-rate MP3 with no header.
    """
    size = os.fstat(raw.fileno()).st_size
    unread = size - raw.tell()
    if unread > max(_TAG_BYTES, _TAG_SHARE * size):
        warnings.warn(
            f"soundfile stops after {seconds:.1f} s, with {unread / size:.0%} of the file unread: "
            "if the recording is longer, convert it to FLAC or WAV with a program such as ffmpeg",
            stacklevel=1,
        )


def _channel_signs(covariance: NDArray[np.float64]) -> Any:
    """-1 for each channel that is in opposite phase to the loudest, and 1 for the others."""
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 0))
    loudest = deviations.argmax()
    is_opposite = covariance[loudest] < _OPPOSITE_PHASE * deviations[loudest] * deviations
    return np.where(is_opposite, -1.0, 1.0)


def _gain(peak: float, subtype: str) -> float:
    """Floats may be on the scale of integers, and wide integers may hold 16-bit values."""
    if peak > 1:
        return 1 / peak
    if 0 < peak < _LEAST_PEAK and subtype in _FINE_SUBTYPES:
        return _LEAST_PEAK / peak
    return 1.0


def _open_file(path: Path) -> Recording:
    """Read the whole file, so that whatever is wrong with it shows before a model is loaded."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is a folder, a pipe or a device, but audio must be a file")
    length, peak = 0, 0.0
    sums: Any = 0.0
    products: Any = 0.0
    with io.FileIO(os.fspath(path)) as raw, _open(path, raw) as file:
        rate, subtype = file.samplerate, file.subtype
        for block in _read(path, file):
            is_finite = np.isfinite(block).all(1)
            if not is_finite.all():
                seconds = (length + is_finite.argmin()) / rate
                raise ValueError(f"{path} has a sample that is NaN or infinite, at {seconds:.3f} s")
            length += len(block)
            peak = max(peak, np.abs(block).max())
            sums += block.sum(0)
            products += block.T @ block
        if length == 0:
            raise ValueError(f"{path} has no samples")
        _warn_of_unread_bytes(raw, length / rate)
    signs = _channel_signs(products - np.outer(sums, sums) / length)
    return Recording(path, rate, length, signs / len(signs) * _gain(peak, subtype))


def open_recording(
    source: Any, sampling_rate: int | None = None, offset: float = 0, duration: float | None = None
) -> Recording:
    """A file, or samples with their rate."""
    if isinstance(source, Recording):
        return source
    if isinstance(source, str | os.PathLike):
        whole = _open_file(Path(source))
        if not offset and duration is None:
            return whole
        path, rate, samples = whole.path, whole.rate, np.concatenate([*whole.blocks(whole.rate)])
    elif sampling_rate is None:
        raise ValueError("samples need their sampling_rate")
    else:
        path, rate, samples = None, sampling_rate, np.asarray(source, np.float32)
    samples = samples[round(offset * rate) :][
        : None if duration is None else round(duration * rate)
    ]
    return Recording(path, rate, len(samples), np.ones(1), given=samples)


def read_samples(path: Any, rate: int, offset: float = 0, duration: float | None = None) -> Samples:
    """A stretch of a file, as one channel at `rate`."""
    return np.concatenate([*open_recording(path, None, offset, duration).blocks(rate)])
