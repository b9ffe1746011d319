"""Finds the voice that got no words, too few or doubtful ones, and plans new attempts at it.

An encoder may pass over a whole sentence that it hears well alone, most of all after a sentence in
another language. A phrase is a run of `survey.speaking`, which is the voice without the short
pauses that the detector bridges. All positions are frames of the recording.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transduct.speech._letters import letters
from transduct.speech._recognition.pieces import Piece, cut_in_pause
from transduct.speech._recognition.survey import Survey
from transduct.speech._recognition.tokens import (
    EARLY_FRAMES,
    covered,
    group_times,
    group_words,
    mean_confidence,
)
from transduct.speech._runs import runs
from transduct.speech._words import Token

_SHORTEST_VOICE_SECONDS = 0.24  # A shorter phrase needs no word.
_LONGEST_WORDLESS_SECONDS = 0.48  # Within a phrase, this much voice needs a word.
# A phrase's first token comes promptly, so at its start this much voice needs a word.
_LATE_SECONDS = 0.32
_MARGIN_SECONDS = 0.24  # An attempt includes this much audio on each side of its voice.
_REPEAT_FRAMES = 6  # The same word twice, beginning within this many frames, was said once.
# A phrase gets another attempt if its tokens' mean confidence is low, or if `_MOST_UNSURE` or more
# of them have less confidence than `_UNSURE`.
_DOUBTFUL, _UNSURE, _MOST_UNSURE = 0.9, 0.7, 2
_CREDIBLE = 0.3  # The mean confidence from which an attempt's words are better than none.
_BETTER = 0.02  # New words replace the old ones if they gain this much in mean confidence.
# Words that fill a gap may lose this much in mean confidence, and words that replace figures must
# gain it.
_FAR_BETTER = 0.06


class Attempt(NamedTuple):
    """A retry, which encodes the frames from `start` to `stop`.

    Its words may replace the words that begin from `owned_start` to `owned_stop`.
    """

    start: int
    stop: int
    owned_start: float
    owned_stop: float


def phrases(survey: Survey, start: int, stop: int) -> list[tuple[int, int]]:
    """The stretches of voice between pauses."""
    return [(start + first, start + end) for first, end in runs(survey.speaking[start:stop])]


def wordless(
    survey: Survey, tokens: Sequence[Token], start: int, stop: int, scale: float = 1
) -> list[tuple[int, int]]:
    """The phrases, and the long parts of phrases, that have no token.

    `scale` multiplies the least lengths at which a phrase or a part counts.
    """
    is_covered = covered(tokens, start, stop)
    is_wordless = np.zeros_like(is_covered)
    emitted = sorted(token.frame for token in tokens if token.is_spoken)
    shortest, longest, late = (
        survey.frames(scale * x)
        for x in (_SHORTEST_VOICE_SECONDS, _LONGEST_WORDLESS_SECONDS, _LATE_SECONDS)
    )

    def has_token(first: int, end: int) -> bool:
        # A token may come before its voice. Just after other voice, it is more likely that voice's.
        follows_voice = survey.voice[max(start + first - 2 * EARLY_FRAMES, 0) : start + first].any()
        earliest = start + first - (1 if follows_voice else EARLY_FRAMES)
        return bisect.bisect_left(emitted, earliest) < bisect.bisect_left(emitted, start + end)

    for first, end in runs(survey.voice[start:stop]):
        # No token reaches across a break in the voice.
        if end - first >= survey.frames(_LONGEST_WORDLESS_SECONDS) and not has_token(first, end):
            is_covered[first:end] = False
    for first, end in runs(survey.speaking[start:stop]):
        if has_token(first, end):
            for a, b in runs(~is_covered[first:end]):
                is_wordless[first + a : first + b] |= b - a >= (longest if a else late)
        elif end - first >= shortest:
            is_wordless[first:end] = True
    return [(start + first, start + end) for first, end in runs(is_wordless)]


def wordless_frames(survey: Survey, tokens: Sequence[Token], start: int, stop: int) -> int:
    return sum(end - first for first, end in wordless(survey, tokens, start, stop))


def split_tokens(tokens: Sequence[Token], attempt: Attempt) -> list[list[Token]]:
    """Three lists: the tokens of the words before the attempt's owned range, in it, and after."""
    parts: list[list[Token]] = [[], [], []]
    for group in group_words(tokens):
        start = group_times(group)[0]
        parts[(start >= attempt.owned_start) + (start >= attempt.owned_stop)] += group
    return parts


def _lettered(tokens: Sequence[Token]) -> Sequence[Token]:
    """The spoken tokens other than figures, or all tokens if there are no such ones.

    A model is often unsure only of how to write a number, which is no reason for a retry.
    """
    return [x for x in tokens if x.is_spoken and not letters(x.text).isdigit()] or tokens


