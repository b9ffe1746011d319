"""Reads a container whose packets have timestamps, such as MP4, Matroska, Ogg, FLAC or WAV.

Time 0 is where the first of its tracks begins, as in a player. A gap in the timestamps becomes
silence. It is damage only if something failed or bytes were skipped there, since a recorder may
also pause, or send nothing while nobody speaks. Only in FLAC is every gap damage, and in AVI every
gap after the start.
"""

import math
from pathlib import Path
from typing import Any

import av

from transduct.speech._audio.container import read_bytes
from transduct.speech._audio.damage import Damage
from transduct.speech._audio.part import Part
from transduct.speech._audio.raw_part import SEARCH_BYTES, holds_audio

_JITTER_SECONDS = 0.05  # Timestamps may be off by this much where nothing is missing.
_ROUNDING_SECONDS = 0.0015  # Matroska and FLV round timestamps to milliseconds.
# If timestamps step back by the first of these, or ahead by the second, they have started anew, as
# where two files were joined.
_RESTART_SECONDS = 0.5
_LONGEST_GAP_SECONDS = 3 * 3600
# The most bytes that lie between two packets of a healthy file, where there is such a limit.
# FLAC's -1 makes every gap count as lost.
_OVERHEAD_BYTES = {"flac": -1, "matroska": 256, "flv": 256, "mpeg": 8192, "asf": 16384}
# In these formats, skipped bytes also show damage if they could hold half of a long gap.
_PADDED_FORMATS = ("asf", "mpeg", "mpegts", "nut", "rm", "wtv")
_LONG_GAP_SECONDS, _RECENT_SECONDS = 0.5, 2  # A gap is recent for this long after its end.
# The formats whose headers state a length, of the track or of the longest track, and to within how
# many seconds.
_TRACK_PRECISION = dict.fromkeys(("flac", "aiff", "au", "wv", "nistsphere", "ape", "tta"), 0.01)
_TRACK_PRECISION |= {"mov": 0.1, "avi": 0.2}
_FILE_PRECISION = {"matroska": 0.15, "flv": 0.3, "asf": 0.5}
_OTHER_PRECISION = 3  # Of the length that FFmpeg reads or estimates for any other format.
# FFmpeg stops at the end of a file in these formats. A file that was appended to it is found by
# these bytes of its header, which both files share.
_SIGNATURES = {"mov": slice(4, 12), "flv": slice(0, 9), "wv": slice(0, 4)}
_SIGNATURES |= dict.fromkeys(("w64", "voc", "asf"), slice(0, 16))
_SIGNATURES |= dict.fromkeys(("wav", "aiff", "avi"), slice(8, 16))
# FFmpeg marks only the first packet of a damaged block, so this many more are suspect.
_CORRUPT_REACH = 32
_PREROLL_SECONDS = 2  # A decoder has its full state this long after a seek.
_VORBIS_STEP = 64  # Vorbis frames differ in length, but are multiples of this many samples.


