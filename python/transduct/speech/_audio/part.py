"""Decodes one part of a file, going on after whatever can't be read."""

import abc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from transduct.speech._audio.container import READ_ERRORS, choose_stream, format_of, open_container
from transduct.speech._audio.damage import Damage
from transduct.speech._audio.framing import inspect_framing
from transduct.speech._audio.mp3_frames import FrameFinder

_MOST_RETRIES = 100  # After a failure, most of FFmpeg's readers look for the next packet.
# These decoders check a frame's checksum only if they are asked to.
_CODECS_WITH_CHECKSUMS = ("flac", "wavpack", "tta", "ac3", "eac3")
# The decoder for the other order of bytes or bits. FFmpeg reads a RIFX file as if it were RIFF.
_REVERSED = {f"pcm_{x}le": f"pcm_{x}be" for x in ("s16", "s24", "s32", "f32", "f64")}
_REVERSED |= {"g726": "g726le"}
# FFmpeg's options for reading these formats as a `RawPart`.
RAW_OPTIONS = {
    # FFmpeg's parser would give positions that leave out the bytes that were skipped.
    "aac": {"fflags": "+noparse+nofillin"},
    # If FFmpeg looked ahead into a joined file, it would give the first frame that file's rate.
    "mp3": {"analyzeduration": "1"},
}
_PLAIN_MP3_FORMATS = ("mp3", "wav", "w64")  # Nothing lies between their frames.
_AMR_PAUSE_BYTES, _AMR_FRAMES_PER_SECOND = 6, 50  # No frame of a pause has more bytes.


def _is_amr_pause(codec: Any, packet: Any) -> bool:
    """While nobody speaks, a phone writes frames of types 8 and up, which FFmpeg can't decode."""
    return codec.name in ("amrnb", "amrwb") and bytes(packet)[0] >> 3 & 15 >= 8


