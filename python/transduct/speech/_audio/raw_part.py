"""Reads a bare run of frames with no timestamps, such as MP3, ADTS AAC or AC-3.

Bytes between two good frames are a tag, the start of another file, or damage. The length of
damage is estimated from its bytes, and is exact if the bit rate is constant, or if the header
counts the frames and there is only one hole.
"""

import functools
import re
from pathlib import Path
from typing import Any

from transduct.speech._audio.container import read_bytes
from transduct.speech._audio.damage import Damage
from transduct.speech._audio.mp3_frames import MP3_FRAME_BYTES
from transduct.speech._audio.part import Part

# For each format, the bytes of a frame's header that decide the frame's size, or None if FFmpeg
# checks the size itself.
RAW_FORMATS = {"mp3": slice(1, 3), "ac3": slice(4, 5), "eac3": slice(2, 4), "aac": None}

# The header of an ID3v2 tag: its version, its flags, and its size in four bytes of 7 bits.
_ID3 = rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0](?P<size>[\0-\x7f]{4})"
_ID3_TAG = re.compile(_ID3)
# An MP3 encoder begins with a frame of no audio, which holds the number of the other frames.
_COUNT_FRAME = re.compile(
    rb"\xff[\xe2-\xfb].{2,4}\0{7,32}"
    rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(?P<count>....)",
    re.S,
)
# Later in that frame, 12 bits each count the samples added before the audio and after it.
_ENCODER_DELAYS = re.compile(rb"(?:LAME|Lavf|Lavc).{17}(...)", re.S)
_END_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_LEAST_LOST_BYTES = 24  # No frame is smaller.
_FIRST_FRAMES_SECONDS = 0.2  # A frame's length is measured on this much of the start.
SEARCH_BYTES = 2**24  # The most that are read of what follows the audio.


def find_join(content: bytes) -> int | None:
    """Where another file begins, in the bytes of a packet, or None if none does."""
    has_count = b"Xing" in content or b"Info" in content or b"VBRI" in content
    matches = _ID3_TAG.search(content), has_count and _COUNT_FRAME.search(content)
    return min((match.start() for match in matches if match), default=None)


def after_tags(path: Path, position: int) -> int:
    """The first byte from `position` on that is not in an ID3v2 tag."""
    while tag := _ID3_TAG.match(read_bytes(path, position, 10)):
        has_footer = tag[0][5] == 0x10
        position += 10 + 10 * has_footer + functools.reduce(lambda x, y: x << 7 | y, tag["size"])
    return position


def holds_audio(path: Path, first: int, stop: int, zeros_count: bool = False) -> bool:
    """Whether these bytes at the end of a part are more than padding or a tag.

    Zeros are padding, unless `zeros_count` is set.
    """
    rest = read_bytes(path, first, min(max(stop - first, 0), SEARCH_BYTES)).strip(b"\0")
    is_tag = any(tag in rest[:_LEAST_LOST_BYTES] for tag in (b"ID3", *_END_TAGS))
    return not is_tag and (zeros_count or len(rest) >= _LEAST_LOST_BYTES)


