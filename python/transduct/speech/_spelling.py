"""Converts between words as people write them and a model's tokens."""

import bisect
import itertools
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from transduct._text.spelling import Spelling, folded
from transduct.speech._hotwords import spell_hotwords
from transduct.speech._notices import warn
from transduct.speech._scripts import tokens_outside
from transduct.speech._words import WordTokens

REPLACEMENT_MARK = "\ufffd"  # Stands for a character that the model heard but has no token for.


def _is_spoken(text: str) -> bool:
    """Whether the text has more than punctuation and white space."""
    return any(
        x.isalnum() or x in ("%", REPLACEMENT_MARK) or unicodedata.category(x) == "Sc" for x in text
    )


def _length(text: str) -> int:
    return len(folded(text))


def _word(text: str, spoken: list[int], pieces: Sequence[str]) -> WordTokens:
    """`spoken` has the positions of the word's spoken tokens, and `pieces` every token's text."""
    follows_space = bool(spoken) and spoken[0] > 0 and not pieces[spoken[0] - 1].strip()
    return WordTokens(text, spoken, follows_space)


class Speller(Spelling):
    """A `Spelling` that also knows which tokens make each word. Takes transformers' tokenizer."""

    def __init__(self, tokenizer: Any, blank: int) -> None:
        super().__init__(tokenizer, blank)
        self._backend = tokenizer.backend_tokenizer
        self._unknown = tokenizer.unk_token_id

    def vocabulary(self) -> dict[int, str]:
        """The text of each token that has one, without the space before it."""
        tokens = sorted(set(self._backend.get_vocab().values()) - self.controls)
        return {x: self._backend.decode([x], skip_special_tokens=False).strip() for x in tokens}

    def outside(self, scripts: str | Iterable[str] | None) -> list[int]:
        """The tokens to suppress, so that the model keeps to the scripts. None allows all."""
        return [] if scripts is None else tokens_outside(scripts, self.vocabulary())

    def hotwords(self, phrases: Any) -> list[list[int]]:
        """The token sequences to favour, for phrases as people type them."""
        return spell_hotwords(phrases, self)

    def kind(self, token: int) -> tuple[str, bool, bool]:
        """The token's text, whether it begins a word, and whether it is more than punctuation."""
        # The decoder drops a text's first space, so the token is read after a copy of itself.
        piece = self._pieces([token, token])[1]
        is_byte = token not in self.controls and not piece  # It is only a part of a character.
        return piece, piece[:1].isspace(), is_byte or _is_spoken(piece)

    def _is_unknown(self, token: int) -> bool:
        return token == self._unknown or (
            token not in self.controls and self._backend.id_to_token(token) is None
        )

    def _pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds. Of a character's bytes, the last adds the character."""
        stream = DecodeStream(skip_special_tokens=False)
        pieces = []
        for token in tokens:
            if self._is_unknown(token):
                # The decoder drops a text's first space, so it must see this token.
                stream.step(self._backend, token)
                pieces.append(REPLACEMENT_MARK)
            else:
                is_text = token not in self.controls
                pieces.append((is_text and stream.step(self._backend, token)) or "")
        return pieces

    def spell(self, words: Sequence[str]) -> tuple[list[int], list[WordTokens]]:
        """The tokens of a transcript, by the nearest spelling, and each word's place in them."""
        is_shouted = "".join(words).isupper()  # A model spells capitals one by one.
        nearest = (self.nearest(word.lower() if is_shouted else word) for word in words)
        parts = [word if _is_spoken(word) else "" for word in nearest]
        tokens = self.tokens(" ".join(parts))
        pieces = self._pieces(tokens)
        # The pieces spell the same characters as the parts, but for spaces, so counting characters
        # finds each token's word.
        ends = list(itertools.accumulate(map(_length, parts)))
        spoken: list[list[int]] = [[] for _ in words]
        start = 0
        for position, piece in enumerate(pieces):
            is_byte = not piece and REPLACEMENT_MARK in self._backend.decode([tokens[position]])
            if is_byte or _is_spoken(piece):
                spoken[bisect.bisect_right(ends, start)].append(position)
            start += _length(piece)
        lost = [x for x, own in zip(words, spoken, strict=True) if _is_spoken(x) and not own]
        if lost and tokens:
            warnings.warn(
                f"the model can't spell {len(lost)} of the {len(words)} words, such as "
                f"{reprlib.repr(lost[0])}, so their times are not from the sound",
                stacklevel=1,
            )
        return tokens, [_word(x, own, pieces) for x, own in zip(words, spoken, strict=True)]

    def warn_of_unknown(self, text: str, subject: object = None) -> None:
        """Warn if a text that `read` gave has replacement marks. `subject` is its recording."""
        words = [word for word in text.split() if REPLACEMENT_MARK in word]
        if words:
            warn(
                subject,
                f"the model heard characters that it has no token for, as in {words[0][:40]!r}; "
                f"{REPLACEMENT_MARK} stands for them",
            )

    def read(self, tokens: Sequence[int], warns: bool = True) -> list[WordTokens]:
        """The words that the tokens spell.

        A word of punctuation alone is timed by that punctuation. With `warns`, an unknown token
        gives a warning.
        """
        pieces = self._pieces(tokens)
        if warns:
            self.warn_of_unknown("".join(pieces))
        # The position of each character's token.
        owners = [index for index, piece in enumerate(pieces) for _ in piece]
        found = []
        for word in re.finditer(r"\S+", "".join(pieces)):
            own = list(dict.fromkeys(owners[word.start() : word.end()]))
            found.append(_word(word[0], [i for i in own if _is_spoken(pieces[i])] or own, pieces))
        return found
