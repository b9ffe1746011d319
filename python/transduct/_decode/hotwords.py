"""Hotwords as token sequences, spelt by whichever tokenizer the caller has."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from transduct import _core
from transduct._arrays.frameworks import is_instance
from transduct._runtime.arguments import integers


class _Speller(NamedTuple):
    encode: Callable[[str], Any]
    decode: Callable[[list[int]], str] | None = None
    unknown: int | None = None  # The token of whatever it can't spell.


def _speller(tokenizer: Any) -> _Speller:
    if hasattr(tokenizer, "text_to_ids"):  # NeMo's.
        unknown = getattr(tokenizer, "unk_id", None)
        return _Speller(tokenizer.text_to_ids, tokenizer.ids_to_text, unknown)
    if is_instance(tokenizer, "tokenizers", "Tokenizer"):

        def encode(text: str) -> list[int]:
            encoding = tokenizer.encode(text, add_special_tokens=False)
            return list(itertools.compress(encoding.ids, encoding.attention_mask))  # No padding.

        return _Speller(encode, tokenizer.decode)
    if hasattr(tokenizer, "convert_ids_to_tokens"):  # transformers'.

        def decode(tokens: list[int]) -> str:
            # Its own `decode` may merge repeated tokens, as is right for CTC alone.
            return str(tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(tokens)))

        return _Speller(
            lambda text: tokenizer.encode(text, add_special_tokens=False),
            decode,
            tokenizer.unk_token_id,
        )
    if hasattr(tokenizer, "encode_as_ids"):  # SentencePiece's.
        plain = {"add_bos": False, "add_eos": False, "enable_sampling": False}
        return _Speller(
            lambda text: tokenizer.encode_as_ids(text, **plain),
            tokenizer.decode,
            tokenizer.unk_id(),
        )
    if hasattr(tokenizer, "tokenizer"):  # A processor.
        return _speller(tokenizer.tokenizer)
    if hasattr(tokenizer, "encode") and not isinstance(tokenizer, str):
        return _Speller(tokenizer.encode)
    if callable(tokenizer):
        return _Speller(tokenizer)
    raise TypeError(
        "tokenizer must be a tokenizer, or a function from text to tokens, "
        f"not {type(tokenizer).__name__}"
    )


def _letters(text: str) -> str:
    """`text` without the differences that tokenizers are free to make."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _spell(text: str, speller: _Speller | None) -> list[int]:
    if speller is None:
        raise TypeError(f"the hotword {text!r} is text, so it needs a tokenizer")
    refusal = f"the tokenizer can't spell the hotword {text!r}"
    try:
        tokens = integers(speller.encode(" ".join(text.split())), f"the tokens of {text!r}")
    except (LookupError, ValueError) as error:
        raise ValueError(f"{refusal}: {error!r}") from error
    if not tokens or speller.unknown in tokens:
        raise ValueError(refusal)
    if speller.decode is not None and _letters(speller.decode(tokens)) != _letters(text):
        raise ValueError(f"{refusal}: its tokens read {speller.decode(tokens)!r}")
    if len(tokens) > _core.max_hotword_tokens:
        raise ValueError(
            f"the hotword {text!r} has {len(tokens)} tokens; "
            f"the limit is {_core.max_hotword_tokens}"
        )
    return tokens


def _tokens_of(phrase: Any, name: str, speller: _Speller | None) -> list[int]:
    if isinstance(phrase, bytes | bytearray):  # They would pass for a sequence of tokens.
        raise TypeError(f"{name} is bytes; decode it to text, or give a list of tokens")
    return _spell(phrase, speller) if isinstance(phrase, str) else integers(phrase, name)


def hotword_tokens(hotwords: Any, tokenizer: Any) -> list[list[int]]:
    """Each phrase's tokens. The extension checks them against the model."""
    if hotwords is None:
        return []
    if isinstance(hotwords, str | bytes | dict) or not isinstance(hotwords, Iterable):
        raise TypeError(f"hotwords must be a list of phrases, not {type(hotwords).__name__}")
    phrases = list(itertools.islice(hotwords, _core.max_hotwords + 1))
    if len(phrases) > _core.max_hotwords:
        raise ValueError(f"there are too many hotwords; the limit is {_core.max_hotwords}")
    has_text = any(isinstance(phrase, str) for phrase in phrases)
    speller = _speller(tokenizer) if has_text and tokenizer is not None else None
    return [_tokens_of(phrase, f"hotwords[{i}]", speller) for i, phrase in enumerate(phrases)]
