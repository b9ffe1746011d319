"""Groups words into the cues of subtitles."""

import itertools
import re
from collections.abc import Iterator, Sequence

from transduct.speech._timed import Cue, Word, milliseconds

# The usual limits of broadcast subtitles, which have two lines.
_LINE_CHARACTERS = 42
_CUE_MS = 7000
_PAUSE_MS = 600
# A cut inside a sentence is as near its middle as can be. A comma, or a gap, draws it that way.
_COMMA_CHARACTERS = 20
_GAP_MS_PER_CHARACTER = 20

_CLOSERS = "[\"'\u2019\u201d\u00bb)\\]]*"
_SENTENCE_END = re.compile(f"[.?!\u2026\u3002]{_CLOSERS}$")
_CLAUSE_END = re.compile(f"[,;:\u2013\u2014]{_CLOSERS}$")
_TITLE_OR_INITIAL = re.compile(r"\W*(Mr|Mrs|Ms|Dr|Prof|St|[A-Z](\.[A-Z])*)\.")
_TIME_AND_ARROW = re.compile(r"\d:\d\S* -+ ?>")


def _gap_ms(word: Word, following: Word) -> int:
    return milliseconds(following.start - word.end)


def _must_break(word: Word, following: Word) -> bool:
    ends_sentence = (
        _SENTENCE_END.search(word.text)
        and not _TITLE_OR_INITIAL.fullmatch(word.text)
        and not following.text[0].islower()
    )
    # SRT has no escapes, so such text on one line would be read as the times of a new cue.
    looks_like_times = _TIME_AND_ARROW.search(f"{word.text} {following.text}")
    return bool(ends_sentence or looks_like_times) or _gap_ms(word, following) >= _PAUSE_MS


def _text(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def _sides(words: Sequence[Word]) -> Iterator[tuple[int, int, int]]:
    """Each cut between the words, with the characters to its left and to its right."""
    total = len(_text(words))
    for cut, taken in enumerate(itertools.accumulate(len(x.text) + 1 for x in words[:-1]), 1):
        yield cut, taken - 1, total - taken


def _best_cut(words: Sequence[Word], choices: Sequence[tuple[int, int, int]]) -> int:
    def cost(choice: tuple[int, int, int]) -> float:
        cut, left, right = choice
        comma = _COMMA_CHARACTERS if _CLAUSE_END.search(words[cut - 1].text) else 0
        gap = _gap_ms(words[cut - 1], words[cut]) / _GAP_MS_PER_CHARACTER
        return abs(left - right) / 2 - comma - gap

    return min(choices, key=cost)[0]


def _lines(words: Sequence[Word]) -> list[str] | None:
    """One line or two, or None if the words need more."""
    if len(words) == 1 or len(_text(words)) <= _LINE_CHARACTERS:
        return [_text(words)]
    fitting = [choice for choice in _sides(words) if max(choice[1:]) <= _LINE_CHARACTERS]
    if not fitting:
        return None
    cut = _best_cut(words, fitting)
    return [_text(words[:cut]), _text(words[cut:])]


def _fit(phrase: Sequence[Word]) -> list[Cue]:
    start, end = phrase[0].start, phrase[-1].end
    lines = _lines(phrase)
    if lines is not None and (milliseconds(end - start) <= _CUE_MS or len(phrase) == 1):
        return [Cue(start, end, "\n".join(lines))]
    cut = _best_cut(phrase, list(_sides(phrase)))
    return _fit(phrase[:cut]) + _fit(phrase[cut:])


def make_cues(words: Sequence[Word]) -> list[Cue]:
    """Cues end at pauses and sentences, and wherever else they must to stay readable."""
    breaks = [i for i in range(1, len(words)) if _must_break(words[i - 1], words[i])]
    bounds = [0, *breaks, len(words)] if words else []
    return [cue for first, stop in itertools.pairwise(bounds) for cue in _fit(words[first:stop])]
