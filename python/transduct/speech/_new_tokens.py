"""Gives a pretrained model more tokens."""

import collections
import copy
import json
import math
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from transduct._text.tokenizers import WORD_START
from transduct.speech._processor import Processor

if TYPE_CHECKING:
    from transduct.speech._spelling import Speller

# A new token's logit starts this many nats below that of the token whose row it copies. So the new
# token is never the likeliest before training, and takes few steps to become so.
_NEW_LOGIT_MARGIN = 3.0


def _requested(tokens: Iterable[str], processor: Processor) -> list[str]:
    """The tokens that the model lacks, once each, as the tokenizer writes them."""
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise TypeError(f"tokens must be a list of str, not {type(tokens).__name__}")
    known, new = processor.tokenizer.get_vocab(), []
    for token in tokens:
        if not isinstance(token, str):
            raise TypeError(f"a token must be a str, not {type(token).__name__}")
        piece = unicodedata.normalize("NFC", token)
        piece = WORD_START + piece[1:] if piece.startswith(" ") else piece
        text = piece.removeprefix(WORD_START)
        if text.split() != [text] or WORD_START in text or not _is_unicode(text):
            raise ValueError(f"the token {token!r} must be a word or a part of one")
        if piece not in known:
            new.append(piece)
        elif known[piece] in processor.speller.controls:
            raise ValueError(f"{token!r} is one of the model's control tokens, so it can't be text")
    return list(dict.fromkeys(new))


def _is_unicode(text: str) -> bool:
    return not any(unicodedata.category(x) == "Cs" for x in text)


def _extended(tokenizer: Any, pieces: list[str]) -> Any:
    """A copy of transformers' tokenizer, in which the pieces get the next token numbers.

    A single character joins the base vocabulary, where even transformers' own processor spells it
    right. Longer pieces, and characters that the normaliser would change, become added tokens.
    """
    backend = tokenizer.backend_tokenizer
    layout = json.loads(backend.to_str())
    is_bpe = layout["model"]["type"] == "BPE"
    if is_bpe:  # Otherwise the library would number the added tokens anew, the blank among them.
        layout["model"]["vocab"] |= {x["content"]: x["id"] for x in layout["added_tokens"]}
    for number, piece in enumerate(pieces, len(tokenizer)):
        is_normal = not backend.normalizer or backend.normalizer.normalize_str(piece) == piece
        if is_bpe:
            layout["model"]["vocab"][piece] = number
        if not (is_bpe and is_normal and len(piece) == 1):
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
            token = {"id": number, "content": piece, "normalized": is_normal}
            layout["added_tokens"].append(token | flags)
    extended = copy.copy(tokenizer)
    extended._tokenizer = type(backend).from_str(json.dumps(layout))
    return extended


def _check_spelling(speller: "Speller", pieces: list[str], first: int) -> None:
    for number, piece in enumerate(pieces, first):
        text = piece.removeprefix(WORD_START)
        is_spelt = not speller.missing([text]) and speller.written(text) == text
        # At the start of a word, the tokenizer prefers the same piece with a space, if that is new
        # too.
        if not is_spelt or (number not in speller.tokens(text) and WORD_START + text not in pieces):
            raise ValueError(f"the model's tokenizer can't take the token {piece!r}")


def _sound_of(character: str) -> str:
    """A Latin letter for a letter of another script, from its name: "GEORGIAN LETTER BAN" is b."""
    name = unicodedata.name(character, "").partition(" WITH ")[0]
    is_named = character.isalpha() and (" LETTER " in name or " SYLLABLE " in name)
    return name.split()[-1][0].lower() if is_named else ""


def _nearest_tokens(piece: str, processor: Processor, vocabulary: dict[int, str]) -> list[int]:
    """The old tokens that spell most nearly the same. There is at least one.

    Unknown punctuation is taken for a comma. The last resort is the shortest token whose first
    character is nearest in Unicode.
    """
    speller, tokenizer, text = processor.speller, processor.tokenizer, piece.lstrip(WORD_START)
    near = "".join(speller.nearest(x) or speller.nearest(_sound_of(x)) for x in text)
    if not near and not any(map(str.isalnum, text)):
        near = speller.nearest(",")
    tokens = [token for token in speller.tokens(near) if vocabulary[token]]
    if not tokens:
        distances = {i: abs(ord(x[0]) - ord(text[0])) for i, x in vocabulary.items() if x}
        return [min(distances, key=lambda i: (len(vocabulary[i]), distances[i]))]
    # The piece has no space before it, so its first old token should have none either.
    if piece == text:
        inside = tokenizer.backend_tokenizer.token_to_id(vocabulary[tokens[0]])
        tokens[0] = tokens[0] if inside is None else inside
    return tokens


def add_tokens(model: Any, processor: Processor, tokens: Iterable[str]) -> list[str]:
    """Give a model and its processor new tokens, in place, and return those that were new.

    Every trained row, the blank and the durations are kept. A new row starts from that of the
    nearest old token, a little less likely, so the model hears what it heard until it is trained.
    Make the optimizer afterwards. A request that is refused changes nothing.

    Args:
        model: A transducer of transformers, fused or not.
        processor: Its `Processor`.
        tokens: Characters, longer pieces, or tags such as "<hash>". Each serves anywhere in a word,
            unless it begins with a space. Those that the model has are passed over.
    """
    from transduct._models.transformers_base.vocabulary import add_rows, check_growable
    from transduct.speech._spelling import Speller

    check_growable(model)
    if not isinstance(processor, Processor):
        name = type(processor).__name__
        raise TypeError(f"processor must be a transduct.speech.Processor, not a {name}")
    count = model.config.vocab_size
    if len(processor.tokenizer) != count:
        raise ValueError(
            f"the processor has {len(processor.tokenizer)} tokens but the model has {count}, so "
            "they do not belong together"
        )
    pieces = _requested(tokens, processor)
    if not pieces:
        return []
    extended = _extended(processor.tokenizer, pieces)
    _check_spelling(Speller(extended, processor.blank_token_id), pieces, count)
    vocabulary = processor.speller.vocabulary()
    nearest = [_nearest_tokens(piece, processor, vocabulary) for piece in pieces]
    # A piece is emitted where its first old token would be, and leaves the state of its last.
    firsts, lasts = [x[0] for x in nearest], [x[-1] for x in nearest]
    # The copies of one old token must together take little of its probability.
    copies = collections.Counter(firsts)
    add_rows(model, lasts, firsts, [_NEW_LOGIT_MARGIN + math.log(copies[x]) for x in firsts])
    processor.tokenizer._tokenizer = extended.backend_tokenizer
    return [piece.replace(WORD_START, " ") for piece in pieces]
