"""Joins the words that two overlapping windows heard, so that none is lost or doubled.

The two may put one word on different sides of the seam, so time alone can't decide.
"""

from collections.abc import Sequence

from transduct.speech._words import HeardWord

_SAME_WORD_FRAMES = 4  # The most by which two windows differ on a word's start.
_EVEN_CHANCE = 0.5


def _letters(word: HeardWord) -> str:
    return "".join(filter(str.isalnum, word.text.casefold()))


def _agreements(earlier: Sequence[HeardWord], later: Sequence[HeardWord]) -> list[tuple[int, int]]:
    """The positions of words that both heard. The closest pairs win, and pairs don't cross."""
    candidates = sorted(
        (abs(a.start - b.start), i, j)
        for i, a in enumerate(earlier)
        for j, b in enumerate(later)
        if abs(a.start - b.start) <= _SAME_WORD_FRAMES and _letters(a) == _letters(b)
    )
    pairs: list[tuple[int, int]] = []
    for _, i, j in candidates:
        if all((i - other_i) * (j - other_j) > 0 for other_i, other_j in pairs):
            pairs.append((i, j))
    return sorted(pairs)


def _support(words: Sequence[HeardWord]) -> float:
    """A likely word counts for a reading, and an unlikely one against it."""
    return sum(word.confidence - _EVEN_CHANCE for word in words)


def _join_by_time(earlier: list[HeardWord], later: list[HeardWord], seam: int) -> list[HeardWord]:
    """With no word in common. The later window goes on where the earlier one's words stop."""
    kept = [word for word in earlier if word.start < seam]
    reached = kept[-1].end if kept else 0
    return kept + [x for x in later if x.end > seam - _SAME_WORD_FRAMES and x.middle >= reached]


def join_at_seam(earlier: list[HeardWord], later: list[HeardWord], seam: int) -> list[HeardWord]:
    """The words of both. Between the common words next to the seam, the likelier reading holds."""
    pairs = _agreements(earlier, later)
    before = [pair for pair in pairs if earlier[pair[0]].start < seam]
    after = pairs[len(before) :]
    if before and after:
        (first_i, first_j), (last_i, last_j) = before[-1], after[0]
        between = max(earlier[first_i + 1 : last_i], later[first_j + 1 : last_j], key=_support)
        return earlier[: first_i + 1] + between + later[last_j:]
    if before:
        i, j = before[-1]
        return earlier[: i + 1] + _join_by_time(earlier[i + 1 :], later[j + 1 :], seam)
    if after:
        i, j = after[0]
        return _join_by_time(earlier[:i], later[:j], seam) + later[j:]
    return _join_by_time(earlier, later, seam)