class RawPart(Part):
    """A part ends where another file's ID3 tag or frame count appears, or else with the file."""

    def __init__(
        self, path: Path, start: int, container: Any, seconds: float, damage: Damage
    ) -> None:
        super().__init__(path, start, container, seconds, damage)
        self._good_end = after_tags(path, start)  # The byte after the last good frame.
        header = _COUNT_FRAME.search(read_bytes(path, self._good_end, MP3_FRAME_BYTES))
        # The header's count of frames, or 0 if there is no such header.
        self._stated_frames = int.from_bytes(header["count"], "big") if header else 0
        extension = header and _ENCODER_DELAYS.search(header.string, header.end())
        delays = int.from_bytes(extension[1], "big") if extension else 0
        # The encoder added these before the audio and after it.
        self._added_samples = sum(divmod(delays, 2**12))
        self._good_frames = 0
        self._frame_seconds = 0.0
        self._sizes: dict[bytes, int] = {}  # The size of a whole frame, for each header.
        self._ends_inside_frame = False

    def _inspect(self, packet: Any) -> bool:
        if packet.stream_index != self.stream.index:
            return False
        content, position = bytes(packet), self._start + packet.pos
        join = find_join(content)
        if join is not None and position + join > self._start:
            self.next_part = after_tags(self._path, position + join)
            return False
        # A picture in a tag has bytes that look like frames, so a tag that has a size is skipped.
        # An APE tag's 32-byte header has the size at byte 12, and its flags end at byte 23.
        if content.startswith(b"APETAGEX") and content[23:24] >= b"\x80":
            self.next_part = position + 32 + int.from_bytes(content[12:16], "little")
        if (place := RAW_FORMATS[self._format]) is not None and self.next_part is None:
            # A frame of MP3 or of AC-3 begins with these bytes.
            if not content.startswith((b"\xff", b"\x0b\x77")):
                return False
            whole = self._sizes.setdefault(content[place], packet.size)
            self._ends_inside_frame = packet.size < whole
        return True

    def _untagged_bytes(self, stop: int) -> int:
        """How many bytes, from the last good frame to `stop`, are not tags."""
        first = after_tags(self._path, self._good_end)
        is_tag = read_bytes(self._path, first, 16).startswith(_END_TAGS)
        return 0 if is_tag else max(stop - first, 0)

    def _decode(self, codec: Any, packet: Any) -> list[Any]:
        """Packets are counted, since those that hold only the encoder's delay give no frame."""
        failures = self._failures
        frames = super()._decode(codec, packet)
        # The first frame may have been trimmed, and noise in a hole may decode at another rate.
        if frames and self.seconds - self._first_second < _FIRST_FRAMES_SECONDS:
            samples = max(codec.frame_size, frames[0].samples)
            self._frame_seconds = max(self._frame_seconds, samples / frames[0].sample_rate)
        if packet is not None and self._failures == failures:
            position = self._start + packet.pos
            lost = self._untagged_bytes(position) if position > self._good_end else 0
            if not self._good_frames:  # The frame with the count, or part of a frame, comes first.
                lost = lost if lost > MP3_FRAME_BYTES and self._stated_frames else 0
            self._lost_bytes += lost if lost >= _LEAST_LOST_BYTES else 0
            self._good_end = position + packet.size
            self._good_frames += 1
            self._good_bytes += packet.size
        return frames

    def _gap_before(self, frame: Any, packet: Any) -> float:
        is_hole = self._lost_bytes > self._estimated_bytes
        return self._estimate_hole(self._frame_seconds) if is_hole else 0

    def _seconds_per_lost_byte(self) -> float:
        missing = self._stated_frames - self._good_frames
        if missing < 0 or self._ends_inside_frame:
            return super()._seconds_per_lost_byte()
        return missing * self._frame_seconds / self._lost_bytes

    def _check_end(self) -> None:
        """The header's count of frames shows a cut, or else the encoder's padding.

        If there is no count, or it is too low, the bytes after the last good frame decide.
        """
        if not self._good_frames and self.next_part is not None and self._stated_frames:
            return  # Padding came before the frame with the count, where the next part begins.
        size = self._path.stat().st_size
        in_holes = (self._byte_seconds or 0) * self._lost_bytes / (self._frame_seconds or 1)
        missing = self._stated_frames - self._good_frames - in_holes
        if missing > 1.5:  # Some encoders count their own empty frame.
            self._damage.cut(self.seconds, self.seconds + missing * self._frame_seconds)
        elif not self._stated_frames or missing < -1.5:
            lost = self._untagged_bytes(size) if self.next_part is None else 0
            is_padding = not read_bytes(self._path, self._good_end, min(lost, 4096)).strip(b"\0")
            if self._ends_inside_frame or not is_padding:
                self._damage.cut(self.seconds, None)
        elif self._added_samples and self._good_frames:  # FFmpeg trims only a file that is alone.
            added = self._added_samples / self.stream.codec_context.sample_rate
            length = self._stated_frames * self._frame_seconds - added
            self.padding = min(max(self.seconds - self._first_second - length, 0), added)
        if self.next_part is not None:
            rest = read_bytes(self._path, self.next_part, 256)
            if not rest or (len(rest) < 256 and rest.startswith(_END_TAGS)):
                self.next_part = None
