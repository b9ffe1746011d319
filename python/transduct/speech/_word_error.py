"""Where two texts differ in their words, and the word error.

Letter case and punctuation do not count. Nor does it count whether a number is in digits or in
words, as long as it is the same number.

The "written" side is the reference text, and the "heard" side is the hypothesis. `differences`
aligns their terms. If a stretch that differs has a number in digits, it turns the words for that
number into digits on both sides, and aligns again. It then drops each stretch whose sides have the
same digits, and differ only by the words for a sign such as %.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transduct.speech._letters import letters
from transduct.speech._numbers import readings

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # In Japanese and Chinese, each character is a word.
# Combining marks, which `\w` does not match: accents, and Hebrew, Arabic, Indic and Thai vowels.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e"
_INSIDE = "'`\u00b4\u2018\u2019\u02bc\u00ad\u200c\u200d\u2060"  # These do not divide a word.
_LETTERS = f"(?:[^\\W\\d_{_UNSPACED}]|[{_MARKS}])+"
# An ending that belongs to the digits before it, as in "21st", "1980s", "1er" and "2º".
_ORDINAL = r"(?:st|nd|rd|th|'?s|er|[èe]re|re|[èe]me|e|\.?[ºª]|-[\u0430-\u044f]{1,3})\b"
# An ordinary space joins digits only in round thousands, such as "2 000".
_NUMBER = r"\d{1,3}(?:[ \u00a0\u202f]000)+\b|\d+(?:[.,:/\u00a0\u202f]\d+)*"
_TERM = re.compile(
    f"(?P<number>{_NUMBER})(?:{_ORDINAL})?|[{_UNSPACED}]|{_LETTERS}(?:[{_INSIDE}]{_LETTERS})*",
    re.IGNORECASE,
)
_NOT_SAID = re.compile(r"[.,:]00$")  # As in 10:00 and $5.00.
_TENTHS = re.compile(r"[.,]\d$")  # Longer fractions may be said, and written, without the point.
# A sign that may be read out: a symbol, a separator between digits, a minus, or a dot or slash
# within a word.
_SAID_SYMBOL = re.compile(
    r"[%‰$¢£¥€₽₴₹#*&+=@°§№\u00d7\u2212]|(?<=\d)[.,:/-](?=\d)|(?<!\w)-(?=\d)|(?<=\w)[./](?=\w)"
)
_WORDS_FOR_A_SYMBOL = 3  # "$1.50" may be "one dollar and fifty cents".
_MOST_NUMBER_WORDS = 16


class Term(NamedTuple):
    """A word or a number as it is compared, and where it stands in its text."""

    key: str  # A word in lower case with its accents, or a number's digits alone, in ASCII.
    start: int
    end: int
    has_tenths: bool = False  # The key of both 2.5 and 25 is "25".


class Difference(NamedTuple):
    """A stretch in which two texts differ. One side may be empty."""

    written: list[Term]
    heard: list[Term]
    position: int  # The character of the hypothesis at which the stretch begins.


def terms_of(text: str) -> list[Term]:
    """The text's words and numbers."""
    found = []
    for match in _TERM.finditer(text):
        if match["number"]:
            digits = filter(str.isdecimal, _NOT_SAID.sub("", match["number"]))
            key = "".join(str(int(digit)) for digit in digits)
        else:
            key = re.sub(f"[{_INSIDE}]", "", match[0])
            # Case folding turns the Turkish dotted capital I into an i and a combining dot.
            key = unicodedata.normalize("NFKC", key).casefold().replace("i\u0307", "i")
        found.append(Term(key, *match.span(), bool(_TENTHS.search(match["number"] or ""))))
    return found


def normalize(text: str) -> str:
    """The text's words in lower case, without punctuation, and with one space between them."""
    return " ".join(term.key for term in terms_of(text))


def _compare(written: Sequence[Term], heard: Sequence[Term]) -> list[tuple[slice, slice]]:
    """The stretches of each side that lie between the words that they share."""
    import jiwer

    if not written or not heard:
        return [(slice(0, len(written)), slice(0, len(heard)))] if written or heard else []
    # jiwer splits at spaces, and NFKC can put one into a key. The dot keeps 2.5 apart from 25.
    texts = [
        " ".join((x.key.replace(" ", "") or "_") + "." * x.has_tenths for x in side)
        for side in (written, heard)
    ]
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
    """Replaces each longest run of words that says a number in `digits_of` by its digits.

    The keys of `digits_of` are the `letters` of a number's words, which have no spaces.
    """
    spelt = [letters(term.key) for term in terms]
    found, start = [], 0
    while start < len(terms):
        ends = range(min(start + _MOST_NUMBER_WORDS, len(terms)), start, -1)
        end = next((x for x in ends if "".join(spelt[start:x]) in digits_of), start + 1)
        key = digits_of.get("".join(spelt[start:end]), terms[start].key)
        found.append(terms[start]._replace(key=key, end=terms[end - 1].end))
        start = end
    return found


