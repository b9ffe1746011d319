"""Where a recording pauses, and so where it can be cut between two words. Times are seconds."""

import bisect
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transduct.speech._recognition.survey import Survey
from transduct.speech._runs import around, runs, widened
from transduct.speech._timed import Span

# A hop is compared with the sound in this many blocks of hops on each side.
_BLOCK_HOPS, _NEAR_BLOCKS = 50, 3
# The greatest power of a pause, as a share of that of the speech near it: in general, in steady
# background noise, and where the detector finds no voice.
_SILENT, _NOISE, _VOICELESS = 1e-3, 0.05, 0.1
_ABOVE_FLOOR = 3  # Steady background noise has less than this many times the least power near it.
_SHORTEST_PAUSE = 0.07
CLEAR_PAUSE = 0.15  # A shorter pause may be the closure of a consonant.
_TOLERANCE = 0.08  # A word's times may be off by this much.
_MOST_TAIL = 0.5  # Sound that goes on for longer after a word, or before it, is not that word's.
_LEAST_STRAY_SOUND = 0.1  # Two pauses with less sound than this between them are one.
_LONGEST_INNER_PAUSE = 2.0  # A line never goes on across a longer pause.
_MARGIN = 0.15  # A line keeps this much of the pause at each end.
_HALF_ROOM = 0.005  # Twice this is left free in a pause, as the place of a line that was not said.


class Cut(NamedTuple):
    """The place between two words.

    The line before would stop at `end`, and the next begin at `start`.
    """

    end: float
    start: float
    pause: float  # The length of the pause, or 0 if the words run together.
    # Whether a line must end here, since the audio between belongs in no line.
    is_needed: bool = False
    speech_after_end: bool = False  # Whether unwritten speech follows `end` with no pause.
    speech_before_start: bool = False


def _length(span: Span) -> float:
    return span.end - span.start


def _middle(span: Span) -> float:
    return (span.start + span.end) / 2


def _nearby(powers: NDArray[np.float32], extreme: np.ufunc) -> NDArray[np.float32]:
    """For each hop, the `extreme` (maximum or minimum) of the powers in the blocks near it."""
    blocks = extreme.reduceat(powers, np.arange(0, len(powers), _BLOCK_HOPS))
    return np.repeat(extreme.reduce(around(blocks, _NEAR_BLOCKS), 1), _BLOCK_HOPS)[: len(powers)]


def _best(pauses: list[Span]) -> Span | None:
    """The first pause that is clear, or else the longest."""
    return max(pauses, key=lambda x: min(_length(x), CLEAR_PAUSE), default=None)


