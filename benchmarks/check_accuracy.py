"""How many planted errors `transduct check` finds among Asterisk's prompts, and what else it flags.

The bars are 80 % of the errors, 60 % of each kind, and at most 10 % of the other lines.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import prompts
import soundfile

from transduct import speech

KINDS = ("swapped text", "text cut short", "audio cut short", "a wrong word", "a dropped word")
LEAST_WORDS = 4  # Of a prompt that gets an error.
MOST_SECONDS = 15
KEPT_SHARE = (0.5, 0.75)  # Of a text or a recording that is cut short.


def planted(
    kind: str, prompt: prompts.Prompt, others: list[prompts.Prompt], draw: np.random.Generator
) -> dict[str, Any]:
    """The fields that the error changes."""
    words = prompt.text.split()
    place = draw.choice([i for i, word in enumerate(words) if prompts.words(word)])
    if kind == "audio cut short":
        return {"duration": round(prompt.seconds * draw.uniform(*KEPT_SHARE), 3)}
    if kind == "swapped text":
        own = prompts.words(prompt.text)
        words = [draw.choice([x.text for x in others if prompts.words(x.text) != own])]
    elif kind == "text cut short":
        words = words[: int(len(words) * draw.uniform(*KEPT_SHARE))]
    elif kind == "a wrong word":
        vocabulary = [word for x in others for word in prompts.words(x.text).split()]
        words[place] = draw.choice([x for x in vocabulary if x != prompts.words(words[place])])
    else:
        del words[place]
    return {"text": " ".join(words)}


def write_manifest(folder: Path, language: str, flags: argparse.Namespace) -> Path:
    draw = np.random.default_rng(flags.seed)
    chosen = [x for x in prompts.shuffled(language, flags.seed) if x.seconds <= MOST_SECONDS]
    chosen = chosen[: flags.lines]
    long_enough = [i for i, x in enumerate(chosen) if len(x.text.split()) >= LEAST_WORDS]
    kinds = {i: KINDS[n % len(KINDS)] for n, i in enumerate(long_enough[: flags.errors])}
    lines = []
    for index, prompt in enumerate(chosen):
        path = prompt.path
        if flags.snr is not None:
            samples, path = prompt.samples(), folder / f"{index}.wav"
            level = samples.std() * 10 ** (-flags.snr / 20)
            noisy = samples + level * draw.standard_normal(len(samples))
            soundfile.write(path, noisy, prompts.RATE, "FLOAT")
        line = {"audio_filepath": str(path), "text": prompt.text, "planted": kinds.get(index)}
        lines.append(line | (planted(kinds[index], prompt, chosen, draw) if index in kinds else {}))
    manifest = folder / "prompts.jsonl"
    manifest.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return manifest


def measure(language: str, flags: argparse.Namespace) -> bool:
    """Prints a row, and returns whether it meets the bars."""
    with tempfile.TemporaryDirectory() as folder:
        report = speech.check(write_manifest(Path(folder), language, flags), model=flags.model)
    flagged: dict[str | None, list[bool]] = {kind: [] for kind in (*KINDS, None)}
    for line in report.lines:
        flagged[line["planted"]].append(line["problem"] is not None)
        if flags.show and (line["planted"] is None) != (line["problem"] is None):
            print("   ", *(line[x] for x in ("planted", "score", "text", "hypothesis", "problem")))
    others, errors = flagged.pop(None), [x for found in flagged.values() for x in found]
    each = ", ".join(f"{kind} {sum(x)}/{len(x)}" for kind, x in flagged.items() if x)
    print(
        f"{language}: found {sum(errors)} of {len(errors)} ({each}); flagged {sum(others)} of "
        f"{len(others)} others; word error {100 * report.word_error:.1f} %",
        flush=True,
    )
    finds_each = all(sum(x) >= 0.6 * len(x) for x in flagged.values())
    return finds_each and sum(errors) >= 0.8 * len(errors) and sum(others) <= 0.1 * len(others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--languages", nargs="+", default=["en", "ru"], choices=prompts.LANGUAGES)
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--errors", type=int, default=50)
    parser.add_argument("--snr", type=float, help="add white noise so many dB below the speech")
    parser.add_argument("--show", action="store_true", help="print the misses and the other flags")
    flags = parser.parse_args()
    met = [measure(language, flags) for language in flags.languages]
    raise SystemExit(0 if all(met) else "a bar was missed")


if __name__ == "__main__":
    main()
