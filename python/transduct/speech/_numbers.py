"""The ways to say a number, from Unicode's rules for spelling numbers out."""

import functools
import re
from typing import Any

from transduct.speech._letters import letters

# The languages of Parakeet v3, and the others of the multilingual Nemotron.
_LANGUAGES = (
    "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk "
    "ar fr_CH he hi ja ko nb pt_PT th tr vi zh"
)
_MOST_DIGITS = 15  # A longer number is read in groups.
_GROUP_DIGITS = 3  # The most digits in such a group.
# "One hundred" may be "hundred" or "a hundred". The rules give only the long form of these.
# The pattern finds that "one" in English, Russian, Ukrainian, German and Scandinavian languages.
_LEADING_ONE = re.compile(r"^(?:one |одн\w+ (?=тис|тыс)|ein ?(?=[ht])|e(?:tt?|n) ?(?=hun|tus))")
_OTHER_NAMES = {0: {"oh", "o", "nought", "нуль"}}


@functools.cache
def _rule_sets() -> list[tuple[Any, str]]:
    """The rules for cardinals, ordinals and years, in each language, gender and case."""
    from unicode_rbnf import RbnfEngine

    engines = map(RbnfEngine.for_language, _LANGUAGES.split())
    return [
        (engine, name)
        for engine in engines
        for name, rules in engine.rulesets.items()
        if name.startswith("spellout") and not rules.is_private
    ]


@functools.lru_cache(maxsize=2048)
def spellings(number: int) -> dict[str, str]:
    """Each way to say the number, in every language, keyed by its `letters`."""
    from unicode_rbnf.engine import RbnfError

    found = set(_OTHER_NAMES.get(number, ()))
    for engine, name in _rule_sets():
        try:
            spelt = "".join(engine.iter_format_number(number, name)).replace("\xad", "")
        except (RbnfError, RecursionError):  # Not every set has a rule for every number.
            continue
        found.add(spelt)
        if number >= 100 and (rest := _LEADING_ONE.sub("", spelt)) != spelt:
            found |= {rest, f"a {rest}"}
    return {letters(x): x for x in sorted(found) if letters(x).isalpha()}


def readings(written: str) -> dict[str, str]:
    """Maps the `letters` of each way to say a number, or a group of its digits, to those digits.

    "1905" may be said whole, or in groups such as "nineteen", "oh" and "five".
    """
    parts = re.findall(r"\d+", written)
    digits = "".join(parts)
    groups = {
        digits[start : start + size]
        for size in range(1, _GROUP_DIGITS + 1)
        for start in range(len(digits))
    }
    return {
        spelt: group
        for group in sorted({digits, *parts, *groups}, key=lambda x: (len(x), x))
        if len(group) <= _MOST_DIGITS and (len(group) == 1 or group[0] != "0")
        for spelt in spellings(int(group))
    }
