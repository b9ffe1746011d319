"""Joins the tokens of two overlapping pieces, so that none is lost or doubled.

The seam is the frame at which the later piece takes over. The two pieces may put one token on
different sides of the seam, so time alone can't decide.
"""

import itertools
from collections.abc import Sequence

from transduct.speech._letters import letters
from transduct.speech._recognition.tokens import group_times, group_words
from transduct.speech._words import Token

_SAME_TOKEN_FRAMES = 4  # The most by which two pieces differ on a token's frame.
_EVEN_CHANCE = 0.5


def _is_same(a: Token, b: Token) -> bool:
    """Ignores letter case, since a piece may give its first word a capital within a sentence."""
    is_alike = a.begins_word == b.begins_word and letters(a.text) == letters(b.text) != ""
    return a.id == b.id or is_alike


def _agreements(earlier: Sequence[Token], later: Sequence[Token]) -> list[tuple[int, int]]:
    """The positions, in each list, of the spoken tokens that both lists have.

    Pairs that are close in time are chosen first, and no two pairs cross.
    """
    horizon = earlier[-1].frame + _SAME_TOKEN_FRAMES if earlier else 0
    shared = [(j, b) for j, b in enumerate(later) if b.is_spoken and b.frame <= horizon]
    candidates = sorted(
        (abs(a.frame - b.frame), i, j)
        for i, a in enumerate(earlier)
        for j, b in shared
        if abs(a.frame - b.frame) <= _SAME_TOKEN_FRAMES and _is_same(a, b)
    )
    pairs: list[tuple[int, int]] = []
    for _, i, j in candidates:
        if all((i - other_i) * (j - other_j) > 0 for other_i, other_j in pairs):
            pairs.append((i, j))
    return sorted(pairs)


def _support(tokens: Sequence[Token]) -> float:
    """Scores a reading. A likely token counts for it, and an unlikely one against it."""
    return sum(token.confidence - _EVEN_CHANCE for token in tokens)


def _join_by_time(earlier: list[Token], later: list[Token], seam: int) -> list[Token]:
    """Joins lists with no token in common. The later goes on where the earlier one's words stop."""
    kept = [group for group in group_words(earlier) if group_times(group)[0] < seam]
    reached = group_times(kept[-1])[1] if kept else 0
    for group in group_words(later):
        start, end = group_times(group)
        if end > seam - _SAME_TOKEN_FRAMES and (start + end) / 2 >= reached:
            kept.append(group)
    return [token for group in kept for token in group]


def _join(earlier: list[Token], later: list[Token], seam: int) -> list[Token]:
    pairs = _agreements(earlier, later)
    before = [pair for pair in pairs if earlier[pair[0]].frame < seam]
    after = pairs[len(before) :]
    if before and after:
        (first_i, first_j), (last_i, last_j) = before[-1], after[0]
        between = max(earlier[first_i + 1 : last_i], later[first_j + 1 : last_j], key=_support)
        return earlier[: first_i + 1] + between + later[last_j:]
    if before:
        i, j = before[-1]
        # The earlier piece keeps the common token's word, with its punctuation.
        rest = itertools.dropwhile(lambda x: not (x.is_spoken or x.begins_word), later[j + 1 :])
        return earlier[:i] + _join_by_time(earlier[i:], list(rest), seam)
    if after:
        i, j = after[0]
        return _join_by_time(earlier[:i], later[:j], seam) + later[j:]
    return _join_by_time(earlier, later, seam)


def extend_at_seam(tokens: list[Token], later: list[Token], start: int, seam: int) -> None:
    """Appends the tokens of a piece that begins at the frame `start`, and takes over at `seam`.

    Between the last common token before the seam and the first after it, the likelier of the two
    readings is kept.
    """
    if start == seam:  # The pieces do not overlap.
        tokens += later
        return
    first = len(tokens)
    while first > 0 and tokens[first - 1].end > start:
        first -= 1
    tokens[first:] = _join(tokens[first:], later, seam)
