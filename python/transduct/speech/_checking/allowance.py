"""The allowance of a difference: how much loss it may cost and still be the model's mistake.

A model that mishears writes something that sounds like what was said, and is unsure of it. It
seldom invents a word, or passes over one. The allowances are in nats, and were set on Parakeet's
readings of telephone prompts in four languages, clean and in noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from transduct.speech._letters import letters, scripts_of
from transduct.speech._numbers import spellings
from transduct.speech._word_error import Difference, Term

_WORDS_ON_ONE_SIDE = 4.5  # The text lacks words that were heard, or has words where none was.
_OTHER_WORDS = 10.5  # The two sides have different words.
_UNEVEN_WORDS = 7.0  # The two sides have different words, and one side has far more.
_UNEVEN_LETTERS = 8  # "Far more" means this many letters more.
_FURTHER_WORD = 2.5  # Added for each further word, since hard speech costs something in each.
_DOUBT = 8.0  # Added if the model has no confidence in its own words.
_LIKENESS = 28.0  # Added if the two sides have all their letters in common.
_UNLIKE_SHARE = 0.6  # If this share of their letters differs, two sides have nothing in common.
# In a line of this few words the model may mistake the language, which adds this.
_FEW_WORDS, _NO_CONTEXT = 2, 6.0
_OTHER_SCRIPT = 10.0  # Added for two scripts, whose words may sound alike with no letter in common.
_SKIPPED_LETTER = 0.8  # For each letter, where the model passed over voice that could hold them.
_SECONDS_A_LETTER = 0.03  # Nobody speaks faster.
# A written letter that the model lacks may be a syllable of this many letters.
_MOST_HEARD_LETTERS = 6
# Words stand for a number if at most this share of its spelling's letters differs.
_NUMBER_SHARE = 0.4
_MOST_NUMBER_DIGITS = 12


class Context(NamedTuple):
    """What the model's output shows round a difference."""

    confidence: float  # The lowest confidence of the heard words.
    wordless_voice: float  # The seconds of voice there, if no word was heard.
    line_words: int  # The number of words in the text or the hypothesis, whichever has more.


class Spelt(NamedTuple):
    """The letters of each side of a difference, and the edit distance between them."""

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
    """The difference as letters. A number is spelt out if the other side has it in words."""
    written, heard = (letters("".join(term.key for term in x)) for x in difference[:2])
    in_words = _nearest_spelling(difference.written, heard)
    written, heard = letters(in_words), letters(_nearest_spelling(difference.heard, written))
    if written == heard and written.isdecimal():  # Only a decimal point tells the two apart.
        return Spelt(written, heard, 1, in_words)
    return Spelt(written, heard, _edits(written, heard), in_words)


def _for_another_language(context: Context) -> float:
    return _OTHER_SCRIPT + _NO_CONTEXT * (context.line_words <= _FEW_WORDS)


def _for_other_words(difference: Difference, spelt: Spelt, context: Context) -> float:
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
        + _DOUBT * (1 - context.confidence)
        + _LIKENESS * max(1 - share / _UNLIKE_SHARE, 0)
        + _for_another_language(context) * (len(scripts) == 2 and all(scripts) and not is_uneven)
    )


def could_be_said(spelt: Spelt, context: Context) -> bool:
    """Whether the speech is of about the length of written words that the model can't spell."""
    if not spelt.heard:
        return context.wordless_voice >= _SECONDS_A_LETTER * len(spelt.written)
    return len(spelt.heard) <= _MOST_HEARD_LETTERS * len(spelt.written)


def allowance(difference: Difference, spelt: Spelt, context: Context) -> float:
    """The loss in nats above which the difference is blamed on the text."""
    if spelt.written == spelt.heard:  # One side has a decimal point, which is said as a word.
        return _WORDS_ON_ONE_SIDE
    if difference.written and difference.heard:
        return _for_other_words(difference, spelt, context)
    if difference.written and context.wordless_voice >= _SECONDS_A_LETTER * len(spelt.written):
        no_context = _for_another_language(context) * (context.line_words <= _FEW_WORDS)
        return _OTHER_WORDS + _SKIPPED_LETTER * len(spelt.written) + no_context
    return _WORDS_ON_ONE_SIDE