class Pauses:
    """The pauses of one recording. `unwritten` is the speech that its text lacks, in order."""

    def __init__(self, survey: Survey, duration: float, unwritten: list[Span]) -> None:
        self._survey, self._duration, self._unwritten = survey, duration, unwritten
        self._hop = survey.loudness.hop_ms / 1000
        self._powers = powers = around(survey.loudness.powers, 1).mean(1)
        frames = (np.arange(len(powers)) * self._hop / survey.frame_seconds).astype(int)
        voice, near_voice = (
            widened(survey.voice, margin).take(frames, mode="clip")
            for margin in (1, survey.frames(1))
        )
        speech, floor = _nearby(powers, np.maximum), _nearby(powers, np.minimum)
        is_quiet = (
            (powers <= _SILENT * speech)
            | ((powers < _ABOVE_FLOOR * floor) & (~voice | (powers < _NOISE * speech)))
            | (near_voice & ~voice & (powers < _VOICELESS * speech))
        )
        # The recording is taken to have silence before it and after it.
        beyond = round(2 * CLEAR_PAUSE / self._hop)
        found = runs(np.pad(is_quiet, beyond, constant_values=True))
        spans = (Span((a - beyond) * self._hop, (b - beyond) * self._hop) for a, b in found)
        self._pauses = [x for x in spans if _length(x) >= _SHORTEST_PAUSE]

    def cut(self, before: Span | None, after: Span | None) -> Cut:
        """The cut between two words. At an end of the recording, one of the words is None."""
        if before is None:
            assert after is not None
            # At either end, a made-up word outside the recording stands in for the missing one.
            start, *rest = self._cut(Span(-2, -1), after)[1:]
            return Cut(0, max(start, 0), rest[0], True, False, bool(rest[-1]))
        if after is None:
            cut = self._cut(before, Span(self._duration + 1, self._duration + 2))
            end = min(cut.end, self._duration)
            return Cut(end, self._duration, cut.pause, True, cut.speech_after_end)
        return self._cut(before, after)

    def _cut(self, before: Span, after: Span) -> Cut:
        """There are three cases.

        Close words with no pause between them are cut at the quietest moment. Words with one pause
        between them are cut in it. Otherwise other sound lies between them, so the cut is needed,
        and each word keeps only the pause beside it: `left` or `right`, which may be None.
        """
        first, stop = (
            bisect.bisect_left(self._pauses, _middle(x), key=_middle) for x in (before, after)
        )
        pauses = [
            x
            for x in self._pauses[first:stop]
            if x.end > before.end - _TOLERANCE and x.start < after.start + _TOLERANCE
        ]
        first, stop = (
            bisect.bisect_left(self._unwritten, _middle(x), key=_middle) for x in (before, after)
        )
        unwritten = self._unwritten[first:stop]
        latest = min([before.end + _MOST_TAIL, *(x.start + _TOLERANCE for x in unwritten)])
        earliest = max([after.start - _MOST_TAIL, *(x.end - 3 * _TOLERANCE for x in unwritten)])
        left = _best([x for x in pauses if x.start <= latest])
        right = _best([x for x in reversed(pauses) if x.end >= earliest])
        if not pauses and after.start - before.end <= 2 * _MOST_TAIL:
            moment = self._quietest(before, after)
            return Cut(moment, moment, 0)
        if not unwritten and (only := self._only_pause(pauses, left, right)) is not None:
            end, start = self._end(before, only), self._start(after, only)
            return Cut(end, start, _length(only), start - end > _LONGEST_INNER_PAUSE)
        end = self._end(before, left) if left else min(before.end + _TOLERANCE, after.start)
        start = self._start(after, right) if right else max(after.start - _TOLERANCE, before.end)
        end, start = sorted((end, start))
        return Cut(
            end,
            start,
            CLEAR_PAUSE,
            True,
            left is None and self._has_speech(end, end + _MOST_TAIL, unwritten),
            right is None and self._has_speech(start - _MOST_TAIL, start, unwritten),
        )

    @staticmethod
    def _only_pause(pauses: list[Span], left: Span | None, right: Span | None) -> Span | None:
        """The pause between two words, unless a sound stands apart between them."""
        if left is None or right is None:
            return None
        if min(_length(left), _length(right)) < CLEAR_PAUSE or right.start <= left.start:
            return max(left, right, key=_length)
        whole = Span(left.start, right.end)
        quiet = sum(_length(x) for x in pauses if whole.start <= x.start < whole.end)
        return whole if _length(whole) - quiet < _LEAST_STRAY_SOUND else None

    @staticmethod
    def _end(word: Span, pause: Span) -> float:
        """Where a line that ends with `word` stops: a margin into the pause, before its middle."""
        wanted = max(pause.start + _MARGIN, word.end)
        return max(min(wanted, _middle(pause) - _HALF_ROOM), _middle(word))

    @staticmethod
    def _start(word: Span, pause: Span) -> float:
        wanted = min(pause.end - _MARGIN, word.start)
        return min(max(wanted, _middle(pause) + _HALF_ROOM), _middle(word))

    def _quietest(self, before: Span, after: Span) -> float:
        start = max(before.end - _TOLERANCE / 2, _middle(before))
        end = min(after.start + _TOLERANCE / 2, _middle(after))
        first = int(start / self._hop) + 1
        powers = self._powers[first : max(int(end / self._hop), 0)]
        return (first + int(powers.argmin()) + 0.5) * self._hop if len(powers) else before.end

    def _has_speech(self, start: float, end: float, unwritten: list[Span]) -> bool:
        first, stop = (max(round(x / self._survey.frame_seconds), 0) for x in (start, end))
        voice = self._survey.voice[first:stop]
        return 2 * voice.sum() > len(voice) or any(
            x.start < end and start < x.end for x in unwritten
        )
