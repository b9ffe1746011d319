"""Reads a file whose timestamps FFmpeg makes up from a count of the frames that it finds.

Those timestamps are too early after a hole, so the hole's length is estimated from its bytes. This
concerns AVI without a usable index, MP3 and the like inside WAV, and bare streams such as DTS.
"""

from typing import Any

from transduct.speech._audio.container import format_of
from transduct.speech._audio.mp3_frames import MP3_FRAME_BYTES
from transduct.speech._audio.raw_part import after_tags, holds_audio
from transduct.speech._audio.timed_part import TimedPart

MOST_FRAME_BYTES = 2**15  # A longer packet is a frame that FFmpeg has joined to unreadable bytes.
_LAST_FRAMES_SECONDS = 0.15  # Up to this much may be left undecoded at the end of a whole file.
_SEARCHED_CODECS = ("mp2", "mp3", "ac3", "eac3", "dts", "aac_latm", "mlp", "truehd")
# In these formats frames follow one another with nothing between, and FFmpeg searches for each.
_UNTIMED_CODECS = dict.fromkeys(("wav", "w64", "dts", "loas", "mlp", "truehd"), _SEARCHED_CODECS)
_MISCOUNTED_IN_AVI = ("dts", "eac3", "vorbis")  # FFmpeg may count each frame of these as hundreds.


def lacks_timestamps(container: Any, stream: Any) -> bool:
    """Whether the codec, in this format, has no timestamps that can be trusted."""
    codec, name = stream.codec_context.codec.canonical_name, format_of(container)
    return codec in (_MISCOUNTED_IN_AVI if name == "avi" else _UNTIMED_CODECS.get(name, ()))


class CountedPart(TimedPart):
    """An AVI file's holes come from its framing. Other holes are the bytes between good frames."""

    _needs_timestamps = False
    # The byte after the last good frame, and that after the last frame that decoded. 0 is none.
    _good_end = _decoded_end = 0
    # Up to four different sizes of good frames. One to three mean a constant bit rate.
    _sizes: frozenset[int] = frozenset()

    def _inspect(self, packet: Any) -> bool:
        """Whether to decode the packet. The base class also counts the holes that precede it.

        With an index, FFmpeg may read the video far ahead, and so meet a hole too early. The base
        class is then shown only the packets of our own track.
        """
        is_own = packet.stream_index == self.stream.index
        return (is_own or self._framing.lacks_index) and super()._inspect(packet)

    def _go_back(self, position: int) -> None:
        super()._go_back(position)
        self._read_to = self._decoded_end = position  # A true frame or a tag ends here.

    def _decode(self, codec: Any, packet: Any) -> list[Any]:
        """Noise may decode too, so a frame is good only if it follows another that decoded."""
        if packet is None or self._format == "avi":
            if packet and self._packets > 1 and lacks_timestamps(self._container, self.stream):
                packet.pts = packet.dts = None  # Only the first timestamp, a late start, is right.
            return super()._decode(codec, packet)
        position = self._start + packet.pos
        self._good_end = self._good_end or after_tags(self._path, position)
        # No frame's header is all zeros.
        is_frame = packet.size <= MOST_FRAME_BYTES and any(bytes(packet)[:4])
        if not (frames := super()._decode(codec, packet) if is_frame else []):
            return []
        follows, self._decoded_end = position == self._decoded_end, position + packet.size
        if self._sizes and not follows:
            return []
        lost, self._good_end = position - self._good_end, self._decoded_end
        # Before the first good frame, up to one frame's bytes are not taken for a hole.
        self._lost_bytes += lost if lost > (0 if self._sizes else MP3_FRAME_BYTES) else 0
        self._good_bytes += packet.size
        self._sizes |= {packet.size} if len(self._sizes) < 4 else set()
        return frames

    def _gap_before(self, frame: Any, packet: Any) -> float:
        """Newly lost bytes become a gap, and the later timestamps are shifted to follow it."""
        if self._lost_bytes == self._estimated_bytes:
            return super()._gap_before(frame, packet)
        gap = self._estimate_hole(1 / frame.sample_rate)
        self._shift = self.seconds + gap - (frame.time or 0)
        return gap

    def _check_end(self) -> None:
        """The part is cut short if the bytes after its last good frame seem to have held audio."""
        first, stop = self._good_end, self._start + self._read_to
        seconds = (stop - first) * (self.seconds - self._first_second) / max(self._read_to, 1)
        is_long = bool(self._sizes) and seconds > _LAST_FRAMES_SECONDS
        # FFmpeg may have joined the last frame to the tag or the padding that follows it.
        firsts = first, first + max(self._sizes, default=0)
        # Zeros count as lost audio, and not as padding, if the header says that audio is missing.
        zeros_count = self._framing.states_length and self._missing_seconds() > 0
        if is_long and all(holds_audio(self._path, x, stop, zeros_count) for x in firsts):
            self._damage.cut(self.seconds, None)
        else:
            self._shift = self._first_second  # The header's length includes the holes.
            super()._check_end()

    def _missing_seconds(self) -> float:
        """The length that the header states, less the length that has been read so far."""
        stated = (self.stream.frames or self.stream.duration or 0) * self.stream.time_base
        return float(stated) - (self.seconds - self._first_second)

    def _seconds_per_lost_byte(self) -> float:
        missing = self._missing_seconds()
        # At a constant bit rate, the bytes give the length more exactly than the header does.
        if self._framing.states_length and missing >= 0 and not 0 < len(self._sizes) < 4:
            return missing / self._lost_bytes
        self._good_bytes = self._good_bytes or max(self._read_to - self._lost_bytes, 1)  # For AVI.
        return super()._seconds_per_lost_byte()
