"""A file's audio as buffers on one time line, with silence where there is none."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from transduct.speech._audio.buffers import BUFFER_VALUES, MOST_RATE, Buffer, as_floats
from transduct.speech._audio.container import READ_ERRORS, choose_stream, format_of, open_container
from transduct.speech._audio.counted_part import MOST_FRAME_BYTES, CountedPart, lacks_timestamps
from transduct.speech._audio.damage import Damage
from transduct.speech._audio.framing import inspect_framing
from transduct.speech._audio.mp3_frames import ID3V1_BYTES
from transduct.speech._audio.part import RAW_OPTIONS, Part
from transduct.speech._audio.raw_part import RAW_FORMATS, RawPart, find_join
from transduct.speech._audio.timed_part import TimedPart

_MOST_SILENCE_SECONDS = 24 * 3600  # The limit on all the gaps in one part's timestamps together.
_LEAST_SEEK_SECONDS = 20  # A stretch that begins sooner is decoded from the start.
# An index or a fixed size of samples gives the place of any time in these formats.
_INDEXED_FORMATS = ("mov", "wav", "w64", "aiff", "au", "caf", "nistsphere")
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


@functools.lru_cache(maxsize=4096)
def _seekable_seconds(path: Path, size: int, modified: int) -> float:
    """The second up to which a seek lands at the right time: 0 for never, and inf for always.

    A seek goes wrong in files that were concatenated, and after a hole if FFmpeg counts frames for
    its timestamps. Unless the format has an index, this function reads the packets once, without
    decoding them. `size` and `modified` serve only as the key of the cache.
    """
    framing = inspect_framing(path, 0)
    if framing.next_part is not None or framing.holes or not framing.may_seek:
        return 0
    with open_container(path, 0, framing.options) as container:
        stream, name = choose_stream(path, container), format_of(container)
        is_bare = name in RAW_FORMATS or lacks_timestamps(container, stream)
        if name in _INDEXED_FORMATS and not is_bare:
            return math.inf
        if is_bare and name in ("ac3", "eac3", "avi"):  # Their timestamps drift, or leap ahead.
            return 0
        # These are the last timestamp, the byte after the last packet, and a frame's first byte.
        latest, packed, sync = -math.inf, 0, b""
        try:
            for packet in container.demux(stream):
                if packet.dts is None:
                    continue
                if packet.dts < latest:
                    return 0
                latest, packed = packet.dts, max(packed, packet.pos or 0) + packet.size
                content = bytes(packet) if is_bare else b""
                sync = sync or content[:1]  # Every good frame begins with the same byte.
                is_frame = content.startswith(sync) and len(content) <= MOST_FRAME_BYTES
                # Damage or another file begins here. Seeking is safe up to a second before it.
                if not is_frame or find_join(content) is not None:
                    return float(latest * stream.time_base) - 1
        except (*READ_ERRORS, IndexError):  # PyAV raises IndexError if a track began midway.
            return 0
        # If more is left over than an ID3v1 tag, FFmpeg has skipped a hole.
        return 0 if name == "aac" and size - packed > ID3V1_BYTES else math.inf


class Decoding:
    """One pass over a file, which notes its damage on the way."""

    def __init__(self, path: Path) -> None:
        self.damage = Damage()
        # Warnings that are not about damage.
        self.notes: list[str] = []
        self._path = path

    def buffers(self, start: float = 0, end: float = math.inf) -> Iterator[Buffer]:
        """The audio between two times, in seconds."""
        status = self._path.stat()
        buffers = self._from(None)
        if start > _LEAST_SEEK_SECONDS and end <= _seekable_seconds(
            self._path.absolute(), status.st_size, status.st_mtime_ns
        ):
            buffers = self._after_seek(start)
        for buffer in buffers:
            first = max(round(start * buffer.rate) - round(buffer.start * buffer.rate), 0)
            stop = round((min(end, buffer.end) - buffer.start) * buffer.rate)
            if first < stop:
                kept = buffer.channels[:, first:stop]
                yield buffer._replace(channels=kept, start=buffer.start + first / buffer.rate)
            if (end - buffer.end) * buffer.rate < 0.5:
                return

    def _after_seek(self, start: float) -> Iterator[Buffer]:
        """The buffers from `start` on, or from 0 if the seek fails or lands too late."""
        buffers, landing = self._from(start), None
        with contextlib.suppress(*READ_ERRORS):
            landing = next((buffer for buffer in buffers if buffer.end > start), None)
        if landing is None or landing.start > start:
            self.damage = Damage()
            buffers = self._from(None)
        else:
            yield landing
        yield from buffers

    @contextlib.contextmanager
    def _open_part(self, start: int, seconds: float, seek_to: float | None) -> Iterator[Part]:
        """Opens the part that begins at the byte `start`, and `seconds` into the recording."""
        path = self._path
        with contextlib.ExitStack() as stack:
            framing = inspect_framing(path, start)
            container = stack.enter_context(
                open_container(path, start, framing.options, framing.may_seek)
            )
            stream, name = choose_stream(path, container), format_of(container)
            length = (container.duration or 0) / av.time_base
            if name in _INDEXED_FORMATS and (seek_to or 0) > length:
                seek_to = None  # That time is past this part, so at best in an appended file.
            if name in RAW_FORMATS and seek_to is None:
                if name in RAW_OPTIONS:
                    container = stack.enter_context(open_container(path, start, RAW_OPTIONS[name]))
                part: Part = RawPart(path, start, container, seconds, self.damage)
            elif seek_to is None and (framing.lacks_index or lacks_timestamps(container, stream)):
                part = CountedPart(path, start, container, seconds, self.damage)
            else:
                part = TimedPart(path, start, container, seconds, self.damage, seek_to)
            tracks = list(container.streams.audio)
            if len(tracks) > 1 and start == 0:
                number = tracks.index(stream) + 1
                self.notes = [f"it has {len(tracks)} audio tracks, and only track {number} is read"]
            yield part

    def _from(self, seek_to: float | None) -> Iterator[Buffer]:
        """The buffers of every part of the file, after a seek if `seek_to` is given."""
        start: int | None = 0  # The byte at which the next part begins.
        seconds = 0.0
        while start is not None:
            with contextlib.ExitStack() as stack:
                try:
                    part = stack.enter_context(self._open_part(start, seconds, seek_to))
                except ValueError:
                    if start == 0:
                        raise
                    self.damage.unread_part(seconds)
                    return
                yield from self._gather(part)
            start, seconds, seek_to = part.next_part, part.seconds, None

    def _gather(self, part: Part) -> Iterator[Buffer]:
        """Joins the frames that follow one another, and are of one kind, into buffers."""
        codec = part.stream.codec_context.codec
        # A codec that has both modes counts as lossy, except WavPack.
        is_lossless = codec.lossless and (not codec.lossy or codec.name == "wavpack")
        queue = _FrameQueue(is_lossless)
        silent = 0.0
        for gap, frame in part.frames():
            if not 0 < frame.sample_rate <= MOST_RATE:
                raise ValueError(f"{self._path} has a rate of {frame.sample_rate} Hz")
            if not queue.continues_with(frame, part.seconds):
                yield from queue.take()
            silent += gap
            if silent > _MOST_SILENCE_SECONDS:
                raise ValueError(f"{self._path} has gaps of more than a day in its timestamps")
            if gap:
                count = round(gap * frame.sample_rate)
                # The part's clock follows the gap as rounded to whole samples.
                part.seconds += count / frame.sample_rate - gap
                yield from _silence(count, frame.sample_rate, part.seconds)
            queue.add(frame, part.seconds)
        for last in queue.take():
            kept = max(last.channels.shape[1] - round(part.padding * last.rate), 1)
            yield last._replace(channels=last.channels[:, :kept])
            part.seconds = last.start + kept / last.rate


def _silence(count: int, rate: int, end: float) -> Iterator[Buffer]:
    """Buffers of `count` zeros in all, which stop at the second `end`."""
    for left in range(count, 0, -BUFFER_VALUES):
        yield Buffer(np.zeros((1, min(left, BUFFER_VALUES)), np.float32), rate, end - left / rate)


class _FrameQueue:
    """Holds frames until they fill a buffer, since NumPy is slow on many small arrays."""

    def __init__(self, is_lossless: bool) -> None:
        self._is_lossless = is_lossless
        self._fifo: Any = None
        self._kind: tuple[int, str, str] = (0, "", "")  # The rate, sample format and layout.
        self._start = 0.0
        self._room = 0  # The samples of each channel that fill a buffer.

    def continues_with(self, frame: Any, start: float) -> bool:
        if self._fifo is None or self._fifo.samples >= self._room:
            return False
        is_next = abs((start - self._start) * frame.sample_rate - self._fifo.samples) < 0.5
        return is_next and self._kind == (frame.sample_rate, frame.format.name, frame.layout.name)

    def add(self, frame: Any, start: float) -> None:
        if self._fifo is None:
            self._fifo, self._start = av.AudioFifo(), start
            self._kind = frame.sample_rate, frame.format.name, frame.layout.name
            self._room = BUFFER_VALUES // frame.layout.nb_channels
        # PyAV's queue would refuse timestamps that do not follow one another.
        frame.pts = None
        self._fifo.write(frame)

    def take(self) -> Iterator[Buffer]:
        """Empties the queue into one buffer. An empty queue gives none."""
        if self._fifo is None:
            return
        frame, self._fifo = self._fifo.read(), None
        count, dtype = frame.layout.nb_channels, _DTYPES[frame.format.packed.name]
        if frame.format.is_planar:
            values = np.stack([np.frombuffer(x, dtype, frame.samples) for x in frame.planes])
        else:
            values = np.frombuffer(frame.planes[0], dtype, count * frame.samples)
            values = values.reshape(-1, count).T
        is_high_resolution = self._is_lossless and values.itemsize > 2
        yield Buffer(as_floats(values), frame.sample_rate, self._start, is_high_resolution)
