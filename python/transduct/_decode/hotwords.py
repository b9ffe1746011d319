"""Hotwords as token sequences, spelt by whichever tokenizer the caller has."""

import itertools
from collections.abc import Iterable
from typing import Any

from transduct import _core
from transduct._runtime.arguments import integers
from transduct._text.spelling import Spelling


def _spell(text: str, spelling: Spelling | None) -> list[int]:
    if spelling is None:
        raise TypeError(f"the hotword {text!r} is text, so it needs a tokenizer")
    refusal = f"the tokenizer can't spell the hotword {text!r}"
    try:
        tokens = spelling.tokens(text)
    except (LookupError, ValueError) as error:
        raise ValueError(f"{refusal}: {error}") from error
    if not tokens:
        raise ValueError(refusal)
    if spelling.is_added_token(text):
        return tokens[-1:]  # Drops any token for a space, which the model may not emit before it.
    if len(tokens) > _core.max_hotword_tokens:
        raise ValueError(
            f"the hotword {text!r} has {len(tokens)} tokens; "
            f"the limit is {_core.max_hotword_tokens}"
        )
    return tokens


def _tokens_of(phrase: Any, name: str, spelling: Spelling | None) -> list[int]:
    if isinstance(phrase, bytes | bytearray):  # They would pass for a sequence of tokens.
        raise TypeError(f"{name} is bytes; decode it to text, or give a list of tokens")
    return _spell(phrase, spelling) if isinstance(phrase, str) else integers(phrase, name)


def list_hotwords(hotwords: Any) -> list[Any]:
    """The phrases of any iterable, or none for None."""
    if hotwords is None:
        return []
    if isinstance(hotwords, str | bytes | dict) or not isinstance(hotwords, Iterable):
        raise TypeError(f"hotwords must be a list of phrases, not {type(hotwords).__name__}")
    phrases = list(itertools.islice(hotwords, _core.max_hotwords + 1))
    if len(phrases) > _core.max_hotwords:
        raise ValueError(f"there are too many hotwords; the limit is {_core.max_hotwords}")
    return phrases


def hotword_tokens(hotwords: Any, tokenizer: Any) -> list[list[int]]:
    """Each phrase's tokens. The extension checks them against the model."""
    phrases, spelling = list_hotwords(hotwords), None
    if tokenizer is not None and any(isinstance(phrase, str) for phrase in phrases):
        spelling = tokenizer if isinstance(tokenizer, Spelling) else Spelling(tokenizer)
    return [_tokens_of(phrase, f"hotwords[{i}]", spelling) for i, phrase in enumerate(phrases)]
