"""Puts back the space that a model leaves out beside a number.

Digits have no token with a space before them. A model may leave out the separate space token at
the start of a piece, or between the items of a list, and so write "18.16." for two numbers.
"""

from collections.abc import Iterator, Sequence

from transduct.speech._recognition.survey import Survey
from transduct.speech._runs import runs
from transduct.speech._words import Token

_NEAR_FRAMES = 2  # A token may come this much before its sound, and a full stop before its pause.
_NUMBER_PAUSE_SECONDS = 0.32  # One number may be read in groups, with shorter pauses than this.
_GROUP_DIGITS = 3  # This many digits follow a separator of thousands.


def _pause_before(survey: Survey, earlier: Token, later: Token) -> range:
    """The frames of the longest pause between the sounds of two tokens, or an empty range."""
    start, stop = int(earlier.frame), int(later.frame) + _NEAR_FRAMES + 1
    quiet = runs(~(survey.voice[start:stop] & survey.speaking[start:stop]))
    pauses = (range(start + a, start + b) for a, b in quiet if a > 0 and start + b < stop)
    return max((x for x in pauses if x.start <= later.frame), key=len, default=range(0))


def _lacks_space(survey: Survey, tokens: Sequence[Token], last: int, position: int) -> bool:
    """Whether a word begins at `position`. `last` is the position of the spoken token before it."""
    earlier, later = tokens[last], tokens[position]
    follows_digit, is_digit = earlier.text[-1:].isdigit(), later.text[:1].isdigit()
    if not (is_digit or (follows_digit and later.text[:1].isupper())):
        return False
    pause = _pause_before(survey, earlier, later)
    # Between a digit and a letter, any pause is a space.
    if not (pause and follows_digit and is_digit):
        return bool(pause)
    if position == last + 1:
        return len(pause) >= survey.frames(_NUMBER_PAUSE_SECONDS)
    # A mark stands between two digits. Only a full stop may end a number, and not if it separates
    # thousands.
    mark = tokens[position - 1]
    digits = [x.text.isdigit() for x in tokens[position : position + _GROUP_DIGITS + 1]]
    if mark.text != "." or [*digits, False].index(False) == _GROUP_DIGITS:
        return False
    # A decimal point is a spoken word, so there is voice after its token.
    return pause.start <= mark.frame + _NEAR_FRAMES and later.frame <= pause.stop + _NEAR_FRAMES


def split_at_missing_spaces(survey: Survey, tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Divides the tokens at each pause that has a number on one side, but no space."""
    start, last = 0, None  # `last` is the position of the word's latest spoken token.
    for position, token in enumerate(tokens):
        if last is not None and _lacks_space(survey, tokens, last, position):
            yield tokens[start:position]
            start = position
        if token.is_spoken or token.begins_word:
            last = position if token.is_spoken else None
    yield tokens[start:]