class TimedPart(Part):
    """With `seek_to`, the part reads its first frame and then jumps to just before that second."""

    _needs_timestamps = True

    def __init__(
        self,
        path: Path,
        start: int,
        container: Any,
        seconds: float,
        damage: Damage,
        seek_to: float | None = None,
    ) -> None:
        super().__init__(path, start, container, seconds, damage)
        self._holes = sorted(self._framing.holes, reverse=True)  # The holes that are still to come.
        self._last_hole = range(0)  # The bytes of the latest hole.
        self._seek_to = seek_to
        # Between a seek and the next frame, this is the time at which an earlier frame ended.
        self._grid_origin: float | None = None
        # The seconds to add to a timestamp for the recording's time. None until the first frame.
        self._shift: float | None = None
        self._read_to = 0  # The byte after the last packet, counted from the part's start.
        self._skipped = 0  # The most bytes between two packets, since the last good frame.
        self._reached = 0.0  # The latest end of any track. 0 in `_TRACK_PRECISION`'s formats.
        self._packets = 0
        self._corrupt_until = 0  # The packets up to this number may be from a damaged block.
        self._has_hole = False
        # The length and the start of gaps that seemed healthy.
        self._longest_pause = self._last_pause = (0.0, 0.0)
        self._page_after_hole: int | None = None  # The position of the Ogg page in `_held`.
        self._held: list[Any] = []  # The frames of the first Ogg page after a hole.

    def _inspect(self, packet: Any) -> bool:
        position = packet.pos
        if position is not None:
            if position >= (self._framing.next_part or math.inf):
                self.next_part = self._find_next_part()
                return False
            while self._holes and self._holes[-1] <= position:
                first = self._holes.pop()
                self._last_hole = range(first, first + self._framing.holes[first])
                self._lost_bytes += len(self._last_hole)
                if self._format == "ogg":
                    self._failures, self._page_after_hole = self._failures + 1, position
            if self._read_to:
                self._skipped = max(self._skipped, position - self._read_to)
        self._read_to = max(self._read_to, position or 0) + packet.size
        if packet.pts is not None and self._format not in _TRACK_PRECISION:
            end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
            self._reached = max(self._reached, end)
        if packet.stream_index != self.stream.index:
            return False
        self._packets += 1
        # The seek waits for the first frame, which sets the shift.
        if self._seek_to is not None and self._shift is not None:
            self._seek(self._seek_to - _PREROLL_SECONDS - self._shift)
            return False
        if (position or 0) in self._last_hole:  # An AVI file's index has led into a hole.
            self._failures += 1
            return False
        if packet.is_corrupt:
            self._corrupt_until = self._packets + _CORRUPT_REACH
        return True

    def _decode(self, codec: Any, packet: Any) -> list[Any]:
        """FFmpeg times an Ogg page by the page before it, which is wrong after a hole.

        So that page's frames wait for the next page, and are timed backwards from it.
        """
        frames = super()._decode(codec, packet)
        if self._page_after_hole is None:
            return frames
        if packet is not None and (packet.pos == self._page_after_hole or not frames):
            self._held += frames
            return []
        stream, held = self.stream, self._held
        end = frames[0].pts if frames else (stream.start_time or 0) + (stream.duration or 0)
        for frame in reversed(held):
            frame.pts = end = end and end - frame.samples
        self._page_after_hole, self._held = None, []
        return held + frames

    def _seek(self, timestamp: float) -> None:
        self._container.seek(round(timestamp * av.time_base))
        self._seek_to, self._grid_origin, self._read_to = None, self.seconds, 0

    def _origin(self, first_time: float) -> float:
        """The timestamp of the part's start, in seconds. `first_time` is the first good frame's.

        It is the earliest start of any track. In FLAC, or if the start was lost, it is 0, unless
        `first_time` is too late for timestamps that count from there.
        """
        if self._format == "flac" or self._lost_bytes or (self._format == "ogg" and self._failures):
            return 0 if first_time < (self._stated_end() or _LONGEST_GAP_SECONDS) else first_time
        tracks = [*self._container.streams.video, *self._container.streams.audio]
        starts = [
            max(float(x.start_time * x.time_base), 0)
            for x in tracks
            if x.start_time is not None
            and (x is not self.stream or self._failures)
            and not x.disposition & av.stream.Disposition.attached_pic
        ]
        return min([first_time, *starts])

    def _gap_before(self, frame: Any, packet: Any) -> float:
        """The gap is the frame's timestamp less the time reached, unless that is only jitter.

        The first frame sets the shift, and the first after a seek sets the time. A gap is a hole
        if there are signs of loss, and otherwise a pause, which later signs may turn into a hole.
        """
        time, skipped, self._skipped = frame.time, self._skipped, 0
        if time is None:
            time = 0 if self._shift is None else self.seconds - self._shift
        is_first = self._shift is None
        if self._shift is None:
            self._shift = self.seconds - self._origin(time)
        if self._grid_origin is not None:
            self.seconds = self._on_grid(time + self._shift, self._grid_origin, frame)
            self._grid_origin = None
            return 0
        gap = float(time + self._shift - self.seconds)
        if not -_RESTART_SECONDS < gap < _LONGEST_GAP_SECONDS:
            self._shift, gap = self._shift - gap, 0
        is_exact = is_first or self._failures or self._format == "flac"
        gap = gap if gap > (_ROUNDING_SECONDS if is_exact else _JITTER_SECONDS) else 0
        # A capture of a broadcast may well begin in the middle of a frame.
        has_failed = self._failures and (not is_first or gap > 2 * _JITTER_SECONDS)
        is_lost = skipped > _OVERHEAD_BYTES.get(self._format, math.inf)
        is_lost |= self._packets < self._corrupt_until
        is_lost |= self._format == "avi" and bool(self._lost_bytes or not is_first)
        if has_failed or (gap and is_lost):
            self._note_hole(gap, self.seconds)
        elif gap:
            self._last_pause = gap, self.seconds
            self._longest_pause = max(self._longest_pause, self._last_pause)
        length, start = self._last_pause
        # ASF gives the first packets after a hole its position, so the bytes are missed only later.
        is_suspect = length > _LONG_GAP_SECONDS and self.seconds - start - length < _RECENT_SECONDS
        could_hold = skipped * (self.seconds - self._first_second) > length * self._read_to / 2
        if is_suspect and could_hold and self._format in _PADDED_FORMATS:
            self._note_hole(length, start)
        return gap

    def _note_hole(self, length: float, start: float) -> None:
        self._damage.hole(start, start + length)
        self._has_hole, self._last_pause = True, (0.0, 0.0)

    def _on_grid(self, seconds: float, origin: float, frame: Any) -> float:
        """Undoes a timestamp's rounding, given that frames follow one another from `origin`."""
        if self.stream.time_base * frame.sample_rate <= 1 and self._format != "mpegts":
            return seconds
        is_vorbis = self.stream.codec_context.name == "vorbis"
        step = (_VORBIS_STEP if is_vorbis else int(frame.samples)) / int(frame.sample_rate)
        nearest = origin + step * round((seconds - origin) / step)
        return nearest if abs(nearest - seconds) < _ROUNDING_SECONDS else seconds

    def _stated_end(self) -> float | None:
        """The timestamp at which the header says that the track, or the longest one, ends."""
        stream = self.stream
        is_miscounted = self._format == "aiff" and (
            self._framing.is_cut is False or not stream.codec_context.name.startswith("pcm")
        )
        is_miscounted |= self._format == "avi" and stream.frames == 2**30  # Written to a pipe.
        if self._format in _TRACK_PRECISION and stream.duration and not is_miscounted:
            start = 0 if self._format == "flac" else stream.start_time or 0
            return float((start + stream.duration) * stream.time_base)
        if self._format == "asf" and stream.duration:  # FFmpeg adds a late start to the file's.
            return float(stream.duration * stream.time_base)
        if self._format in _FILE_PRECISION and self._container.duration:
            return float(self._container.duration / av.time_base)
        return None

    def _is_short(self, stated: float, reached: float) -> bool:
        """Whether the header's length shows that audio is missing. The header may also be wrong."""
        if self._format in _TRACK_PRECISION:
            has_every_packet = 0 < self.stream.frames <= self._packets and not self._failures
            return stated - reached > _TRACK_PRECISION[self._format] and not has_every_packet
        if self._failures or self._framing.is_cut is False:
            return bool(self._failures) or self._has_unread_audio()
        return stated - self._reached > _FILE_PRECISION[self._format]

    def _has_unread_audio(self) -> bool:
        """Whether FFmpeg stopped before the end of the audio, as some readers do at a hole.

        The bytes that are left may be an index. So the header's length must show that something
        is missing too, and they must be enough for half of that. VOC has no index and no length.
        """
        first = self._start + self._read_to
        unread = (self._find_next_part() or self._path.stat().st_size) - first
        seconds = unread * self._reached / max(self._read_to, 1)
        if self._format == "voc":
            return seconds > _JITTER_SECONDS and holds_audio(self._path, first, first + unread)
        stated = self._stated_end() or float(self._container.duration or 0) / av.time_base
        missing = stated - self._reached
        return _FILE_PRECISION.get(self._format, _OTHER_PRECISION) < missing < 2 * seconds

    def _check_end(self) -> None:
        """Finds MP4's padding, decides whether the part is cut short, and looks for the next part.

        The header's length decides if it can be trusted. Otherwise the framing does, and where
        that does not tell, the failures and the unread bytes at the end do.
        """
        framing, stated = self._framing, self._stated_end()
        shift = self._first_second if self._shift is None else self._shift
        if self._format == "mov" and stated is not None:
            excess = self.seconds - shift - stated
            self.padding = excess if 0 < excess < _TRACK_PRECISION["mov"] else 0
        if stated is not None and self.seconds - shift > stated + _RESTART_SECONDS:
            stated = None  # The header was not brought up to date.
        # FFmpeg only guesses the length of an MP4 file in fragments, or of an ASF file that is cut.
        is_guessed = {"mov": not self.stream.frames, "asf": framing.is_cut}.get(self._format)
        if is_guessed and framing.is_cut:
            is_cut = True
        elif stated is not None and self._format != "avi":
            is_cut = self._is_short(stated, self.seconds - shift)
        elif framing.is_cut is None:
            is_cut = bool(self._failures) or self._packets < self._corrupt_until
            is_cut = is_cut or self._has_unread_audio()
        else:  # One failure is a last block that is not full, or the start of the next part.
            is_cut = framing.is_cut or bool(self._holes) or self._failures > 1
            if framing.holes and stated is not None:  # An AVI file's index may be damaged too.
                is_cut = is_cut or self._is_short(stated, self.seconds - shift)
        if is_cut:
            end = None if stated is None or is_guessed else stated + shift
            if share := framing.present_share:
                end = self._first_second + (self.seconds - self._first_second) / share
            self._damage.cut(self.seconds, end)
        elif framing.is_cut and self._longest_pause[0] and not self._has_hole:
            # The file lacks bytes, yet its audio reaches the end. So they were lost in the middle,
            # and what followed them happened to parse.
            self._note_hole(*self._longest_pause)
        if not is_cut or framing.next_part is not None:
            self.next_part = self._find_next_part()

    def _find_next_part(self) -> int | None:
        """The byte of the file at which an appended file begins, or None if none is found."""
        if self._framing.next_part is not None:
            return self._start + self._framing.next_part
        if self._format not in _SIGNATURES or not self._read_to:
            return None
        place, tail = _SIGNATURES[self._format], self._start + self._read_to
        unread = min(self._path.stat().st_size - tail, SEARCH_BYTES)
        signature = read_bytes(self._path, self._start, place.stop)[place]
        found = read_bytes(self._path, tail, max(unread, 0)).find(signature)
        return tail + found - place.start if found >= place.start else None
