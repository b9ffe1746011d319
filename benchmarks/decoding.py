"""The decoder on Parakeet. It writes docs/benchmarks/decoding.md.

NeMo's decoders are included if NeMo is installed.
"""

import importlib.util
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from decoding_accuracy import word_error
from decoding_streams import cost, growth, restarts
from real_model import encoded_batch, model_and_processor
from runner import Page, milliseconds, run
from targets import Figure

from transduct import Decoder
from transduct._cli.bench.decoding import BEAM, contenders, emitted_by, generate
from transduct._cli.bench.measure import Contender
from transduct.torch import joint_rnnt_loss

HOTWORDS = 10_000
UNSAID = ["Kubernetes cluster", "Digital Equipment", "Asteroid"]


def made_up_words(processor: Any) -> list[str]:
    """Each is a piece that starts a word, and one to three that go on with it."""
    pieces = sorted(processor.tokenizer.get_vocab())
    inner = [piece for piece in pieces if piece.isascii() and piece.isalpha()]
    first = [
        piece[1:]
        for piece in pieces
        if piece[0] == "▁" and piece[1:].isascii() and piece[1:].isalpha()
    ]
    draw = random.Random(0)
    return [
        draw.choice(first) + "".join(draw.choices(inner, k=draw.randint(1, 3)))
        for _ in range(HOTWORDS)
    ]


def speed(page: Page) -> Iterator[Figure]:
    (model, processor), batch = model_and_processor(page.smoke), encoded_batch(page.smoke)
    words = made_up_words(processor)[: 10 if page.smoke else None]
    boosted = f"transduct, beam {BEAM}, {HOTWORDS:,} made-up hotwords"
    decoders = {
        "transduct, greedy, bfloat16 weights": Decoder.from_model(model, weight_dtype="bfloat16"),
        boosted: Decoder.from_model(model, BEAM, words, tokenizer=processor),
    }
    columns = []
    for count, speed_up in ((1, 3), (8, 4)):
        lengths = batch["logit_lengths"][:count]
        inputs = batch["encoder_out"][:count, : lengths.max()], lengths
        steps = contenders(model, *inputs, "float32", with_peers=True)
        steps[3:3] = [Contender(name, partial(x.decode, *inputs)) for name, x in decoders.items()]
        if importlib.util.find_spec("nemo"):
            from decoding_nemo import nemo_contenders

            steps += nemo_contenders(model, *inputs, BEAM)
        columns.append(page.measure(steps, 3))
        times = {name: result.median for name, result in columns[-1].items()}
        theirs, beam = times["transformers, greedy"], times[f"transduct, beam {BEAM}"]
        yield f"{count}: transformers / greedy", theirs / times["transduct, greedy"], ">=", speed_up
    rows = [[name, *(milliseconds(x[name]) for x in columns)] for name in times]
    page.table("speed", ["Decoder", "The first utterance (30 s), ms", "All eight, ms"], rows)
    yield "8: beam / transformers' greedy", beam / theirs, "<=", 1
    yield f"8: {HOTWORDS:,} hotwords / none", times[boosted] / beam, "<=", 1.2


def exact_loss(model: Any, frames: torch.Tensor, tokens: list[int]) -> float:
    """Of one utterance, `[T, H]`."""
    config, head = model.config, model.joint.head
    predicted = model.decoder(torch.tensor([[config.blank_token_id, *tokens]]))
    integers = [torch.tensor(x).int() for x in ([tokens], [len(frames)], [len(tokens)])]
    options = {"durations": config.durations, "activation": config.hidden_act, "reduction": "sum"}
    inputs = frames[None], predicted, head.weight, head.bias, *integers
    return joint_rnnt_loss(*inputs, blank=config.blank_token_id, **options).item()


def search(page: Page) -> Iterator[Figure]:
    (model, processor), batch = model_and_processor(page.smoke), encoded_batch(page.smoke)
    inputs = batch["encoder_out"], batch["logit_lengths"]
    greedy_decoder, beam_decoder = (Decoder.from_model(model, width) for width in (1, BEAM))
    greedy, beam = greedy_decoder.decode(*inputs), beam_decoder.decode(*inputs)
    differing = [a != b for a, b in zip(emitted_by(greedy), generate(model, *inputs), strict=True)]
    yield "utterances where greedy is not transformers'", sum(differing), "<=", 0

    gains, excesses = [], []
    for frames, length, *found in zip(*inputs, greedy, beam, strict=True):
        texts = {tuple(best.tokens) for best, *_ in found}
        exact = {text: -exact_loss(model, frames[:length], list(text)) for text in texts}
        gains.append(exact[tuple(found[1][0].tokens)] - exact[tuple(found[0][0].tokens)])
        excesses += [best.score - exact[tuple(best.tokens)] for best, *_ in found]
    yield "nats by which beam is likelier, in total", sum(gains), ">=", 1e-3
    yield "nats by which beam is less likely, at worst", -min(gains), "<=", 2
    yield "nats by which a score is above the exact one", max(excesses), "<=", 0

    def count_with(hotwords: list[str]) -> int:
        found = Decoder.from_model(model, BEAM, hotwords, tokenizer=processor).decode(*inputs)
        texts = [processor.decode(best.tokens) for best, *_ in found]
        return sum(text.count(hotword) for text in texts for hotword in hotwords)

    yield 'times "Digium" is found as a hotword', count_with(["Digium"]), ">=", 1
    yield "unsaid hotwords that are inserted", count_with(UNSAID), "<=", 0

    invented, rate = 0, processor.feature_extractor.sampling_rate
    for seconds in (1, 2, 5):
        silence = processor(np.zeros(seconds * rate, np.float32), sampling_rate=rate)
        output = model.get_audio_features(silence.input_features, silence.attention_mask)
        silent = output.pooler_output, output.attention_mask.sum(1)
        invented += sum(len(x.decode(*silent)[0][0].tokens) for x in (greedy_decoder, beam_decoder))
    yield "tokens in silence", invented, "<=", 0


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    timed = {"speed": speed, "stream": cost, "push": growth}
    checks = {"search": search, "word-error": word_error, "restarts": restarts}
    raise SystemExit(run("decoding", ["torch", "transformers", "nemo_toolkit"], timed, checks))
