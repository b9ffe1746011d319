"""What `transduct.speech` loses and invents, with the real Parakeet, on Asterisk's prompts.

python benchmarks/speech_accuracy.py FOLDER [--minutes 10] [--seed 1] [--only joined|turns|...]

The prompts' words one by one are kept in FOLDER, since each run compares with them.
"""

import argparse
import bisect
import itertools
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray
from prompts import (
    LANGUAGES,
    RATE,
    Prompt,
    first_seconds,
    gap,
    join,
    shuffled,
    word_errors,
    words,
)

from transduct.speech import Recognizer, Transcript
from transduct.speech._model import SpeechModel
from transduct.speech._word_error import count_errors

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
PAIRS = (("en", "it"), ("fr", "es"), ("ru", "en"))
# Each part of a recording has one kind of gap: its shortest and longest seconds, and its filling.
GAPS = (
    (0.0, 0.0, "zeros"),
    (0.3, 0.3, "zeros"),
    (0.1, 0.5, "dither"),
    (0.7, 0.7, "noise"),
    (0.2, 1.5, "zeros"),
    (0.5, 6.0, "noise"),
)
PROMPT_SHARE = 0.9  # The prompts fill at least this much of the minutes asked for.
QUIET_EVERY, QUIET_GAIN = 20, 0.05  # Every twentieth prompt is 26 dB quieter.
SHARED = 0.3  # A word that covers so many seconds of a prompt stands for it too, as "4000" may.
LEFT_OUT_EVERY = 15  # For `align`, prompts that the transcript lacks, and lines that are not said.
MUSIC = Path("/usr/share/asterisk/moh")
TONES = ("beep", "beeperr", "ascending-2tone", "descending-2tone")
NO_SPEECH = (*TONES, "confbridge-join", "confbridge-leave")  # The Italian texts describe these.
MOST_EXTRA_ERROR = 0.01


class Joined(NamedTuple):
    prompts: list[Prompt]
    samples: NDArray[np.float32]
    spans: list[tuple[float, float]]


def choose(languages: Sequence[str], minutes: float, seed: int) -> list[Prompt]:
    """The languages take turns."""
    seconds = PROMPT_SHARE * 60 * minutes
    each = [
        first_seconds([x for x in shuffled(language, seed) if x.name not in NO_SPEECH], seconds)
        for language in languages
    ]
    return first_seconds([x for turn in zip(*each, strict=False) for x in turn], seconds)


