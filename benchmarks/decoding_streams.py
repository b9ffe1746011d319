"""Long streams on the real Parakeet: the tokens that they keep, and what they cost.

Every recording is encoded alone. `restarts` needs asterisk-core-sounds-fr-wav and -ru-wav.
"""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import soundfile
import torch
from alignment_recordings import HOUR_ROUNDS, Passage, encoded_sound, joined, shuffled
from real_model import encoded_batch, model_and_processor
from runner import Page, number
from scipy.signal import resample_poly
from targets import Figure
from torch.nn.utils.rnn import pad_sequence

from transduct import Decoder, Hypothesis, StatelessPredictor
from transduct._cli.bench import parakeet
from transduct._cli.bench.decoding import BEAM
from transduct._cli.bench.measure import Host

RATE = 16_000
FRAMES_A_PUSH = 8
STREAM_ROUNDS = 4  # Of all of parakeet8, which makes twelve minutes.
BYTES_PER_TOKEN = 500  # The memory target: a token's place in C++ and in a few Python lists.
VOICES = {"French": "fr_CA_f_June", "Russian": "ru_RU_f_IvrvoiceRU"}
UNFINISHED = ["conf-thereare", "privacy-to-blacklist-last-caller", "vm-num-i-have"]


def best_of(decoder: Decoder, recordings: Sequence[torch.Tensor]) -> list[Hypothesis]:
    found = decoder.decode(pad_sequence(recordings, batch_first=True), [len(x) for x in recordings])
    return [best for best, *_ in found]


def decoded_apart(model: Any, beam: int, recordings: Sequence[torch.Tensor]) -> list[Passage]:
    """With no restarts."""
    found = best_of(Decoder.from_model(model, beam, restart_after=None), recordings)
    pairs = zip(recordings, found, strict=True)
    return [Passage(frames, best.tokens, np.array(best.frames)) for frames, best in pairs]


def kept(title: str, apart: list[int], together: list[int]) -> Iterator[Figure]:
    """Counts by edit distance, so a wrong or doubled token can't stand in for a lost one."""
    import jiwer

    edits = jiwer.process_words(*(" ".join(map(str, x)) for x in (apart, together)))
    print(
        f"{title}: {len(together):,} of {len(apart):,} tokens; {edits.substitutions} replaced, "
        f"{edits.deletions} lost and {edits.insertions} added"
    )
    yield f"{title}: share of the tokens", edits.hits / len(apart), ">=", 0.97
    yield f"{title}: share that is added", edits.insertions / len(apart), "<=", 0.02


def utterances(page: Page) -> list[torch.Tensor]:
    """The frames of each of parakeet8's."""
    batch = encoded_batch(page.smoke)
    return [x[:n] for x, n in zip(batch["encoder_out"], batch["logit_lengths"], strict=True)]


def cost(page: Page) -> Iterator[Figure]:
    """The time and the memory of one long stream."""
    model, _ = model_and_processor(page.smoke)
    quarter, rows = torch.cat(utterances(page)[: 1 if page.smoke else None]), []
    for beam in (1, BEAM):
        stream, meter = Decoder.from_model(model, beam).stream(), Host()
        seconds, open_tokens, bytes_before = [], 0, meter.start_peak()
        for _ in range(STREAM_ROUNDS):
            start = time.perf_counter()
            for piece in quarter.split(FRAMES_A_PUSH):
                partial = stream.push(piece)
                open_tokens = max(open_tokens, len(partial.tokens) - partial.final)
            seconds.append(time.perf_counter() - start)
        grown = meter.peak() - bytes_before
        rows.append([str(beam), number(sum(seconds)), number(grown / 1e6), str(open_tokens)])
        yield f"beam {beam}: the last quarter / the first", seconds[-1] / seconds[0], "<=", 1.2
    heading = "Beam", "Seconds", "Growth of peak memory, MB", "Most tokens that were not final"
    page.table("stream", heading, rows)


def hour(model: Any, recordings: Sequence[torch.Tensor], beam: int) -> Iterator[Figure]:
    whole = joined(shuffled(decoded_apart(model, beam, recordings), HOUR_ROUNDS))
    stream, meter = Decoder.from_model(model, beam).stream(), Host()
    bytes_before = meter.start_peak()
    for piece in whole.frames.split(FRAMES_A_PUSH):
        stream.push(piece)
    grown, tokens = meter.peak() - bytes_before, stream.finish()[0].tokens
    yield from kept(f"hour, beam {beam}", whole.tokens, tokens)
    yield "bytes of growth a token", grown / len(tokens), "<=", BYTES_PER_TOKEN