def _is_doubtful(tokens: Sequence[Token]) -> bool:
    unsure = sum(x.is_spoken and x.confidence < _UNSURE for x in _lettered(tokens))
    return 0 < mean_confidence(_lettered(tokens)) < _DOUBTFUL or unsure >= _MOST_UNSURE


def phrase_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """An attempt at each phrase that lacks words, or has doubtful ones."""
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
        if _is_doubtful(split_tokens(tokens, attempt)[1]) or any(
            first <= a < end for a, _ in lacking
        ):
            yield attempt


def _wordless_onsets(
    survey: Survey, tokens: Sequence[Token], start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Where voice begins without a token, but is too faint or brief to count as a phrase."""
    is_covered, shortest = covered(tokens, start, stop), survey.frames(_SHORTEST_VOICE_SECONDS)
    for a, b in runs(survey.voice[start:stop]):
        first = start + a
        end = first + int(np.logical_and.accumulate(~is_covered[a:b]).sum())
        following = next((x for x in tokens if x.frame >= first), None)
        if end > first and (following is None or following.frame >= start + b):
            end = start + b  # A token after a break in the voice does not reach back across it.
        # If punctuation follows at once, this voice is the last syllable of the word before.
        is_ending = following and not following.begins_word and following.frame < end + shortest
        if end - first >= shortest > survey.speaking[first:end].sum() and not is_ending:
            # The attempt takes the voice up to the next word, lest it cut this one short.
            limit = int(following.frame) - 1 if following else stop
            yield first, max(end, min(start + b, limit, end + shortest))


def gap_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """An attempt at each stretch without words, which leaves out the words on either side."""
    gaps = wordless(survey, tokens, piece.kept_start, piece.kept_stop)
    for first, end in _wordless_onsets(survey, tokens, piece.kept_start, piece.kept_stop):
        if not any(a < end and first < b for a, b in gaps):
            gaps.append((first, end))
    for first, end in gaps:
        start, stop = max(first - 1, piece.start), min(end + 1, piece.stop)
        yield Attempt(start, stop, start, stop)


def half_attempts(survey: Survey, piece: Piece, tokens: Sequence[Token]) -> Iterator[Attempt]:
    """An attempt at each half of each long stretch without words."""
    for start, stop, *_ in gap_attempts(survey, piece, tokens):
        if stop - start >= 3 * survey.frames(_LONGEST_WORDLESS_SECONDS):
            cut = cut_in_pause(survey, start, stop)
            yield from (Attempt(start, cut, start, cut), Attempt(cut, stop, cut, stop))


# Each round plans its attempts from the tokens that the rounds before it left.
ROUNDS = (phrase_attempts, gap_attempts, half_attempts)


def is_better(survey: Survey, attempt: Attempt, new: Sequence[Token], old: Sequence[Token]) -> bool:
    """Whether the attempt's `new` tokens should replace the `old` ones in its owned range."""
    if mean_confidence(old) == 0:  # There was no spoken token.
        return mean_confidence(new) >= _CREDIBLE
    filled = wordless_frames(survey, old, *attempt[:2]) - wordless_frames(survey, new, *attempt[:2])
    gain = mean_confidence(_lettered(new)) - mean_confidence(_lettered(old))
    if filled != 0:
        return filled > 0 and gain >= -_FAR_BETTER
    # Out of its sentence a number tends to be written in words, which is no improvement.
    old_figures, new_figures = (sum(x.text.strip().isdigit() for x in y) for y in (old, new))
    return gain >= (_FAR_BETTER if new_figures < old_figures else _BETTER)


def without_repeats(new: Sequence[Token], parts: Sequence[Sequence[Token]]) -> list[Token]:
    """An attempt's tokens, without a first or last word that repeats its neighbour outside.

    A token can be some frames away from its sound. The old reading may then have a word just
    outside the attempt that hears it again. `parts` is the result of `split_tokens`.
    """

    def spelling(groups: Sequence[Sequence[Token]]) -> str:
        return letters("".join(token.text for group in groups for token in group))

    # Each list has one word or none. If the old reading had the word twice too, it was said twice.
    def is_repeat(
        word: list[list[Token]], other: list[list[Token]], old: list[list[Token]]
    ) -> bool:
        return (
            spelling(old) != spelling(word) == spelling(other) != ""
            and abs(group_times(word[0])[0] - group_times(other[0])[0]) <= _REPEAT_FRAMES
        )

    groups, (before, old, after) = group_words(new), map(group_words, parts)
    if is_repeat(groups[:1], before[-1:], old[:1]):
        del groups[0]
    if is_repeat(groups[-1:], after[:1], old[-1:]):
        del groups[-1]
    return [token for group in groups for token in group]
