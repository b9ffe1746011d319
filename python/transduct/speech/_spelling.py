"""Between words as people write them and a model's tokens."""

import bisect
import functools
import itertools
import re
import reprlib
import string
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from tokenizers.models import WordLevel

from transduct._decode.hotwords import hotword_tokens, without_added_tokens
from transduct.speech._words import WordTokens

# Typographic marks, and the marks of a typewriter that models are trained on.
_PLAIN_MARKS = {
    **dict.fromkeys(map(ord, "\u2018\u2019\u201a\u201b\u02bc\u00b4`"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d\u201e\u201f"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"), "-"),
}
_INVISIBLE = ("Cc", "Cf")  # Unicode's categories of controls, soft hyphens, zero-width spaces...
_CONTROL_TOKEN = re.compile(r"<.+>")  # Such as <unk> and <|en|>.
_PART_OF_A_CHARACTER = "\ufffd"  # What a token of a byte-level tokenizer can decode to.


def _plain(word: str) -> str:
    """One spelling for all the ways to type a word."""
    visible = "".join(x for x in word if unicodedata.category(x) not in _INVISIBLE)
    return unicodedata.normalize("NFKC", visible.translate(_PLAIN_MARKS))


def _is_spoken(text: str) -> bool:
    """Whether it has more than punctuation and white space."""
    return any(x.isalnum() or x == "%" or unicodedata.category(x) == "Sc" for x in text)


def _word(text: str, spoken: list[int], pieces: Sequence[str]) -> WordTokens:
    """`pieces` has the text of each token."""
    follows_space = bool(spoken) and spoken[0] > 0 and not pieces[spoken[0] - 1].strip()
    return WordTokens(text, spoken, follows_space)


class Speller:
    """Takes a tokenizer of transformers."""

    def __init__(self, tokenizer: Any, blank: int) -> None:
        self._original = tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        self._controls = {blank, *tokenizer.all_special_ids}
        self._controls |= {i for i, x in added.items() if _CONTROL_TOKEN.fullmatch(x.content)}
        self._tokenizer = without_added_tokens(self._original)  # So "<blank>" is text too.
        self._stand_in = functools.cache(self._find_stand_in)

    def _can_spell(self, text: str) -> bool:
        """What a tokenizer lacks, it gives as a control token or leaves out."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return self._controls.isdisjoint(tokens) and bool(self._tokenizer.decode(tokens).strip())

    def _find_stand_in(self, text: str) -> str:
        """The nearest to a character, or a word, that the tokenizer can spell, or nothing."""
        parts = unicodedata.normalize("NFD", text)
        unaccented = "".join(x for x in parts if not unicodedata.combining(x))
        choices = text, text.lower(), unaccented, unaccented.lower(), unaccented.upper()
        return next(filter(self._can_spell, choices), "")

    def _spellable(self, word: str) -> str:
        """The word without what the tokenizer lacks."""
        if isinstance(self._tokenizer.model, WordLevel):
            return self._stand_in(word) or self._stand_in(word.strip(string.punctuation))
        return "".join(map(self._stand_in, word))

    def hotwords(self, phrases: Sequence[str]) -> list[list[int]]:
        """Each phrase's tokens. A phrase that can't be spelt is a ValueError."""
        plain = [" ".join(map(_plain, phrase.split())) for phrase in phrases]
        return hotword_tokens([phrase for phrase in plain if phrase.strip()], self._tokenizer)

    def spell(self, words: Sequence[str]) -> tuple[list[int], list[WordTokens]]:
        """The tokens of a transcript, and where each word is among them."""
        plain = [_plain(word) for word in words]
        if "".join(plain).isupper():  # A model spells capitals one by one, as in an acronym.
            plain = [word.lower() for word in plain]
        parts = [f" {word}" if _is_spoken(word) else "" for word in map(self._spellable, plain)]
        text = "".join(parts).removeprefix(" ")
        ends = [end - 1 for end in itertools.accumulate(map(len, parts))]  # Of each, in `text`.
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        usable = [token not in self._controls for token in encoding.ids]
        tokens = list(itertools.compress(encoding.ids, usable))
        pieces = [self._tokenizer.decode([token]) for token in tokens]
        spoken: list[list[int]] = [[] for _ in words]
        for position, (start, end) in enumerate(itertools.compress(encoding.offsets, usable)):
            piece = pieces[position]
            if _is_spoken(text[start:end] if _PART_OF_A_CHARACTER in piece else piece):
                spoken[bisect.bisect_right(ends, start)].append(position)
        lost = [x for x, own in zip(words, spoken, strict=True) if _is_spoken(x) and not own]
        if lost and tokens:
            warnings.warn(
                f"the model can't spell {len(lost)} of the {len(words)} words, such as "
                f"{reprlib.repr(lost[0])}, so their times are not from the sound",
                stacklevel=1,
            )
        return tokens, [_word(x, own, pieces) for x, own in zip(words, spoken, strict=True)]

    def read(self, tokens: Sequence[int]) -> list[WordTokens]:
        """The words that the tokens spell. Punctuation times a word that has nothing else."""
        if any(self._original.id_to_token(token) is None for token in tokens):
            warnings.warn("the tokenizer lacks some of the model's tokens", stacklevel=1)
        stream = DecodeStream(skip_special_tokens=True)
        pieces = [
            "" if token in self._controls else stream.step(self._original, token) or ""
            for token in tokens
        ]
        owners = [index for index, piece in enumerate(pieces) for _ in piece]  # Of each character.
        found = []
        for word in re.finditer(r"\S+", "".join(pieces)):
            own = list(dict.fromkeys(owners[word.start() : word.end()]))
            found.append(_word(word[0], [i for i in own if _is_spoken(pieces[i])] or own, pieces))
        return found
