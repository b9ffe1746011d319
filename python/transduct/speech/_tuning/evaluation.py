"""Runs the network that is being trained on a batch, and scores it on the held-out lines."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jiwer
import torch

from transduct._decode.decoder import Decoder
from transduct.speech._tuning.batches import LINES_AT_ONCE, Collator
from transduct.speech._tuning.ranks import Ranks
from transduct.speech._tuning.utterances import Utterance
from transduct.speech._word_error import word_error

_AVERAGED_LINES = 128


class Encoded(NamedTuple):
    """Stands for the encoder's output in a call of the fused network."""

    pooler_output: torch.Tensor  # [B, T, H]: the projected frames.
    attention_mask: torch.Tensor  # [B, T]
    last_hidden_state: None = None
    hidden_states: None = None
    attentions: None = None


def encode(network: Any, audio_inputs: dict[str, Any], dtype: str) -> Encoded:
    """The projected frames for `Collator.audio_inputs`. Only the encoder computes in `dtype`."""
    device = network.device
    audio_inputs = {
        name: x.to(device) if torch.is_tensor(x) else x for name, x in audio_inputs.items()
    }
    if "frames" in audio_inputs:
        projected = network.encoder_projector(audio_inputs["frames"].float())
        return Encoded(projected, audio_inputs["attention_mask"])
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        output = network.get_audio_features(**audio_inputs)
    return Encoded(output.pooler_output.float(), output.attention_mask)


@torch.no_grad()
def mean_frame(
    network: Any, lines: Sequence[Utterance], collator: Collator, dtype: str
) -> torch.Tensor:
    """The mean input of the projector, over some lines from all parts of the list."""
    inputs: list[torch.Tensor] = []
    frames = []
    with network.encoder_projector.register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
        for line in lines[:: math.ceil(len(lines) / _AVERAGED_LINES)]:
            mask = encode(network.eval(), collator.audio_inputs([line]), dtype).attention_mask
            frames.append(inputs.pop()[mask.bool()].float())
    return torch.cat(frames).mean(0)


class Score(NamedTuple):
    """A lower score is better. The characters decide only between equal word errors."""

    word_error: float
    character_error: float  # With letter case and punctuation.
    has_diverged: bool = False  # Whether the logits of any line were not finite.


@dataclass(frozen=True)
class Evaluator:
    """Scores a network. Every rank decodes a share of the lines, and all get the same score."""

    lines: Sequence[Utterance]
    collator: Collator
    dtype: str
    ranks: Ranks

    @torch.no_grad()
    def __call__(self, network: Any) -> Score:
        network.eval()
        speller = self.collator.processor.speller
        make_decoder = functools.cache(lambda: Decoder.from_model(network))

        def hear(lines: Sequence[Utterance]) -> list[str | None]:
            encoded = encode(network, self.collator.audio_inputs(lines), self.dtype)
            lengths = encoded.attention_mask.sum(1).cpu()
            try:
                found = make_decoder().decode(encoded.pooler_output, lengths)
            except ValueError:  # The weights or the logits are not finite.
                return [None for _ in lines]
            words = (speller.read(best.tokens, warns=False) for best, *_ in found)
            return [" ".join(x.text for x in own) for own in words]

        lines = sorted(self.lines, key=lambda x: x.seconds)
        outcomes = self.ranks.map("evaluating", hear, lines, LINES_AT_ONCE)
        heard = [x or "" for x in outcomes]
        texts = [" ".join(x.text.split()) for x in lines]
        # A model that is taught to write digits must get credit for them.
        words_wrong = word_error(texts, heard, spell_numbers=False)
        return Score(words_wrong, jiwer.cer(texts, heard), None in outcomes)
