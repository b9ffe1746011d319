"""Ways to decode `parakeet8` after the encoder: ours, transformers' own, and a lower bound."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import transduct
from transduct._cli.bench import parakeet
from transduct._cli.bench.measure import Contender, Host, measure
from transduct._cli.bench.report import Row, rows_of

Emitted = list[list[tuple[int, int]]]  # For each utterance, each token and its frame.
BEAM = 4


def emitted_by(found: list[list[transduct.Hypothesis]]) -> Emitted:
    """The tokens and frames of each utterance's best hypothesis."""
    return [list(zip(best.tokens, best.frames, strict=True)) for best, *_ in found]


@torch.no_grad()
def generate(model: Any, encoder_out: Tensor, lengths: Tensor) -> Emitted:
    """transformers' greedy decoding, with `encoder_out` standing in for the encoder's work."""
    from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

    batch, frames, _ = encoder_out.shape
    mask = (torch.arange(frames) < lengths[:, None]).long()
    encoded = ParakeetEncoderModelOutput(encoder_out, encoder_out, attention_mask=mask)
    with mock.patch.object(model, "get_audio_features", return_value=encoded):
        output = model.generate(
            input_features=encoder_out.new_zeros(batch, 1, 1),
            max_new_tokens=model.max_symbols_per_step * frames,
        )
    starts = output.durations.cumsum(1) - output.durations  # The frame of each step.
    is_token = (output.sequences != model.config.blank_token_id) & (starts < lengths[:, None])
    pairs = torch.stack([output.sequences, starts], dim=2)
    return [
        [(token, frame) for token, frame in pairs[b, is_token[b]].tolist()] for b in range(batch)
    ]


def reading_the_weights(model: Any, passes: int) -> Contender:
    """The yardstick, which sums as many floats as a decoding step reads, `passes` times.

    A step reads every weight of the predictor and the output layer but the first layer's input
    weight, whose product with each token's embedding can be looked up.
    """
    # A layer lists its input weight and its recurrent weight, and then its biases.
    lstm = [weight for layer in model.decoder.lstm.all_weights for weight in layer[:2]]
    weights = [*lstm[1:], model.decoder.decoder_projector.weight, model.joint.head.weight]
    floats = torch.ones(sum(weight.numel() for weight in weights))
    return Contender("reading the weights", lambda: [floats.sum() for _ in range(passes)])


def contenders(
    model: Any, encoder_out: Tensor, lengths: Tensor, weight_dtype: str, with_peers: bool
) -> list[Contender]:
    """The yardstick, our decoders and transformers'.

    The yardstick reads the weights once for each token of the longest result.
    """
    greedy, beam = (
        transduct.Decoder.from_model(model, width, weight_dtype=weight_dtype) for width in (1, BEAM)
    )
    passes = max(len(best.tokens) for (best,) in greedy.decode(encoder_out, lengths))
    steps = [
        reading_the_weights(model, passes),
        Contender("transduct, greedy", lambda: greedy.decode(encoder_out, lengths)),
        Contender(f"transduct, beam {BEAM}", lambda: beam.decode(encoder_out, lengths)),
    ]
    if with_peers:
        steps.append(
            Contender("transformers, greedy", lambda: generate(model, encoder_out, lengths))
        )
    return steps


def reports(weight_dtype: str, repeats: int, with_peers: bool) -> Iterator[Row]:
    """Two tables: one for the first utterance alone, and one for the whole batch."""
    batch = parakeet.parakeet8()
    model, _ = parakeet.load_model()
    for count in (1, len(batch["logit_lengths"])):
        lengths = batch["logit_lengths"][:count]
        inputs = batch["encoder_out"][:count, : int(lengths.max())], lengths
        steps = contenders(model, *inputs, weight_dtype, with_peers)
        report: Row = {
            "utterances": count,
            "frames": int(lengths.sum()),
            "results": rows_of(measure(steps, repeats, Host()), "reads"),
        }
        if with_peers:
            ours = transduct.Decoder.from_model(model, weight_dtype=weight_dtype).decode(*inputs)
            pairs = zip(emitted_by(ours), generate(model, *inputs), strict=True)
            report["as_transformers"] = sum(a == b for a, b in pairs)  # Utterances that agree.
        yield report
