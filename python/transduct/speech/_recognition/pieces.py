"""Cuts a recording into the pieces that the encoder takes. All positions are frames.

Long silences belong to no piece. The features are normalised over a piece, so silence would skew
those of the speech beside it, and on its own be taken for speech. Speech is cut in its pauses, and
only where it has none do two pieces overlap.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from transduct.speech._audio import Samples
from transduct.speech._recognition.survey import Survey
from transduct.speech._runs import runs

# A piece ends in the longest pause between these lengths, or else in one before the next pair's end.
_SPEECH_SECONDS = (6, 15)
_UNBROKEN_SECONDS = (20, 28)  # Without a pause, it ends at the quietest moment between these.
_CONTEXT_SECONDS = 2.4  # It then goes on for so long, and the next piece begins so much sooner.
_SHORTEST_REST_SECONDS = 3  # No cut leaves less than this after it.
PAUSE_SECONDS = 0.16
_SILENCE_SECONDS = 1  # So much silence is kept on each side of a sound,
_MARGIN_SECONDS = 0.32  # but only so much at the ends of a piece that has voice.


class Piece(NamedTuple):
    """The frames from `start` to `stop`. Those outside the kept ones are a neighbour's too."""

    start: int
    stop: int
    kept_start: int
    kept_stop: int


def cut_in_pause(survey: Survey, start: int, stop: int) -> int:
    """The quietest boundary in the middle half of a pause."""
    quarter = (stop - start + 2) // 4
    return survey.quietest(start + quarter, stop - quarter)


def _cuts(survey: Survey, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Each place to cut in the pauses from `start` to `stop`, after the length of its pause."""
    near, far = survey.frames(_MARGIN_SECONDS), survey.frames(_SILENCE_SECONDS)
    for a, b in runs(~survey.voice[start:stop]):
        first, end = start + a, start + b
        if end - first > 2 * far:  # It may hold music, so the cuts keep close to the voice.
            if first > start:
                yield 2 * far, survey.quietest(first + near, first + far)
            if end < stop:
                yield 2 * far, survey.quietest(end - far, end - near)
        elif start < first and end < stop and end - first >= survey.frames(PAUSE_SECONDS):
            yield end - first, cut_in_pause(survey, first, end)


def _cut_stretch(survey: Survey, start: int, stop: int) -> Iterator[Piece]:
    shortest, longest = map(survey.frames, _SPEECH_SECONDS)
    shortest_unbroken, longest_unbroken = map(survey.frames, _UNBROKEN_SECONDS)
    context, last = survey.frames(_CONTEXT_SECONDS), stop - survey.frames(_SHORTEST_REST_SECONDS)
    before = 0  # The frames of context before `start`.
    while stop - start > longest:
        limit = min(start + longest_unbroken, last)
        cuts = _cuts(survey, start, min(limit + context, stop))
        choices = [(x <= start + longest, n, x) for n, x in cuts if start + shortest <= x <= limit]
        if choices:
            cut, after = max(choices)[2], 0
        elif stop - start > longest_unbroken + context:
            cut, after = survey.quietest(start + shortest_unbroken, limit), context
        else:
            break
        yield Piece(start - before, cut + after, start, cut)
        start, before = cut, after
    yield Piece(start - before, stop, start, stop)


def plan_pieces(survey: Survey) -> list[Piece]:
    """In order. Each frame with sound is kept by exactly one of them."""
    sound, pieces = survey.near_sound(_MARGIN_SECONDS), []
    for stretch in runs(survey.near_sound(_SILENCE_SECONDS)):
        for piece in _cut_stretch(survey, *stretch):
            if survey.voice[piece.kept_start : piece.kept_stop].any():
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