def languages(model: Any, processor: Any, least: float, most: float) -> Iterator[Figure]:
    """40 prompts in each, of `least` to `most` seconds."""
    for language, voice in VOICES.items():
        paths = sorted((parakeet.PROMPT_AUDIO.parent / voice).glob("*.wav"))
        fitting = [x for x in paths if least < soundfile.info(x).duration < most]
        chosen = random.Random(0).sample(fitting, 40)
        sounds = [resample_poly(soundfile.read(x, dtype="float32")[0], 2, 1) for x in chosen]
        recordings = [encoded_sound(model, processor, x).frames for x in sounds]
        for beam in (1, BEAM):
            whole = joined(decoded_apart(model, beam, recordings))
            (plain,) = decoded_apart(model, beam, [whole.frames])
            print(f"{language}, beam {beam}, with no restarts: {len(plain.tokens):,} tokens")
            (best,) = best_of(Decoder.from_model(model, beam), [whole.frames])
            yield from kept(f"{language}, beam {beam}", whole.tokens, best.tokens)


def wordless(model: Any, processor: Any) -> list[Passage]:
    """Zeros, white noise at three levels, and Asterisk's ten prompts of faint noise."""
    noise = np.random.default_rng(0).standard_normal
    sounds = [x * noise(n * RATE, np.float32) for x in (0, 1e-4, 1e-3, 3e-2) for n in (3, 10)]
    sounds += [parakeet.read_prompt(f"silence/{n}", RATE)[0] for n in range(1, 11)]
    return [encoded_sound(model, processor, x) for x in sounds]


def pauses(model: Any, processor: Any, recordings: Sequence[torch.Tensor]) -> Iterator[Figure]:
    """Each wordless sound follows one of parakeet8's utterances."""
    quiet = wordless(model, processor)
    for beam in (1, BEAM):
        speech = shuffled(decoded_apart(model, beam, recordings), 3)
        passages = [x for pair in zip(speech, quiet, strict=False) for x in pair]
        is_pause = np.concatenate([np.full(len(x.frames), not x.tokens) for x in passages])
        (best,) = best_of(Decoder.from_model(model, beam), [joined(passages).frames])
        yield from kept(f"pauses, beam {beam}", joined(passages).tokens, best.tokens)
        yield f"pauses, beam {beam}: tokens in them", is_pause[best.frames].sum(), "<=", 0

        silence, seconds = torch.cat([recordings[0], *[quiet[1].frames] * 60]), []
        for restart_after in ("auto", None):
            decoder = Decoder.from_model(model, beam, restart_after=restart_after)
            start = time.process_time()
            decoder.decode(silence[None])
            seconds.append(time.process_time() - start)
        yield f"10 silent minutes, beam {beam}: time / plain", seconds[0] / seconds[1], "<=", 2.5


def runaway(model: Any, processor: Any) -> Iterator[Figure]:
    """Each wordless sound follows each of three prompts that stop in the middle of a sentence."""
    sounds = [parakeet.read_prompt(name, RATE)[0] for name in UNFINISHED]
    speech, quiet = [encoded_sound(model, processor, x) for x in sounds], wordless(model, processor)
    pairs = [(x, y) for x in speech for y in quiet]
    for beam in (1, BEAM):
        found = best_of(Decoder.from_model(model, beam), [joined(x).frames for x in pairs])
        counts = [
            sum(frame >= len(said.frames) for frame in best.frames)
            for (said, _), best in zip(pairs, found, strict=True)
        ]
        yield f"beam {beam}: most tokens after the speech", max(counts), "<=", 32


def growth(page: Page) -> Iterator[Figure]:
    """A push of one frame, and a look at its token. The model is tiny, so it takes no time."""
    frames = 9 * np.eye(4, dtype=np.float32)[np.arange(100_000) % 3 + 1]
    options: dict[str, Any] = {"blank": 0, "activation": "identity", "topology": "modified"}
    rows = []
    for beam in (1, BEAM):
        predictor = StatelessPredictor(np.zeros((4, 4)))
        decoder = Decoder(predictor, np.eye(4), beam=beam, restart_after=16, **options)
        streams = {count: decoder.stream() for count in (1_000, 2_000 if page.smoke else 100_000)}
        seconds: dict[int, list[float]] = {count: [] for count in streams}
        for count, stream in streams.items():
            stream.push(frames[:count])
        for frame in frames[:300]:
            for count, stream in streams.items():
                start = time.perf_counter()
                stream.push(frame[None]).tokens[-1:]
                seconds[count].append(time.perf_counter() - start)
        early, late = (statistics.median(x) for x in seconds.values())
        rows.append([str(beam), number(early * 1e6), number(late * 1e6)])
        yield "a push after 100,000 tokens / after 1,000", late / early, "<=", 1.2
    page.table("push", ["Beam", "After 1,000 tokens, µs", "After 100,000 tokens, µs"], rows)


def restarts(page: Page) -> Iterator[Figure]:
    """Joined recordings must keep the tokens that they give apart."""
    (model, processor), recordings = model_and_processor(page.smoke), utterances(page)
    yield from hour(model, recordings[: 1 if page.smoke else None], 1)
    if page.smoke:  # The rest needs the whole encoder.
        return
    yield from hour(model, recordings, BEAM)
    yield from languages(model, processor, 2, 8)
    yield from languages(model, processor, 0.6, 2)
    yield from pauses(model, processor, recordings)
    yield from runaway(model, processor)
