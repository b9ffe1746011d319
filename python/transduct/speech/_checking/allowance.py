"""How much loss a difference may cost and still be the model's mistake, not the text's.

A model that mishears writes something that sounds like what was said, and is unsure of it. It
seldom invents a word, or passes over one. The constants are nats, set on Parakeet's readings of
telephone prompts in four languages, clean and in noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from transduct.speech._letters import letters, scripts_of
from transduct.speech._numbers import spellings
from transduct.speech._word_error import Difference, Term

_WORDS_ON_ONE_SIDE = 4.5  # The text lacks words that were heard, or has words where none was.
_OTHER_WORDS = 10.5
_UNEVEN_WORDS = 7.0  # Other words, and on one side far more of them:
_UNEVEN_LETTERS = 8  # by so many letters.
_FURTHER_WORD = 2.5  # Hard speech costs something in each word.
_DOUBT = 8.0  # Added if the model has no confidence in its own words,
_LIKENESS = 28.0  # and if the two sides have all their letters in common.
_UNLIKE_SHARE = 0.6  # Of letters that differ. From here on, two sides have nothing in common.
_FEW_WORDS, _NO_CONTEXT = 2, 6.0  # In so short a line the model may not even know the language.
_OTHER_SCRIPT = 10.0  # Words in two scripts may sound alike with no letter in common.
_SKIPPED_LETTER = 0.8  # For each letter, where the model passed over voice that could hold them.
_SECONDS_A_LETTER = 0.03  # Nobody speaks faster.
_MOST_HEARD_LETTERS = 6  # For one that the model lacks, which may stand for a syllable.
_NUMBER_SHARE = 0.4  # Heard words this near to a number's spelling are an attempt at it.
_MOST_NUMBER_DIGITS = 12


class Circumstances(NamedTuple):
    """What is known of the place of a difference."""

    confidence: float  # The lowest of the heard words'.
    wordless_voice: float  # In seconds, if no word was heard.
    line_words: int  # Of the text or the hypothesis, whichever has more.


class Spelt(NamedTuple):
    """A difference as letters."""

    written: str
    heard: str
    edits: int
    in_words: str  # The written side, with its number spelt out if the model spelt it out.


def _edits(first: str, second: str) -> int:
    import jiwer

    if not first or not second:
        return len(first) + len(second)
    found = jiwer.process_characters(first, second)
    return int(found.substitutions + found.deletions + found.insertions)


def _nearest_spelling(terms: Sequence[Term], other: str) -> str:
    """The terms' keys. A lone number is spelt out, if `other` is close to a spelling of it."""
    keys = " ".join(term.key for term in terms)
    if not (keys.isdecimal() and len(keys) <= _MOST_NUMBER_DIGITS and other.isalpha()):
        return keys
    known = spellings(int(keys))
    near = [x for x in known if abs(len(x) - len(other)) <= _NUMBER_SHARE * len(x)]
    share, best = min(((_edits(x, other) / len(x), x) for x in near), default=(1.0, ""))
    return known[best] if share <= _NUMBER_SHARE else keys


def spell_out(difference: Difference) -> Spelt:
    written, heard = (letters("".join(term.key for term in x)) for x in difference[:2])
    in_words = _nearest_spelling(difference.written, heard)
    written, heard = letters(in_words), letters(_nearest_spelling(difference.heard, written))
    if written == heard and written.isdecimal():  # Only a decimal point tells the two apart.
        return Spelt(written, heard, 1, in_words)
    return Spelt(written, heard, _edits(written, heard), in_words)


def _for_another_language(place: Circumstances) -> float:
    return _OTHER_SCRIPT + _NO_CONTEXT * (place.line_words <= _FEW_WORDS)


def _for_other_words(difference: Difference, spelt: Spelt, place: Circumstances) -> float:
    counts = len(difference.written), len(difference.heard)
    surplus = abs(len(spelt.written) - len(spelt.heard))
    is_uneven = surplus >= _UNEVEN_LETTERS and counts[0] != counts[1]
    scripts = {scripts_of(spelt.written), scripts_of(spelt.heard)}
    share = spelt.edits / max(len(spelt.written), len(spelt.heard), 1)
    if spelt.written.isdecimal() and spelt.heard.isdecimal():  # 1234 is not nearly 1235.
        share = 1
    return (
        (_UNEVEN_WORDS if is_uneven else _OTHER_WORDS)
        + _FURTHER_WORD * (min(counts) - 1)
        + _DOUBT * (1 - place.confidence)
        + _LIKENESS * max(1 - share / _UNLIKE_SHARE, 0)
        + _for_another_language(place) * (len(scripts) == 2 and all(scripts) and not is_uneven)
    )


def could_be_said(spelt: Spelt, place: Circumstances) -> bool:
    """Whether the speech is of about the length of written words that the model can't spell."""
    if not spelt.heard:
        return place.wordless_voice >= _SECONDS_A_LETTER * len(spelt.written)
    return len(spelt.heard) <= _MOST_HEARD_LETTERS * len(spelt.written)


def allowance(difference: Difference, spelt: Spelt, place: Circumstances) -> float:
    """In nats."""
    if spelt.written == spelt.heard:  # One side has a decimal point, which is said as a word.
        return _WORDS_ON_ONE_SIDE
    if difference.written and difference.heard:
        return _for_other_words(difference, spelt, place)
    if difference.written and place.wordless_voice >= _SECONDS_A_LETTER * len(spelt.written):
        no_context = _for_another_language(place) * (place.line_words <= _FEW_WORDS)
        return _OTHER_WORDS + _SKIPPED_LETTER * len(spelt.written) + no_context
    return _WORDS_ON_ONE_SIDE
