"""Alignment on Parakeet. It writes docs/benchmarks/alignment.md.

`mismatches` needs Debian's asterisk-moh-opsound-wav, for music.
"""

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import torch
from alignment_recordings import (
    HOUR_ROUNDS,
    UNSAID,
    Passage,
    aligned_alone,
    encoded_sound,
    joined,
    shuffled,
)
from real_model import encoded_batch, model_and_processor
from runner import Page, megabytes, milliseconds, number, run
from scipy.signal import resample_poly
from targets import Figure

from transduct import Decoder
from transduct._cli.bench import parakeet
from transduct._cli.bench.measure import Contender, Host
from transduct.torch import joint_rnnt_align

RATE = 16_000
WINDOW_SECONDS = 30  # Of the encoder, whose attention makes longer windows slower.
NEAR = 3  # Frames.
MUSIC = Path("/usr/share/asterisk/moh/macroform-cold_day.wav")
OTHER_PROMPTS = ("demo-instruct", "conf-usermenu", "dir-intro", "vm-review", "vm-instructions")


def plain_viterbi(batch: parakeet.EncodedBatch, b: int) -> tuple[float, list[int]]:
    """The best path's score and its labels' frames, from all the logits, in float64."""
    frames, labels = int(batch["logit_lengths"][b]), int(batch["target_lengths"][b])
    durations, targets = batch["durations"], batch["targets"][b].tolist()
    predicted = batch["predictor_out"][b, : labels + 1].double()
    weight, bias = batch["weight"].double(), batch["bias"].double()
    best: dict[tuple[int, int], tuple[float, list[int]]] = {(0, 0): (0.0, [])}
    for t in range(frames):
        logits = (batch["encoder_out"][b, t].double() + predicted).relu() @ weight.T + bias
        of_tokens = logits[:, : -len(durations)].log_softmax(1).numpy()
        of_durations = logits[:, -len(durations) :].log_softmax(1).numpy()
        for u in range(labels + 1):
            score, emitted = best.pop((t, u), (-np.inf, []))
            for duration, extra in zip(durations, of_durations[u], strict=True):
                arcs = [(batch["blank"], u, emitted)] if duration > 0 else []
                if u < labels and t + duration < frames:
                    arcs.append((targets[u], u + 1, [*emitted, t]))
                for token, column, times in arcs:
                    total = score + of_tokens[u, token] + extra
                    if total > best.get((t + duration, column), (-np.inf,))[0]:
                        best[t + duration, column] = total, times
    return best[frames, labels]


@cache
def aligned(smoke: bool) -> tuple[Decoder, list[Passage]]:
    """Parakeet's decoder, and each utterance of parakeet8 as that aligns it alone."""
    decoder = Decoder.from_model(model_and_processor(smoke)[0])
    return decoder, aligned_alone(decoder, encoded_batch(smoke))


def whole_batch(page: Page) -> Iterator[Figure]:
    (decoder, _), batch = aligned(page.smoke), encoded_batch(page.smoke)
    contenders = [
        Contender("`joint_rnnt_align`", lambda: joint_rnnt_align(**batch, activation="relu")),
        Contender(
            "The same with `tolerance=0`",
            lambda: joint_rnnt_align(**batch, activation="relu", tolerance=0),
        ),
        Contender("`decoder.align`, one by one", lambda: aligned_alone(decoder, batch)),
    ]
    default, dense, _ = results = page.measure(contenders, 3, patience=3).values()
    rows = [[x.name, milliseconds(x), megabytes(x)] for x in results]
    page.table("batch", ["Call", "ms", "Peak MB"], rows)
    yield "by default / with tolerance=0", default.median / dense.median, "<=", 1.15


def exact(page: Page) -> Iterator[Figure]:
    (decoder, own), batch = aligned(page.smoke), encoded_batch(page.smoke)
    fused, errors, differing = joint_rnnt_align(**batch, activation="relu"), [], 0
    for b, passage in enumerate(own):
        score, frames = plain_viterbi(batch, b)
        found = decoder.align(passage.frames, passage.tokens)
        errors.append([abs(fused.score[b].item() - score), abs(found.score - score)])
        differing += found.frames != frames or fused.frames[b, : len(frames)].tolist() != frames
    yield "joint_rnnt_align: score's error", np.max(errors, 0)[0], "<=", 1e-4
    yield "decoder.align: score's error", np.max(errors, 0)[1], "<=", 1e-4
    yield "utterances whose path is not Viterbi's", differing, "<=", 0


class Trial:
    """One alignment, measured."""

    def __init__(self, title: str, decoder: Decoder, passages: Sequence[Passage]) -> None:
        self.title = title
        recording, meter = joined(passages), Host()
        before, start = meter.start_peak(), time.perf_counter()
        with warnings.catch_warnings(record=True) as self.warnings:
            warnings.simplefilter("always")
            found = decoder.align(recording.frames, recording.tokens)
        self.seconds, self.megabytes = time.perf_counter() - start, (meter.peak() - before) / 1e6
        self.size = f"{len(recording.frames):,}", f"{len(recording.tokens):,}"
        said, confidences = recording.truth != UNSAID, np.array(found.confidences)
        near = abs(found.frames - recording.truth) <= NEAR
        self.percent_near = 100 * near.sum() / max(said.sum(), 1)
        means = "".join(
            f", {name} tokens' confidence {confidences[chosen].mean():.2f}"
            for name, chosen in (("said", said), ("unsaid", ~said))
            if chosen.any()
        )
        print(
            f"{title}: ({len(recording.frames)}, {len(said)}), {self.seconds:.1f} s, "
            f"{self.megabytes:.0f} MB{means}",
            flush=True,
        )


