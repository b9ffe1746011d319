"""Text as a model's tokens: exactly, or as nearly as the model can."""

import functools
import reprlib
import string
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from transduct._runtime.arguments import integers
from transduct._text.characters import DOUBLE_QUOTES, approximations, equivalents
from transduct._text.tokenizers import adapt

_MOST_SHOWN = 10  # Of the characters that an error lists.


def folded(text: str) -> str:
    """`text` without what a tokenizer may change: letter case, composition and white space."""
    return "".join(unicodedata.normalize("NFD", text.casefold()).split())


def _shown(unit: str) -> str:
    return f"{unit!r} (U+{ord(unit):04X})" if len(unit) == 1 else repr(unit)


class Spelling:
    """Spells text with any tokenizer that `adapt` takes.

    A unit is a character or, where the tokenizer knows only whole words, a word.
    """

    def __init__(self, tokenizer: Any, blank: int | None = None) -> None:
        self._tokenizer = adapt(tokenizer, blank)
        self.controls = self._tokenizer.controls
        self._equivalent = functools.cache(self._find_equivalent)
        self._nearest = functools.cache(self._find_nearest)

    def _exact_tokens(self, text: str) -> list[int] | None:
        """The tokens, or None if they read as another text: a tokenizer may alter what it lacks."""
        if text.encode(errors="ignore").decode() != text:  # It has half of a surrogate pair.
            return None
        tokens = integers(self._tokenizer.encode(text), f"the tokens of {text!r}")
        decode = self._tokenizer.decode
        if not self.controls.isdisjoint(tokens):
            return None
        return tokens if decode is None or folded(decode(tokens)) == folded(text) else None

    def _first_spelt(self, choices: Iterable[str]) -> str | None:
        return next((x for x in choices if not x or self._exact_tokens(x)), None)

    def _find_equivalent(self, unit: str) -> str | None:
        """The unit as the model writes it: "" if it is dropped, and None if the model lacks it."""
        if len(unit) == 1:
            return self._first_spelt([unit, *equivalents(unit)])
        return self._first_spelt([unit, "".join(equivalents(x)[0] for x in unit)])

    def _find_nearest(self, unit: str) -> str:
        found = self._equivalent(unit)
        if found and unit in DOUBLE_QUOTES and found not in DOUBLE_QUOTES:
            return ""  # A model that never learnt double quotes is unlikely to emit single ones.
        if found is None:
            forms = dict.fromkeys([unit, unit.strip(string.punctuation)])
            found = self._first_spelt(x for form in forms for x in approximations(form) if x)
        return found or ""

    def _rewrite(self, text: str, replace: Callable[[str], str]) -> str:
        """The text with single spaces, and with each unit outside the added tokens replaced."""
        words = unicodedata.normalize("NFC", text).split()
        if self._tokenizer.knows_only_words:
            return " ".join(filter(None, map(replace, words)))
        text, added = " ".join(words), self._tokenizer.added
        parts = added.split(text) if added else [text]
        # The parts at odd positions are the added tokens.
        parts[::2] = ["".join(x if x == " " else replace(x) for x in part) for part in parts[::2]]
        return " ".join("".join(parts).split())

    def missing(self, texts: Iterable[str]) -> list[str]:
        """The characters of the texts that have no token and no equivalent, in Unicode's order."""
        words: set[str] = set()
        for text in texts:
            words.update(text.split())
        joined, added = unicodedata.normalize("NFC", " ".join(words)), self._tokenizer.added
        joined = added.sub(" ", joined) if added else joined
        units = set(joined.split() if self._tokenizer.knows_only_words else joined) - {" "}
        return sorted(unit for unit in units if self._equivalent(unit) is None)

    def is_added_token(self, text: str) -> bool:
        """Whether the text is one of the tokens that were added to the tokenizer."""
        return bool(self._tokenizer.added and self._tokenizer.added.fullmatch(text))

    def written(self, text: str) -> str:
        """The text with the model's own marks. What the model lacks stays as it is."""
        return self._rewrite(text, lambda x: x if (own := self._equivalent(x)) is None else own)

    def nearest(self, text: str) -> str:
        """The text in what the model has: another letter case, no accent, or else nothing."""
        near = self._rewrite(text, self._nearest)
        if not unicodedata.is_normalized("NFC", near):  # A replacement has met a separate accent.
            near = self._rewrite(
                "".join(x for x in near if not unicodedata.combining(x)), self._nearest
            )
        return near

    def tokens(self, text: str) -> list[int]:
        """The tokens that the model would emit. What it lacks is a ValueError that shows it."""
        tokens = self._exact_tokens(" ".join(unicodedata.normalize("NFC", text).split()))
        if tokens is None:
            tokens = self._exact_tokens(self.written(text))
        if tokens is not None:
            return tokens
        missing = ", ".join(map(_shown, self.missing([text])[:_MOST_SHOWN]))
        raise ValueError(
            f"the model has no token for {missing}, in {reprlib.repr(text)}"
            if missing
            else f"the model's tokens for {reprlib.repr(text)} read as another text"
        )
