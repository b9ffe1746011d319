"""`transduct segment` on Asterisk's prompts, joined into one recording whose text is imperfect.

The bars: no line without a problem holds speech that its text lacks or text that was not said, and
such lines keep at least 90 % of the words that were both said and written.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import prompts
import soundfile

from transduct import speech

SOUND_RANGE = 0.03  # A prompt's speech is from its first sample this near its peak, to its last.
TOLERANCE_SECONDS = 0.05


def speech_span(prompt: prompts.Prompt, start: float) -> tuple[float, float]:
    levels = np.abs(prompt.samples())
    loud = np.flatnonzero(levels > SOUND_RANGE * levels.max())
    return start + loud[0] / prompts.RATE, start + loud[-1] / prompts.RATE


def make_text(
    said: list[prompts.Prompt], spare: list[prompts.Prompt], flags: argparse.Namespace
) -> list[tuple[int | None, str]]:
    """Each line of the text, after the number of its prompt, or None if it was not said."""
    draw = np.random.default_rng(flags.seed)
    if flags.wrong_text:
        return [(None, x.text) for x in spare[: len(said)]]

    def one_in(every: int) -> set[int]:
        return set(draw.permutation(len(said))[: len(said) // every].tolist()) if every else set()

    missing, added = one_in(flags.missing), one_in(flags.unsaid)
    lines: list[tuple[int | None, str]] = []
    for index, prompt in enumerate(said):
        lines += [(None, spare[index % len(spare)].text)] * (index in added)
        lines += [(index, prompt.text)] * (index not in missing)
    return lines


def fault_of(
    line: dict[str, Any], owners: list[int | None], spans: list[tuple[float, float]]
) -> str | None:
    """`owners` has the prompt of each of the line's words."""
    start, end = line["offset"], line["offset"] + line["duration"]
    held = {i for i, (a, b) in enumerate(spans) if min(b, end) - max(a, start) > TOLERANCE_SECONDS}
    if held - set(owners):
        return "speech that its text lacks"
    return "text that was not said" if set(owners) - held else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    add("--language", default="en", choices=prompts.LANGUAGES)
    add("--seed", type=int, default=101)
    add("--minutes", type=float, default=20)
    add("--gaps", type=float, nargs=2, default=(0.2, 1.0), help="the shortest and the longest")
    add("--missing", type=int, default=8, help="the text lacks one prompt in so many; 0 is none")
    add("--unsaid", type=int, default=0, help="the text has one more for so many")
    add("--wrong-text", action="store_true", help="the text is that of other prompts")
    add("--one-paragraph", action="store_true", help="the text has no line for each prompt")
    add("--show", action="store_true", help="print the lines that have a problem or a fault")
    flags = parser.parse_args()

    every = prompts.shuffled(flags.language, flags.seed)
    said = prompts.first_seconds(every, 60 * flags.minutes - 1)
    lengths = np.random.default_rng(flags.seed).uniform(*flags.gaps, len(said))
    said = said[
        : np.searchsorted(np.cumsum(lengths + [x.seconds for x in said]), 60 * flags.minutes)
    ]
    gaps = [prompts.gap(x, "noise", i) for i, x in enumerate(lengths[: len(said)])]
    samples, times = prompts.join([x.samples() for x in said], gaps)
    spans = [speech_span(x, start) for x, (start, _) in zip(said, times, strict=True)]
    written = make_text(said, every[len(said) :], flags)
    text = (" " if flags.one_paragraph else "\n").join(words for _, words in written)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They list what the text lacks.
        soundfile.write(Path(folder, "prompts.wav"), samples, prompts.RATE)
        lines = speech.segment(Path(folder, "prompts.wav"), text, model=flags.model).lines

    assert " ".join(line["text"] for line in lines).split() == text.split()
    owners = [owner for owner, words in written for _ in words.split()]
    total, kept, faults = sum(x is not None for x in owners), 0, 0
    for line in lines:
        count = len(line["text"].split())
        own, owners = owners[:count], owners[count:]
        fault = None if line["problem"] else fault_of(line, own, spans)
        faults += fault is not None
        kept += count * (not line["problem"] and not fault)
        if flags.show and (fault or (line["problem"] and any(x is not None for x in own))):
            print("   ", f"FAULT {fault}:" if fault else line["problem"], *list(line.values())[1:4])
    clean = [line["duration"] for line in lines if not line["problem"]]
    print(
        f"{len(samples) / prompts.RATE / 60:.1f} minutes, {len(said)} prompts: {len(clean)} lines "
        f"without a problem, of which {faults} should have one, and {len(lines) - len(clean)} "
        f"with; {kept} of {total} words kept; the longest line lasts "
        f"{max(line['duration'] for line in lines):.1f} s"
    )
    raise SystemExit(0 if faults == 0 and kept >= 0.9 * total else "a bar was missed")


if __name__ == "__main__":
    main()