def joined(prompts: list[Prompt], flags: argparse.Namespace) -> Joined:
    random = np.random.default_rng(flags.seed)
    sounds, gaps = [x.samples() for x in prompts], []
    if flags.gap is not None:
        return Joined(prompts, *join(sounds, [gap(flags.gap)] * len(sounds)))
    for index, sound in enumerate(sounds):
        shortest, longest, filling = GAPS[index * len(GAPS) // len(sounds)]
        gaps.append(gap(random.uniform(shortest, longest), filling, index))
        if index % QUIET_EVERY == QUIET_EVERY // 2:
            sound *= QUIET_GAIN
    return Joined(prompts, *join(sounds, gaps))


def heard_alone(prompts: Sequence[Prompt], folder: Path) -> list[str]:
    """Each prompt whole through the encoder and the greedy decoder, and nothing else."""
    path = folder / "alone.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    if new := [x for x in prompts if f"{x.language}/{x.name}" not in known]:
        model = SpeechModel(MODEL)
        decoder, tokenizer = model.decoder(), model.processor.tokenizer.backend_tokenizer
        encoded = model.encode([soxr.resample(x.samples(), RATE, model.rate) for x in new])
        for x, frames in zip(new, encoded, strict=True):
            known[f"{x.language}/{x.name}"] = tokenizer.decode(
                decoder.decode(frames[None])[0][0].tokens
            )
        path.write_text(json.dumps(known))
    return [known[f"{x.language}/{x.name}"] for x in prompts]


def by_prompt(result: Transcript, spans: Sequence[tuple[float, float]]) -> list[str]:
    """The words of each span: those whose middle is nearer to it than to any other."""
    borders = [(a[1] + b[0]) / 2 for a, b in itertools.pairwise(spans)]
    found: list[list[str]] = [[] for _ in spans]
    for word in result.words:
        found[bisect.bisect(borders, (word.start + word.end) / 2)].append(word.text)
    return [" ".join(own) for own in found]


def error_counts(said: Sequence[str], heard: Sequence[str]) -> list[int]:
    """The errors and the words: first as written, and then with "5" equal to "five"."""
    lenient = np.sum([count_errors(*pair) for pair in zip(said, heard, strict=True)], axis=0)
    return [*word_errors(said, heard), *lenient.tolist()]


def describe_errors(counts: NDArray[np.int64]) -> str:
    """`counts` has the `error_counts` of a joined recording, and those of its prompts alone."""
    (strict, lenient), (strict_alone, lenient_alone) = counts[:, ::2] / counts[:, 1::2]
    return (
        f"word error of {counts[0, 1]} words, joined and one by one: {strict:.2%} and "
        f"{strict_alone:.2%}; however numbers are written, {lenient:.2%} and {lenient_alone:.2%}"
    )


def measure_transcribe(
    recognizer: Recognizer, groups: Sequence[Sequence[str]], flags: argparse.Namespace
) -> bool:
    """Whether no prompt is lost, and the pooled word error is near that of the prompts alone."""
    totals, lost_count = np.zeros((2, 4), np.int64), 0
    for languages in groups:
        prompts, samples, spans = joined(choose(languages, flags.minutes, flags.seed), flags)
        said, alone = [x.text for x in prompts], heard_alone(prompts, flags.folder)
        result = recognizer.transcribe(samples, RATE)
        together = by_prompt(result, spans)
        lost, shared = [], []
        for prompt, own, other, (start, end) in zip(prompts, alone, together, spans, strict=True):
            if words(own) and not other:
                over = [x for x in result.words if min(x.end, end) - max(x.start, start) > SHARED]
                name = f"{prompt.name} (alone {own!r})"
                shared += [f"{name} in {x.text!r}" for x in over]
                lost += [] if over else [name]
        counts = np.array([error_counts(said, together), error_counts(said, alone)])
        totals += counts
        lost_count += len(lost)
        print(
            f"{'+'.join(languages)}: {len(prompts)} prompts in {result.duration:.0f} s; "
            f"{describe_errors(counts)}; lost {lost}; in a neighbour's word {shared}; "
            f"reported as missed {result.missed}",
            flush=True,
        )
    print(f"pooled: {describe_errors(totals)}; {lost_count} prompts lost")
    extra_error = (totals[0, 0] - totals[1, 0]) / totals[0, 1]
    return bool(lost_count == 0 and extra_error <= MOST_EXTRA_ERROR)


def measure_no_speech(recognizer: Recognizer, flags: argparse.Namespace) -> bool:
    """Whether noise, beeps and music give no doubtful word."""
    if not MUSIC.exists():
        raise SystemExit("the music is missing: apt-get install asterisk-moh-opsound-wav")
    random = np.random.default_rng(flags.seed)
    sounds = {
        f"noise at {x} dB": 10 ** (x / 20) * random.standard_normal(5 * RATE) for x in (-20, -40)
    }
    for name in TONES:
        sounds[name] = soundfile.read(f"/usr/share/asterisk/sounds/en/{name}.wav")[0]
    for path in sorted(MUSIC.glob("*.wav")):
        for seconds in (3, 20):
            start = random.integers(soundfile.info(path).frames - seconds * RATE)
            sounds[f"{seconds} s of {path.stem}"] = soundfile.read(path, seconds * RATE, start)[0]
    results = dict(zip(sounds, recognizer.transcribe_all(sounds.values(), RATE), strict=True))
    for name, result in results.items():
        if result.words or result.missed:
            found = [(x.text, round(x.confidence, 2)) for x in result.words]
            print(f"{name}: words {found}, reported as missed {result.missed}")
    found_words = [word for result in results.values() for word in result.words]
    print(f"no speech: {len(found_words)} words in {len(sounds)} recordings")
    return all(word.confidence >= 0.5 for word in found_words)


def measure_align(recognizer: Recognizer, flags: argparse.Namespace) -> bool:
    """Some prompts are left out of the transcript, and elsewhere lines are added to it."""
    prompts, samples, spans = joined(choose(["en"], flags.minutes, flags.seed), flags)
    spare = (x.text for x in reversed(shuffled("en", flags.seed)) if 2 < x.seconds < 8)
    lines: list[tuple[str, tuple[float, float] | None]] = []
    left_out = []
    for index, (prompt, span) in enumerate(zip(prompts, spans, strict=True)):
        if index % LEFT_OUT_EVERY == 4:
            left_out.append(span)
        else:
            lines.append((prompt.text, span))
        if index % LEFT_OUT_EVERY == 11:
            lines.append((next(spare), None))
    result = recognizer.align(samples, "\n".join(text for text, _ in lines), RATE)
    owners = [span for text, span in lines for _ in text.split()]
    placed = [(i, x, owners[i]) for i, x in enumerate(result.words) if words(x.text)]
    overhangs = np.array([max(s[0] - x.start, x.end - s[1]) for _, x, s in placed if s])
    added = {i for i, _, span in placed if span is None}
    overlaps = np.array(
        [[x.start < b and a < x.end for a, b in left_out] for x in result.unwritten]
    )
    overlaps = overlaps.reshape(-1, len(left_out))
    print(
        f"align: {np.mean(overhangs <= 0.01):.1%} of {len(overhangs)} words lie inside their own "
        f"prompt, and {np.mean(overhangs <= 0.25):.1%} within 0.25 s of it\n"
        f"  unwritten: {overlaps.any(0).sum()} of {len(left_out)} prompts found, "
        f"{(~overlaps.any(1)).sum()} other stretches\n"
        f"  unsaid: {len(added.intersection(result.unsaid))} of {len(added)} words found, "
        f"{len(set(result.unsaid) - added)} others"
    )
    return bool(overlaps.any(0).all())


def main() -> None:
    parts = {
        "joined": lambda x, flags: measure_transcribe(x, [[name] for name in LANGUAGES], flags),
        "turns": lambda x, flags: measure_transcribe(x, PAIRS, flags),
        "no-speech": measure_no_speech,
        "align": measure_align,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--gap", type=float, help="every gap's seconds; no prompt is made quiet")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")  # The results hold all that the warnings say.
    recognizer = Recognizer(MODEL)
    if failed := [name for name in flags.only if not parts[name](recognizer, flags)]:
        raise SystemExit(f"below the bar: {', '.join(failed)}")


if __name__ == "__main__":
    main()
