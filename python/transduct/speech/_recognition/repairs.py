"""Finds the voice that got no words, too few or doubtful ones, and plans new attempts at it.

An encoder may pass over a whole sentence that it hears well alone, most of all after one in
another language. All positions are frames of the recording.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transduct.speech._recognition.pieces import PAUSE_SECONDS, Piece, cut_in_pause
from transduct.speech._recognition.survey import Survey
from transduct.speech._recognition.tokens import (
    covered,
    group_times,
    group_words,
    mean_confidence,
)
from transduct.speech._runs import runs
from transduct.speech._words import Token

_SHORTEST_VOICE_SECONDS = 0.24  # Less than this between two pauses needs no word.
_LONGEST_WORDLESS_SECONDS = 0.48  # Within speech, more voice than this needs a word.
_MARGIN_SECONDS = 0.24  # An attempt hears so much on each side of its voice.
_DOUBTFUL = 0.8  # A phrase whose tokens have a lower mean confidence gets another attempt,
_CLEARLY_BETTER = 0.08  # which replaces it if its mean is higher by this.
_CREDIBLE = 0.5  # The mean confidence at which an attempt's words are better than none.


class Attempt(NamedTuple):
    """Encodes the frames from `start` to `stop`, for the words that begin in the `owned` ones."""

    start: int
    stop: int
    owned_start: float
    owned_stop: float


def phrases(survey: Survey, start: int, stop: int) -> list[tuple[int, int]]:
    """The stretches of voice between pauses."""
    found: list[tuple[int, int]] = []
    for first, end in runs(survey.voice[start:stop]):
        if found and start + first - found[-1][1] < survey.frames(PAUSE_SECONDS):
            found[-1] = found[-1][0], start + end
        else:
            found.append((start + first, start + end))
    return found


def wordless(
    survey: Survey, tokens: Sequence[Token], start: int, stop: int, patience: float = 1
) -> list[tuple[int, int]]:
    """The phrases, and the long parts of phrases, that have no token.

    `patience` multiplies the lengths from which they count.
    """
    is_covered, found = covered(tokens, start, stop), []
    for first, end in phrases(survey, start, stop):
        for a, b in runs(~is_covered[first - start : end - start]):
            is_whole = b - a >= end - first - 1
            least = _SHORTEST_VOICE_SECONDS if is_whole else _LONGEST_WORDLESS_SECONDS
            if b - a >= survey.frames(patience * least):
                found.append((first + a, first + b))
    return found


def wordless_frames(survey: Survey, tokens: Sequence[Token], start: int, stop: int) -> int:
    return sum(end - first for first, end in wordless(survey, tokens, start, stop))


def split_tokens(tokens: Sequence[Token], attempt: Attempt) -> list[list[Token]]:
    """The tokens of the words before the attempt's own, of its own, and of those after."""
    parts: list[list[Token]] = [[], [], []]
    for group in group_words(tokens):
        start = group_times(group)[0]
        parts[(start >= attempt.owned_start) + (start >= attempt.owned_stop)] += group
    return parts


def phrase_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """Each phrase that lacks words, or has doubtful ones, by itself."""
    found, margin = phrases(survey, piece.start, piece.stop), survey.frames(_MARGIN_SECONDS)
    lacking = wordless(survey, tokens, piece.kept_start, piece.kept_stop)
    for index, (first, end) in enumerate(found):
        left, right = piece.start, piece.stop
        if index > 0:
            left = cut_in_pause(survey, found[index - 1][1], first)
        if index + 1 < len(found):
            right = cut_in_pause(survey, end, found[index + 1][0])
        start, stop = max(left, first - margin), min(right, end + margin)
        attempt = Attempt(start, stop, max(left, start - margin) - 0.5, min(right, stop + margin))
        confidence = mean_confidence(split_tokens(tokens, attempt)[1])
        if 0 < confidence < _DOUBTFUL or any(first <= a < end for a, _ in lacking):
            yield attempt


def gap_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """Each stretch without words by itself, with nothing of the words on either side."""
    for first, end in wordless(survey, tokens, piece.kept_start, piece.kept_stop):
        start, stop = max(first - 1, piece.start), min(end + 1, piece.stop)
        yield Attempt(start, stop, start, stop)


def half_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """The two parts of each long stretch without words."""
    for start, stop, *_ in gap_attempts(survey, piece, tokens):
        if stop - start >= 3 * survey.frames(_LONGEST_WORDLESS_SECONDS):
            cut = cut_in_pause(survey, start, stop)
            yield from (Attempt(start, cut, start, cut), Attempt(cut, stop, cut, stop))


ROUNDS = (phrase_attempts, gap_attempts, half_attempts)


def is_better(survey: Survey, attempt: Attempt, new: Sequence[Token], old: Sequence[Token]) -> bool:
    """Whether an attempt's tokens should replace those that it owns."""
    voice = survey.voice[attempt.start : attempt.stop]
    gain = int((voice & covered(new, attempt.start, attempt.stop)).sum()) - int(
        (voice & covered(old, attempt.start, attempt.stop)).sum()
    )
    if gain >= survey.frames(_SHORTEST_VOICE_SECONDS) and mean_confidence(new) >= _CREDIBLE:
        return wordless_frames(survey, new, attempt.start, attempt.stop) < wordless_frames(
            survey, old, attempt.start, attempt.stop
        ) or mean_confidence(new) > mean_confidence(old)
    is_complete = gain > -survey.frames(_SHORTEST_VOICE_SECONDS)
    return is_complete and mean_confidence(new) >= max(
        mean_confidence(old) + _CLEARLY_BETTER, _CREDIBLE
    )
