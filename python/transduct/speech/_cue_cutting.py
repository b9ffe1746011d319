"""Cuts running words into cues that can be read on a screen."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from transduct.speech._timed import Cue, Word, milliseconds

# The usual limits of broadcast subtitles, which have two lines.
_LINE_CHARACTERS = 42
CUE_MS = 7000
_PAUSE_MS = 600  # A gap this long between two words ends a cue.
# A sentence is cut as near its middle as can be. A comma is worth this many characters of distance
# from the middle, and a gap one character for every so many milliseconds.
_COMMA_CHARACTERS = 20
_GAP_MS_PER_CHARACTER = 20

_CLOSERS = "[ \"'\u2019\u201d\u00bb\u300d\u300f\uff09)\\]]*"
_SENTENCE_END = re.compile(f"[.?!\u2026\u3002\uff1f\uff01]{_CLOSERS}$")
_CLAUSE_END = re.compile(f"[,;:\u2013\u2014]{_CLOSERS}$")
# The full stop of these ends no sentence.
_TITLE_OR_INITIAL = re.compile(r"\W*(Mr|Mrs|Ms|Dr|Prof|St|[A-Z](\.[A-Z])*)\.")
_OPENERS = "\u00bf\u00a1"  # These open a sentence, as opening brackets and quotes do.


def _gap_ms(word: Word, following: Word) -> int:
    return milliseconds(following.start - word.end)


def _must_break(word: Word, following: Word) -> bool:
    ends_sentence = (
        _SENTENCE_END.search(word.text)
        and not _TITLE_OR_INITIAL.fullmatch(word.text)
        and not following.text[0].islower()
    )
    return bool(ends_sentence) or _gap_ms(word, following) >= _PAUSE_MS


def _opens(mark: str, previous: Word | None) -> bool:
    """Whether punctuation that stands alone belongs to the word after it."""
    # "Ps" is an opening bracket, "Pi" an opening quote, and "Pd" a dash.
    kind = unicodedata.category(mark[0])
    if previous is None or kind in ("Ps", "Pi") or mark[0] in _OPENERS:
        return True
    return kind == "Pd" and _SENTENCE_END.search(previous.text) is not None


def _with_punctuation_attached(words: Sequence[Word]) -> list[Word]:
    """Punctuation that stands alone becomes part of a word, whose times stay as they are."""
    joined: list[Word] = []
    opening: list[Word] = []
    for word in words:
        if any(character.isalnum() for character in word.text):
            joined.append(dataclasses.replace(word, text=_text([*opening, word])))
            opening = []
        elif opening or _opens(word.text, joined[-1] if joined else None):
            opening.append(word)
        else:
            joined[-1] = dataclasses.replace(joined[-1], text=_text([joined[-1], word]))
    if opening and joined:
        joined[-1] = dataclasses.replace(joined[-1], text=_text([joined[-1], *opening]))
    return joined or opening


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
    """The cues of a phrase, which is halved until each part fits on the screen and in `CUE_MS`."""
    start, end = phrase[0].start, phrase[-1].end
    lines = _lines(phrase)
    if lines is not None and (milliseconds(end - start) <= CUE_MS or len(phrase) == 1):
        return [Cue(start, end, "\n".join(lines))]
    cut = _best_cut(phrase, list(_sides(phrase)))
    return _fit(phrase[:cut]) + _fit(phrase[cut:])


def cut_into_cues(words: Sequence[Word], at_pauses: bool = True) -> list[Cue]:
    """Cuts wherever a cue would be too long and, with `at_pauses`, at pauses and sentence ends."""
    words = _with_punctuation_attached(words)
    breaks = [i for i in range(1, len(words)) if at_pauses and _must_break(words[i - 1], words[i])]
    bounds = [0, *breaks, len(words)] if words else []
    return [cue for first, stop in itertools.pairwise(bounds) for cue in _fit(words[first:stop])]
