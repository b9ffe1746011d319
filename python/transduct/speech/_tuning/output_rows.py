"""Keeps training from unlearning other scripts, and makes it learn new tokens faster.

Text in one script teaches a model that no other script ever occurs, and it then writes English in
Cyrillic. So during a step, the logits of the foreign tokens, whose scripts the text lacks, are
lowered. That explains their absence, so the weights need not (logit adjustment; Menon et al.,
2021).
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from transduct.speech._letters import script_of, scripts_of
from transduct.speech._processor import Processor

_LOWERED_NATS = 3.0  # More would keep the model from learning to leave those scripts.
_SILENCING_NATS = 100.0
_RARE_SCRIPT = 0.05  # A script is rare if it has at most this share of the text's letters.
_NEW_ROW_SPEED = 10  # A new token starts far below the old ones that it must displace.


def foreign_tokens(texts: Sequence[str], processor: Processor) -> list[int]:
    """The tokens that no text has, and whose letters are all of scripts that are rare in them."""
    characters = collections.Counter(x for text in texts for x in text)
    letters: collections.Counter[str] = collections.Counter()
    for character, count in characters.items():
        letters[script_of(character)] += count * character.isalpha()
    common = {x for x, count in letters.items() if count > _RARE_SCRIPT * letters.total()}
    rare = {x for x in characters if x.isalpha() and script_of(x) not in common}
    used = {token for x in texts if not rare.isdisjoint(x) for token in processor.tokens(x)}
    return [
        token
        for token, piece in processor.speller.vocabulary().items()
        if (scripts := scripts_of(piece)) and scripts.isdisjoint(common) and token not in used
    ]


def silence_unknown(layer: Any, processor: Processor) -> None:
    """Stops the model emitting `<unk>`.

    No label has it, but training would unlearn it too slowly. Every run calls this before its
    first step, and the saved model keeps the change.
    """
    if (unknown := processor.tokenizer.unk_token_id) is not None:
        layer.bias.detach()[unknown] -= _SILENCING_NATS


class OutputRows(transformers.TrainerCallback):  # type: ignore[misc]
    """Lowers and freezes the foreign tokens' rows during each step, and speeds up the new rows.

    Between steps the output layer is a plain one, whose foreign rows are the starting model's.
    """

    def __init__(self, layer: Any, foreign: list[int], new: Sequence[int]) -> None:
        self._layer, self._foreign, self._new = layer, foreign, list(new)
        self._foreign_bias = layer.bias.detach()[foreign]
        self._new_rows = layer.weight.detach()[self._new]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._new_rows = self._layer.weight.detach()[self._new]
        with torch.no_grad():
            self._layer.bias[self._foreign] = self._foreign_bias - _LOWERED_NATS

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        for weight in (self._layer.weight, self._layer.bias):
            if weight.grad is not None:
                weight.grad[self._foreign] = 0

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        weight = self._layer.weight
        with torch.no_grad():
            self._layer.bias[self._foreign] = self._foreign_bias
            # This multiplies the step that the optimizer has just made.
            weight[self._new] = self._new_rows.lerp(weight[self._new], _NEW_ROW_SPEED)
