"""Cuts a recording into the pieces that the encoder takes. All positions are frames.

Long silences belong to no piece. The features are normalised over a piece, so silence would skew
the features of speech beside it, and a piece of silence alone would be taken for speech. Speech is
cut in its pauses, and two pieces overlap only where the speech has no pause.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from transduct.speech._audio import Samples
from transduct.speech._recognition.survey import Survey
from transduct.speech._runs import runs

# A piece ends in the first long pause after some voice.
_LONG_PAUSE_SECONDS, _LEAST_VOICE_SECONDS = 0.72, 0.4
# A pause of digital silence counts this many times: two recordings often meet there.
_SPLICE_WEIGHT = 3
# If no long pause comes, a piece ends in the longest pause between these lengths.
_SPEECH_SECONDS = (8, 24)
# If no pause comes at all, a piece ends at the quietest moment between these lengths.
_UNBROKEN_SECONDS = (20, 28)
# After a cut outside a pause, each of the two pieces overlaps the other by this much.
_CONTEXT_SECONDS = 2.4
_SHORTEST_REST_SECONDS = 3  # Only a cut in a long pause may leave less audio than this after it.
_SILENCE_SECONDS = 1  # This much silence is kept on each side of a sound.
_MARGIN_SECONDS = 0.32  # A piece that has voice keeps only this much silence at its ends.


class Piece(NamedTuple):
    """The frames from `start` to `stop`. Those outside the kept range overlap a neighbour."""

    start: int
    stop: int
    kept_start: int
    kept_stop: int


def cut_in_pause(survey: Survey, start: int, stop: int) -> int:
    """The quietest boundary in the middle half of a pause."""
    quarter = (stop - start + 1) // 4
    return survey.quietest(start + quarter, stop - quarter)


def _cuts(survey: Survey, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yields the pause's length and the frame, for each possible cut from `start` to `stop`.

    The length only ranks the cuts: it is capped for a long pause, and weighted for a splice.
    """
    near, far = survey.frames(_MARGIN_SECONDS), survey.frames(_SILENCE_SECONDS)
    for a, b in runs(~survey.speaking[start:stop]):
        first, end = start + a, start + b
        # So long a pause may hold music, so the cuts keep close to the voice.
        if end - first > 2 * far:
            if first > start:
                yield 2 * far, survey.quietest(first + near, first + far)
            if end < stop:
                yield 2 * far, survey.quietest(end - far, end - near)
        elif start < first and end < stop:
            is_splice = survey.has_digital_silence(first, end)
            yield (
                (end - first) * (_SPLICE_WEIGHT if is_splice else 1),
                cut_in_pause(survey, first, end),
            )


def _next_cut(survey: Survey, start: int, stop: int) -> tuple[int, int]:
    """Where the piece from `start` ends, and how many frames of context it needs there.

    The choices, in order: the first long pause that leaves neither side a mere scrap; the longest
    pause, if the rest is too long for one piece; the quietest moment, which alone needs context;
    and `stop`.
    """
    shortest, longest = map(survey.frames, _SPEECH_SECONDS)
    shortest_unbroken, longest_unbroken = map(survey.frames, _UNBROKEN_SECONDS)
    context, least_voice = survey.frames(_CONTEXT_SECONDS), survey.frames(_LEAST_VOICE_SECONDS)
    horizon = min(start + longest_unbroken + context, stop)
    cuts = list(_cuts(survey, start, horizon))
    for length, cut in cuts:
        if cut <= start + longest and length >= survey.frames(_LONG_PAUSE_SECONDS):
            before, after = survey.voice[start:cut].sum(), survey.voice[cut:horizon].sum()
            is_voiceless = cut - start >= context and not before
            if (before >= least_voice or is_voiceless) and (after or stop - cut >= context):
                return cut, 0
    limit = min(start + longest_unbroken, stop - survey.frames(_SHORTEST_REST_SECONDS))
    # A cut within `longest` beats any later one, whatever the lengths of their pauses.
    choices = [(x <= start + longest, n, x) for n, x in cuts if start + shortest <= x <= limit]
    if choices and stop - start > longest:
        return max(choices)[2], 0
    if horizon < stop:
        return survey.quietest(start + shortest_unbroken, limit), context
    return stop, 0


def _cut_stretch(survey: Survey, start: int, stop: int) -> Iterator[Piece]:
    before = 0  # The frames of context before `start`.
    while start < stop:
        cut, after = _next_cut(survey, start, stop)
        yield Piece(start - before, cut + after, start, cut)
        start, before = cut, after


def plan_pieces(survey: Survey) -> list[Piece]:
    """The recording's pieces, in order.

    Each frame with sound is in the kept range of exactly one.
    """
    sound, pieces = survey.near_sound(_MARGIN_SECONDS), []
    for stretch in runs(survey.near_sound(_SILENCE_SECONDS)):
        for piece in _cut_stretch(survey, *stretch):
            # A piece with voice is trimmed to its sound, unless it is the whole recording.
            is_whole = piece.stop - piece.start == len(sound)
            if not is_whole and survey.voice[piece.kept_start : piece.kept_stop].any():
                sounding = (piece.start + np.flatnonzero(sound[piece.start : piece.stop])).tolist()
                start, stop = sounding[0], sounding[-1] + 1
                kept = max(piece.kept_start, start), min(piece.kept_stop, stop)
                pieces.append(Piece(start, stop, *kept))
            else:
                pieces.append(piece)
    return pieces


def read_pieces(
    blocks: Iterable[Samples], pieces: Iterable[Piece], frame_samples: int
) -> Iterator[tuple[Piece, Samples]]:
    """Each piece with its samples. No more than one piece and one block are held at a time."""
    remaining = iter(blocks)
    held, position = np.empty(0, np.float32), 0  # The position is that of the first sample held.
    for piece in pieces:
        start, stop = piece.start * frame_samples, piece.stop * frame_samples
        while True:
            passed = min(start - position, len(held))
            held, position = held[passed:], position + passed
            if position + len(held) >= stop or (block := next(remaining, None)) is None:
                break
            held = np.concatenate([held, block])
        if position + len(held) <= stop - 2 * frame_samples:
            raise ValueError("the recording got shorter while it was being read")
        yield piece, held[: stop - start].copy()
