"""One interface to the tokenizers of transformers, tokenizers, NeMo and SentencePiece."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transduct._arrays.frameworks import is_instance

WORD_START = "\u2581"  # SentencePiece's mark for the space before a word.
_CONTROL_TOKEN = re.compile(r"<\|.+\|>")  # Such as <|en|>, which is not always declared special.
_PRIVATE_CHARACTERS = 0xF0000  # The first of a plane that Unicode leaves to programs.


@dataclass(frozen=True)
class Tokenizer:
    """What spelling needs of a tokenizer.

    Attributes:
        decode: None if the tokenizer can't be read back, so that its spelling must be trusted.
        controls: The tokens that are not text, such as the blank and `<unk>`. It may hold None,
            for one that the tokenizer lacks.
        added: Finds the added tokens that are text, whose characters need no tokens of their own.
            It is None if there are none, or they are not known.
        knows_only_words: Whether it can't spell a word from its characters.
    """

    encode: Callable[[str], Any]
    decode: Callable[[list[int]], str] | None = None
    controls: frozenset[int | None] = frozenset()
    added: re.Pattern[str] | None = None
    knows_only_words: bool = False


def _pattern(tokens: list[str]) -> re.Pattern[str]:
    """A pattern that finds these tokens, the longest first. Its one group makes `split` keep them.

    A token that begins with the mark of a word's start is found, without the mark, only there.
    """
    choices = (
        rf"(?<!\S){re.escape(x[1:])}" if x.startswith(WORD_START) else re.escape(x)
        for x in sorted(tokens, key=len, reverse=True)
    )
    return re.compile(f"({'|'.join(choices)})")


def _from_backend(backend: Any, reserved: set[int | None], blank: int | None) -> Tokenizer:
    """Makes `backend` spell as SentencePiece does, and so as the model was trained.

    A `tokenizers.Tokenizer` cuts its added tokens out of the text and spells the rest in parts,
    which moves spaces. Parakeet's digits are such tokens: "Area 51" becomes "Area51", and "15th"
    "15 th". In the copy made here each added token is a private character, which cuts nothing.
    `reserved` has the control tokens that the caller knows of.
    """
    layout = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    model, controls = layout["model"], {*reserved, blank}
    controls.add(model.get("unk_id", backend.token_to_id(model.get("unk_token") or "")))
    for token in layout["added_tokens"]:
        # A blank other than 0 is the last of a model's own tokens. Those after it are text.
        is_from_user = blank and token["id"] > blank
        if not is_from_user and (token["special"] or _CONTROL_TOKEN.fullmatch(token["content"])):
            controls.add(token["id"])
    added = {x["content"]: x["id"] for x in layout["added_tokens"] if x["id"] not in controls}
    added.pop(WORD_START, None)  # The mark alone has no text to find.
    private = {text: chr(_PRIVATE_CHARACTERS + index) for index, text in enumerate(added)}
    pattern = _pattern(list(added)) if added else None
    # Only a BPE that starts from plain characters, not bytes or affixes, can take private ones.
    has_characters = model["type"] == "BPE" and "ByteLevel" not in str(layout["pre_tokenizer"])
    has_characters &= not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if has_characters:
        layout["added_tokens"] = []
        for text, character in private.items():
            model["vocab"][character] = added[text]
            # The token includes its space, so a merge joins the mark to the private character.
            if text.startswith(WORD_START) and WORD_START in model["vocab"]:
                model["vocab"][WORD_START + character] = added[text]
                model["merges"].append([WORD_START, character])
    else:
        # If the base vocabulary has every added token, none need be cut out. Otherwise all must
        # remain added tokens, since dropping some would renumber the others.
        has_new = any(backend.model.token_to_id(text) is None for text in added)
        layout["added_tokens"] = layout["added_tokens"] if has_new else []
    copy = type(backend).from_str(json.dumps(layout))

    def character_of(match: re.Match[str]) -> str:
        starts_word = not match.string[match.start() - 1 : match.start()].strip()
        return (starts_word and private.get(WORD_START + match[0])) or private[match[0]]

    def encode(text: str) -> list[int]:
        text = pattern.sub(character_of, text) if pattern and has_characters else text
        return list(copy.encode(text, add_special_tokens=False).ids)

    def decode(tokens: list[int]) -> str:
        return str(backend.decode(tokens, skip_special_tokens=False))

    return Tokenizer(encode, decode, frozenset(controls), pattern, model["type"] == "WordLevel")


def adapt(tokenizer: Any, blank: int | None = None) -> Tokenizer:
    """Wraps a tokenizer, a processor that has one, or a function from text to tokens."""
    if hasattr(tokenizer, "text_to_ids"):  # NeMo's.
        unknown = getattr(tokenizer, "unk_id", None)
        return Tokenizer(tokenizer.text_to_ids, tokenizer.ids_to_text, frozenset([unknown]))
    if is_instance(tokenizer, "tokenizers", "Tokenizer"):
        return _from_backend(tokenizer, set(), blank)
    if hasattr(tokenizer, "convert_ids_to_tokens"):  # transformers'.
        reserved = {getattr(tokenizer, f"{x}_token_id", None) for x in ("unk", "pad", "bos", "eos")}
        if is_instance(getattr(tokenizer, "backend_tokenizer", None), "tokenizers", "Tokenizer"):
            return _from_backend(tokenizer.backend_tokenizer, reserved, blank)
        return Tokenizer(
            lambda text: tokenizer.encode(text, add_special_tokens=False),
            # Its own `decode` may merge repeated tokens, as is right for CTC alone.
            lambda x: tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(x)),
            frozenset(reserved),
        )
    if hasattr(tokenizer, "encode_as_ids"):  # SentencePiece's.
        plain = {"add_bos": False, "add_eos": False, "enable_sampling": False}
        return Tokenizer(
            lambda text: tokenizer.encode_as_ids(text, **plain),
            tokenizer.decode,
            frozenset([tokenizer.unk_id()]),
        )
    if hasattr(tokenizer, "tokenizer"):  # A processor.
        return adapt(tokenizer.tokenizer, getattr(tokenizer, "blank_token_id", blank))
    if hasattr(tokenizer, "encode") and not isinstance(tokenizer, str):
        return Tokenizer(tokenizer.encode)
    if callable(tokenizer):
        return Tokenizer(tokenizer)
    raise TypeError(
        "tokenizer must be a tokenizer, or a function from text to tokens, "
        f"not {type(tokenizer).__name__}"
    )
