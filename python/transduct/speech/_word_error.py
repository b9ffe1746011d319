"""Where two texts differ in their words, and the word error.

Letter case and punctuation do not count. Nor does it count whether a number is in digits or in
words, as long as it is the same number.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transduct.speech._numbers import letters_of, readings

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # In Japanese and Chinese, each character is a word.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e"
_INSIDE = "'`\u00b4\u2018\u2019\u02bc\u00ad\u200c\u200d\u2060"  # These do not divide a word.
_LETTERS = f"(?:[^\\W\\d_{_UNSPACED}]|[{_MARKS}])+"
_ORDINAL = r"(?:st|nd|rd|th|'?s|er|[èe]re|re|[èe]me|e|\.?[ºª]|-[\u0430-\u044f]{1,3})\b"
_NUMBER = r"\d{1,3}(?:[ \u00a0\u202f]000)+\b|\d+(?:[.,:/\u00a0\u202f]\d+)*"
_TERM = re.compile(
    f"(?P<number>{_NUMBER})(?:{_ORDINAL})?|[{_UNSPACED}]|{_LETTERS}(?:[{_INSIDE}]{_LETTERS})*",
    re.IGNORECASE,
)
_NOT_SAID = re.compile(r"[.,:]00$")  # As in 10:00 and $5.00.
_SAID_SYMBOL = re.compile(r"[%‰$¢£¥€₽₴₹#*&+=@°§№\u00d7\u2212]|\d[.,:/-]\d|(?<!\w)-\d|\w[./]\w")
_WORDS_FOR_A_SYMBOL = 3  # "$1.50" may be "one dollar and fifty cents".
_MOST_NUMBER_WORDS = 16


class Term(NamedTuple):
    """A word or a number as it is compared, and where it stands in its text."""

    key: str
    start: int
    end: int


class Difference(NamedTuple):
    """A stretch in which two texts differ. One side may be empty."""

    written: list[Term]
    heard: list[Term]
    position: int  # The character of the hypothesis at which the stretch begins.


def terms_of(text: str) -> list[Term]:
    """Its words and numbers."""
    found = []
    for match in _TERM.finditer(text):
        if match["number"]:
            digits = filter(str.isdecimal, _NOT_SAID.sub("", match["number"]))
            key = "".join(str(int(digit)) for digit in digits)
        else:
            key = re.sub(f"[{_INSIDE}]", "", match[0])
            key = unicodedata.normalize("NFKC", key).casefold().replace("i\u0307", "i")
        found.append(Term(key, *match.span()))
    return found


def normalize(text: str) -> str:
    """Its words in lower case, without punctuation, and with one space between them."""
    return " ".join(term.key for term in terms_of(text))


def _compare(written: Sequence[Term], heard: Sequence[Term]) -> list[tuple[slice, slice]]:
    """The stretches of each side that lie between the words that they share."""
    import jiwer

    if not written or not heard:
        return [(slice(0, len(written)), slice(0, len(heard)))] if written or heard else []
    # NFKC can put a space into a key.
    texts = [" ".join(x.key.replace(" ", "") or "_" for x in side) for side in (written, heard)]
    found: list[tuple[slice, slice]] = []
    follows_difference = False
    for chunk in jiwer.process_words(texts[0], texts[1]).alignments[0]:
        if chunk.type != "equal":
            left, right = chunk.ref_start_idx, chunk.hyp_start_idx
            if follows_difference:
                left, right = (side.start for side in found.pop())
            found.append((slice(left, chunk.ref_end_idx), slice(right, chunk.hyp_end_idx)))
        follows_difference = chunk.type != "equal"
    return found


def _in_digits(terms: Sequence[Term], digits_of: dict[str, str]) -> list[Term]:
    """The longest runs of words that say one of these numbers become its digits."""
    letters = [letters_of(term.key) for term in terms]
    found, start = [], 0
    while start < len(terms):
        ends = range(min(start + _MOST_NUMBER_WORDS, len(terms)), start, -1)
        end = next((x for x in ends if "".join(letters[start:x]) in digits_of), start + 1)
        key = digits_of.get("".join(letters[start:end]), terms[start].key)
        found.append(Term(key, terms[start].start, terms[end - 1].end))
        start = end
    return found


def _has_symbol(text: str, terms: Sequence[Term], stretch: slice) -> bool:
    """Whether something such as % or a decimal point stands in the stretch, or just before it."""
    first = stretch.start
    if first > 0 and terms[first - 1].key.isdecimal():  # "$5" is "five dollars".
        first -= 1
    start = max(terms[first - 1].end - 1, 0) if first > 0 else 0
    end = terms[stretch.stop].start + 1 if stretch.stop < len(terms) else len(text)
    return _SAID_SYMBOL.search(text, start, end) is not None


def _digits_and_words(terms: Sequence[Term]) -> tuple[str, int]:
    digits = [term.key for term in terms if term.key.isdecimal()]
    return "".join(digits), len(terms) - len(digits)


def differences(text: str, hypothesis: str, spell_numbers: bool = True) -> list[Difference]:
    """In order. Without `spell_numbers`, "5" differs from "five"."""
    written, heard = terms_of(text), terms_of(hypothesis)
    stretches = _compare(written, heard)
    numbers = {
        source[term.start : term.end]: term.key
        for left, right in stretches
        for source, terms in ((text, written[left]), (hypothesis, heard[right]))
        for term in terms
        if spell_numbers and term.key.isdecimal()
    }
    if numbers:
        digits_of: dict[str, str] = {}
        for number in (*numbers, *numbers.values()):
            digits_of |= readings(number)
        written, heard = _in_digits(written, digits_of), _in_digits(heard, digits_of)
        stretches = _compare(written, heard)
    found = []
    for left, right in stretches:
        written_digits, written_words = _digits_and_words(written[left])
        heard_digits, heard_words = _digits_and_words(heard[right])
        is_same = (
            spell_numbers
            and written_digits == heard_digits
            and not (written_words and heard_words)
            and written_words <= _WORDS_FOR_A_SYMBOL * _has_symbol(hypothesis, heard, right)
            and heard_words <= _WORDS_FOR_A_SYMBOL * _has_symbol(text, written, left)
        )
        if not is_same:
            position = heard[right.start].start if right.start < len(heard) else len(hypothesis)
            found.append(Difference(written[left], heard[right], position))
    return found


def _count_words(terms: Sequence[Term]) -> int:
    """Letters and digits that touch, as in "MP3", are one word."""
    touching = (
        a.end == b.start and (a.key.isdecimal() or b.key.isdecimal())
        for a, b in itertools.pairwise(terms)
    )
    return len(terms) - sum(touching)


def count_errors(text: str, hypothesis: str, spell_numbers: bool = True) -> tuple[int, int]:
    """The words that were replaced, left out or put in, and the words of the text."""
    found = differences(text, hypothesis, spell_numbers)
    errors = sum(max(_count_words(x.written), _count_words(x.heard)) for x in found)
    return errors, _count_words(terms_of(text))


def word_error(
    texts: Iterable[str], hypotheses: Iterable[str], spell_numbers: bool = True
) -> float:
    """The errors of all the pairs, as a share of the words of all the texts."""
    counts = [count_errors(*pair, spell_numbers) for pair in zip(texts, hypotheses, strict=True)]
    return sum(errors for errors, _ in counts) / max(sum(words for _, words in counts), 1)