def _count_symbols(text: str, terms: Sequence[Term], stretch: slice) -> int:
    """How many signs such as % or a decimal point stand in the stretch, or just before it."""
    first = stretch.start
    if first > 0 and terms[first - 1].key.isdecimal():  # "$5" is "five dollars".
        first -= 1
    start = max(terms[first - 1].end - 1, 0) if first > 0 else 0
    end = terms[stretch.stop].start + 1 if stretch.stop < len(terms) else len(text)
    return len(_SAID_SYMBOL.findall(text, start, end))


def _digits_and_words(terms: Sequence[Term]) -> tuple[str, int]:
    digits = [term.key for term in terms if term.key.isdecimal()]
    return "".join(digits), len(terms) - len(digits)


def _is_tenfold(written: Sequence[Term], heard: Sequence[Term]) -> bool:
    """Whether two sides with the same digits are numbers such as 2.5 and 25."""
    return len(written) == len(heard) == 1 and written[0].has_tenths != heard[0].has_tenths


def _same_letters(written: Sequence[str], heard: Sequence[str]) -> tuple[int, int]:
    """How many of the first words of each side have the same letters together."""
    same, i, j, left, right = (0, 0), 0, 0, "", ""
    while left.startswith(right) or right.startswith(left):
        if left == right:
            same, left, right = (i, j), "", ""
        if len(left) <= len(right) and i < len(written):
            left, i = left + written[i], i + 1
        elif len(left) > len(right) and j < len(heard):
            right, j = right + heard[j], j + 1
        else:
            break
    return same


def _trimmed(
    written: Sequence[Term], heard: Sequence[Term], left: slice, right: slice
) -> tuple[slice, slice]:
    """A stretch without the words at its ends that differ only in accents and spaces."""
    sides = [
        [letters(x.key) + "." * x.has_tenths for x in terms]
        for terms in (written[left], heard[right])
    ]
    heads = _same_letters(*sides)
    rests = ([x[::-1] for x in reversed(side[n:])] for side, n in zip(sides, heads, strict=True))
    tails = _same_letters(*rests)
    return (
        slice(left.start + heads[0], left.stop - tails[0]),
        slice(right.start + heads[1], right.stop - tails[1]),
    )


def differences(
    text: str, hypothesis: str, spell_numbers: bool = True, trims: bool = False
) -> list[Difference]:
    """The stretches in which the two texts differ, in order.

    Without `spell_numbers`, "5" differs from "five". With `trims`, a stretch neither begins nor
    ends with words that differ only in accents and spaces. A word that is missing beside those is
    then a difference of its own.
    """
    written, heard = terms_of(text), terms_of(hypothesis)
    stretches = _compare(written, heard)
    # Each number in a stretch that differs, as it is written and as its key.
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
    if trims:
        stretches = [_trimmed(written, heard, *x) for x in stretches]
    found = []
    for left, right in stretches:
        if not written[left] and not heard[right]:
            continue
        written_digits, written_words = _digits_and_words(written[left])
        heard_digits, heard_words = _digits_and_words(heard[right])
        # A side may have extra words only for a sign, such as %, that the other side has.
        surplus = _count_symbols(text, written, left) - _count_symbols(hypothesis, heard, right)
        is_same = (
            spell_numbers
            and written_digits == heard_digits
            and not (written_words and heard_words)
            and written_words <= _WORDS_FOR_A_SYMBOL * (surplus < 0)
            and heard_words <= _WORDS_FOR_A_SYMBOL * (surplus > 0)
            and not _is_tenfold(written[left], heard[right])
        )
        if not is_same:
            position = heard[right.start].start if right.start < len(heard) else len(hypothesis)
            found.append(Difference(written[left], heard[right], position))
    return found


def _count_words(terms: Sequence[Term]) -> int:
    """The number of words. Letters and digits that touch, as in "MP3", are one word."""
    touching = (
        a.end == b.start and (a.key.isdecimal() or b.key.isdecimal())
        for a, b in itertools.pairwise(terms)
    )
    return len(terms) - sum(touching)


def count_errors(text: str, hypothesis: str, spell_numbers: bool = True) -> tuple[int, int]:
    """How many words were replaced, left out or put in, and how many words the text has."""
    found = differences(text, hypothesis, spell_numbers)
    errors = sum(max(_count_words(x.written), _count_words(x.heard)) for x in found)
    return errors, _count_words(terms_of(text))


def word_error(
    texts: Iterable[str], hypotheses: Iterable[str], spell_numbers: bool = True
) -> float:
    """The errors of all the pairs, as a share of the words of all the texts."""
    counts = [count_errors(*pair, spell_numbers) for pair in zip(texts, hypotheses, strict=True)]
    return sum(errors for errors, _ in counts) / max(sum(words for _, words in counts), 1)