def hour(page: Page) -> Iterator[Figure]:
    parakeet.check_sources()
    (model, processor), (decoder, own) = model_and_processor(page.smoke), aligned(page.smoke)
    window = 1 if page.smoke else WINDOW_SECONDS
    sound = np.resize(parakeet.read_prompt(parakeet.PROMPTS[0], RATE)[0], window * RATE)
    encode = Contender("encoder", lambda: encoded_sound(model, processor, sound))
    encoder_seconds = page.measure([encode], 1, patience=60)["encoder"].median * 3600 / window
    rounds = 1 if page.smoke else HOUR_ROUNDS
    passages = shuffled(own, rounds)
    tenth = Trial("Six minutes", decoder, shuffled(own, max(rounds // 10, 1)))
    whole = Trial("An hour", decoder, passages)
    missing = slice(len(passages) // 2, len(passages) // 2 + 3)
    passages[missing] = [x.unwritten() for x in passages[missing]]
    gap = Trial("An hour whose transcript lacks a minute", decoder, passages)
    rows = [
        [x.title, *x.size, number(x.seconds), number(x.megabytes), f"{x.percent_near:.1f}%"]
        for x in (tenth, whole, gap)
    ]
    rows.append(["The encoder, for an hour", "", "", number(encoder_seconds), "", ""])
    page.table("hour", ["Recording", "Frames", "Tokens", "Seconds", "Peak MB", "In place"], rows)
    yield "hour: MB beyond the input", whole.megabytes, "<=", 1000
    yield "hour: time / the encoder's", whole.seconds / encoder_seconds, "<=", 0.15
    yield "hour: time / ten times a tenth's", whole.seconds / (10 * tenth.seconds), "<=", 1.2
    yield f"hour: % within {NEAR} frames", whole.percent_near, ">=", 98
    yield f"a minute missing: % within {NEAR} frames", gap.percent_near, ">=", 95


def other_prompts(page: Page) -> list[Passage]:
    """Speech that parakeet8 lacks, aligned."""
    if page.smoke:
        return aligned(page.smoke)[1][::-2]
    batch = parakeet.encode(*model_and_processor(page.smoke), OTHER_PROMPTS)
    return aligned_alone(aligned(page.smoke)[0], batch)


def wrong_transcript(page: Page) -> Iterator[Figure]:
    """An hour of our speech, with about as many tokens of other prompts."""
    (decoder, own), others = aligned(page.smoke), other_prompts(page)
    rounds = 1 if page.smoke else HOUR_ROUNDS
    text_rounds = rounds * len(joined(own).tokens) // len(joined(others).tokens)
    speech = [x.unwritten() for x in shuffled(own, rounds)]
    text = [x.unsaid() for x in shuffled(others, text_rounds)]
    right = Trial("its own transcript", decoder, shuffled(own, rounds))
    wrong = Trial("another transcript", decoder, speech + text)
    yield "time, another transcript / its own", wrong.seconds / right.seconds, "<=", 3.5
    yield "another transcript: warnings", len(wrong.warnings), ">=", 1


def mismatches(page: Page) -> Iterator[Figure]:
    (model, processor), (decoder, own) = model_and_processor(page.smoke), aligned(page.smoke)
    others, window = other_prompts(page), 1 if page.smoke else WINDOW_SECONDS
    noise = np.random.default_rng(0).normal(0, 1e-4, window * RATE).astype(np.float32)
    tune, tune_rate = soundfile.read(MUSIC, dtype="float32")
    tune = resample_poly(tune[: window * tune_rate], RATE, tune_rate)
    silence, music = (encoded_sound(model, processor, x) for x in (noise, tune))
    first, second = own[:4], own[4:]
    speech, text = [x.unwritten() for x in others], [x.unsaid() for x in others]
    cases = {
        "one passage 12 times": [own[3]] * 12,
        "5 minutes of silence": [*first, *[silence] * 10, *second],
        "5 minutes of music": [music, *first, *[music] * 10, *second, music],
        "an unwritten introduction": [*speech, *own],
        "an unwritten middle": [*first, *speech, *second],
        "a paragraph never read": [*first, *text, *second],
        "an ending never read": [*own, *text],
        "a paragraph replaced": [*first, *speech[1:], text[0], *second],
    }
    for title, passages in cases.items():
        yield f"{title}: % near", Trial(title, decoder, passages).percent_near, ">=", 95


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    timed = {"batch": whole_batch, "hour": hour}
    checks = {"exact": exact, "mismatches": mismatches, "wrong-transcript": wrong_transcript}
    raise SystemExit(run("alignment", ["torch", "transformers"], timed, checks))