def _silent_frame(codec: Any, packet: Any) -> Any:
    zeros = np.zeros((1, codec.sample_rate // _AMR_FRAMES_PER_SECOND), np.float32)
    frame = av.AudioFrame.from_ndarray(zeros, "fltp", "mono")
    frame.sample_rate, frame.pts, frame.time_base = codec.sample_rate, packet.pts, packet.time_base
    return frame


class Part(abc.ABC):
    """A file, or one of several that were concatenated.

    The part begins at the byte `start` of the file, and `seconds` into the recording. A subclass
    finds the holes, where audio is missing. `TimedPart` takes their lengths from the timestamps.
    `RawPart` and `CountedPart` have none to trust, so they count the good and the lost bytes, and
    call `_estimate_hole`.
    """

    _needs_timestamps = False

    def __init__(
        self, path: Path, start: int, container: Any, seconds: float, damage: Damage
    ) -> None:
        self.seconds = seconds  # The time in the recording at which the next frame begins.
        self.next_part: int | None = None  # The byte where an appended file begins, once found.
        self.padding = 0.0  # Seconds that the encoder added at the end, once they are known.
        self.stream = choose_stream(path, container)
        self._path, self._start, self._container = path, start, container
        self._format = format_of(container)
        self._framing = inspect_framing(path, start)
        self._first_second = seconds
        self._damage = damage
        self._failures = 0  # How many reads and decodes have failed since the last good frame.
        self._good_bytes = self._lost_bytes = 0  # The bytes so far in good frames, and in holes.
        self._estimated_bytes = 0  # The lost bytes that silence already stands in for.
        self._byte_seconds: float | None = None  # The audio in a lost byte. None until measured.
        is_mp3 = self.stream.codec_context.codec.canonical_name == "mp3"
        # Going back to a frame takes a seek, after which FFmpeg's timestamps start again from 0.
        may_go_back = self._format in _PLAIN_MP3_FORMATS and not (start or self._needs_timestamps)
        self._finder = FrameFinder(path) if is_mp3 and may_go_back else None
        self._has_gone_back = False

    def frames(self) -> Iterator[tuple[float, Any]]:
        """Each decoded frame, with the seconds of silence that come before it."""
        codec = self._decoder()
        for packet in self._own_packets():
            for frame in self._decode(codec, packet):
                gap = self._gap_before(frame, packet)
                self._failures = 0
                self.seconds += gap
                yield gap, frame
                self.seconds += frame.samples / frame.sample_rate
        self._check_end()

    def _decoder(self) -> Any:
        own = self.stream.codec_context
        if own.name in _CODECS_WITH_CHECKSUMS:
            own.options = {"err_detect": "crccheck+explode"}
        if own.name not in _REVERSED or not self._framing.is_reversed:
            return own
        other: Any = av.CodecContext.create(_REVERSED[own.name], "r")
        other.sample_rate, other.layout = own.sample_rate, own.layout
        other.options = {"bits_per_coded_sample": "4"} if own.name == "g726" else {}
        return other

    def _decode(self, codec: Any, packet: Any) -> list[Any]:
        if packet is not None and packet.size <= _AMR_PAUSE_BYTES and _is_amr_pause(codec, packet):
            return [_silent_frame(codec, packet)]
        if packet is not None and self._has_gone_back:
            packet = av.Packet(bytes(packet))  # Else the encoder's delay would be cut off again.
        try:
            return [x for x in codec.decode(packet) if x.samples and x.sample_rate]
        except av.FFmpegError:
            self._failures += 1
            return []

    def _own_packets(self) -> Iterator[Any]:
        """The packets to decode, and then None, which drains the decoder."""
        for packet in self._all_packets():
            is_wanted = self._inspect(packet)
            if self.next_part is not None:
                break
            finder = self._finder if packet.stream_index == self.stream.index else None
            if finder and (position := finder.place_to_resume(packet)):
                self._go_back(position)
            elif is_wanted:
                yield packet
        yield None

    def _go_back(self, position: int) -> None:
        """Makes the next packet begin at this byte, which lies after the last one's start."""
        self._container.seek(position, unsupported_byte_offset=True)
        self._has_gone_back = True

    def _all_packets(self) -> Iterator[Any]:
        retries = 0
        while retries < _MOST_RETRIES:
            try:
                for packet in self._container.demux():
                    if packet.size:
                        retries = 0
                        yield packet
                return
            except IndexError:  # PyAV raises this error at the end, if a track began midway.
                return
            except READ_ERRORS:
                retries += 1
                self._failures += retries == 1  # Failed reads in a row count once.

    def _estimate_hole(self, step: float) -> float:
        """Notes the newly lost bytes as a hole, and gives its length in whole `step`s of seconds.

        `step` is the length of a frame or of a sample. At the first hole, a second reader goes
        through the whole part to measure how many seconds a lost byte stands for.
        """
        if self._byte_seconds is None:
            options = RAW_OPTIONS.get(self._format, self._framing.options)
            with open_container(
                self._path, self._start, options, self._framing.may_seek
            ) as container:
                whole = type(self)(self._path, self._start, container, 0, Damage())
                whole._byte_seconds = 0  # This keeps the second reader from starting a third.
                for _ in whole.frames():
                    pass
                self._byte_seconds = whole._seconds_per_lost_byte()
        before, self._estimated_bytes = self._estimated_bytes, self._lost_bytes
        if not self._byte_seconds:  # Every frame is there, and the bytes were only in the way.
            return 0
        steps = self._byte_seconds / step
        # The running totals are rounded, so that rounding errors do not add up from hole to hole.
        gap = step * max(round(steps * self._lost_bytes) - round(steps * before), 1)
        self._damage.hole(self.seconds, self.seconds + gap, is_estimate=True)
        return gap

    def _seconds_per_lost_byte(self) -> float:
        """Assumes that a lost byte held as much audio as the mean good byte.

        It is called on the second reader, once that has read the whole part. A subclass may use
        the length that the header states instead, and returns 0 if no audio is missing.
        """
        return self.seconds / self._good_bytes

    @abc.abstractmethod
    def _inspect(self, packet: Any) -> bool:
        """Sees each packet of every stream, says whether to decode it, and may set `next_part`."""

    @abc.abstractmethod
    def _gap_before(self, frame: Any, packet: Any) -> float:
        """The seconds that are missing before a frame. Damage among them is noted."""

    @abc.abstractmethod
    def _check_end(self) -> None:
        """Notes audio that is missing at the end, and may set `next_part`."""
