"""Hotwords as people type them: in any letter case, with weights, or beyond the model's letters."""

import re
import string
import warnings
from typing import Any

from transduct import _core
from transduct._decode.hotwords import hotword_tokens, list_hotwords
from transduct._text.spelling import Spelling, folded

_NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[-+]?\d+)?"
# Other tools write "Digium :3.0", "Digium|3" or a column of numbers. "John 3:16" has no weight.
_WEIGHT = re.compile(
    rf"(?:[\t|^]|\s:|(?<!\d)[:;=]|(?<!\d),(?!\s)|[(\[](?=\d+\.\d))\s*{_NUMBER}[)\]]?\s*$"
)
_LAST_NUMBER = re.compile(rf"\s({_NUMBER})\s*$")
_LONGEST_ENDING = 40  # The characters at a phrase's end in which a weight is looked for.
_LONGEST_INITIALS = 2  # "US" and "IT" must not favour "us" and "it".


class HotwordError(ValueError):
    """The hotwords can't be used as they are."""


def _check_weights(phrases: list[str]) -> None:
    """Refuses a clear weight. Warns of a last number with a point, or on every phrase."""
    for phrase in phrases:
        if _WEIGHT.search(phrase[-_LONGEST_ENDING:]):
            raise HotwordError(
                f"the hotword {phrase!r} ends in a weight, but all hotwords are favoured alike: "
                "give the phrase alone"
            )
    numbers = {x: found[1] for x in phrases if (found := _LAST_NUMBER.search(x[-_LONGEST_ENDING:]))}
    is_column = len(numbers) == len(set(phrases)) > 1
    doubtful = [phrase for phrase, number in numbers.items() if is_column or "." in number]
    if doubtful:
        warnings.warn(
            f"the number that ends a hotword such as {doubtful[0]!r} is taken as part of the "
            "phrase, not as a weight",
            stacklevel=1,
        )


def _other_cases(phrase: str) -> list[str]:
    """The other letter cases in which the model may write a phrase. One in mixed case has none."""
    is_shouted = phrase.isupper() and sum(map(str.isalpha, phrase)) > _LONGEST_INITIALS
    if is_shouted or phrase.islower():
        return [string.capwords(phrase), phrase.capitalize(), phrase.lower()]
    return []


def _nearest(phrase: str, spelling: Spelling) -> str:
    """The nearest spelling that the model has, or "" if only punctuation would be left."""
    near = spelling.nearest(phrase)
    return near if any(map(str.isalnum, near)) or near == spelling.written(phrase) else ""


def _gist(phrase: str) -> str:
    """The phrase without letter case, spaces and apostrophes, whose change deserves no warning."""
    return folded(phrase).replace("'", "")


def _warn_of_changes(changed: dict[str, str]) -> None:
    shown = [f"{x!r} as {y!r}" if y else f"{x!r} not at all" for x, y in list(changed.items())[:10]]
    more = f", and {len(changed) - len(shown)} more" if len(changed) > len(shown) else ""
    warnings.warn(
        f"the model lacks characters of some hotwords, so it favours {', '.join(shown)}{more}",
        stacklevel=1,
    )


def spell_hotwords(hotwords: Any, spelling: Spelling) -> list[list[int]]:
    """The token sequences to favour. A phrase is text, or tokens that are taken as they are."""
    given = list_hotwords(hotwords)
    texts = [x for x in given if isinstance(x, str) and x.strip()]
    _check_weights(texts)
    nearest = {text: _nearest(text, spelling) for text in texts}
    if texts and not any(nearest.values()):
        raise HotwordError(f"the tokenizer can't spell any of the hotwords, such as {texts[0]!r}")
    changed = {x: y for x, y in nearest.items() if _gist(y) != _gist(spelling.written(x))}
    if changed:
        _warn_of_changes(changed)
    phrases = [*filter(None, nearest.values()), *(x for x in given if not isinstance(x, str))]
    found = hotword_tokens(phrases, spelling)
    for text in filter(nearest.get, nearest):
        for other in dict.fromkeys(_other_cases(spelling.written(text))):
            tokens = spelling.tokens(spelling.nearest(other))
            if 0 < len(tokens) <= _core.max_hotword_tokens:
                found.append(tokens)
    # At the decoder's limit, the other letter cases give way to the phrases as they were typed.
    return [list(x) for x in dict.fromkeys(map(tuple, found))][: _core.max_hotwords]
