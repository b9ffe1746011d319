"""Runs the network that is being trained on a batch, and scores it on the held-out lines."""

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

    pooler_output: torch.Tensor
    attention_mask: torch.Tensor
    last_hidden_state: None = None
    hidden_states: None = None
    attentions: None = None


def encode(network: Any, sounds: dict[str, Any], dtype: str) -> Encoded:
    """From `Collator.sounds`. Only the encoder runs in a dtype other than float32."""
    device = network.device
    sounds = {name: x.to(device) if torch.is_tensor(x) else x for name, x in sounds.items()}
    if "frames" in sounds:
        projected = network.encoder_projector(sounds["frames"].float())
        return Encoded(projected, sounds["attention_mask"])
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        output = network.get_audio_features(**sounds)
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
            mask = encode(network.eval(), collator.sounds([line]), dtype).attention_mask
            frames.append(inputs.pop()[mask.bool()].float())
    return torch.cat(frames).mean(0)


class Score(NamedTuple):
    """The lower is the better. The characters decide only between equal word errors."""

    word_error: float
    character_error: float  # With letter case and punctuation.


@dataclass(frozen=True)
class Evaluator:
    """Every rank decodes a share of the lines, and all get the same score."""

    lines: Sequence[Utterance]
    collator: Collator
    dtype: str
    ranks: Ranks

    @torch.no_grad()
    def __call__(self, network: Any) -> Score:
        decoder, speller = Decoder.from_model(network.eval()), self.collator.processor.speller

        def hear(lines: Sequence[Utterance]) -> list[str]:
            encoded = encode(network, self.collator.sounds(lines), self.dtype)
            try:
                found = decoder.decode(encoded.pooler_output, encoded.attention_mask.sum(1).cpu())
            except ValueError:  # The logits of a network that has diverged are not finite.
                return len(lines) * [""]
            words = (speller.read(best.tokens, warns=False) for best, *_ in found)
            return [" ".join(x.text for x in own) for own in words]

        lines = sorted(self.lines, key=lambda x: x.seconds)
        heard = self.ranks.share("evaluating", hear, lines, LINES_AT_ONCE)
        texts = [" ".join(x.text.split()) for x in lines]
        # A model that is taught to write digits must get credit for them.
        return Score(word_error(texts, heard, spell_numbers=False), jiwer.cer(texts, heard))
