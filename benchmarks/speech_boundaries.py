"""How far the word boundaries of `transduct.speech` lie from known ones, with the real Parakeet.

python benchmarks/speech_boundaries.py [--timit FOLDER]

FOLDER is corpora/timit of NLTK's data, such as in conda-forge's package nltk_data.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from prompts import RATE, gap, join, shuffled
from speech_accuracy import MODEL

from transduct.speech import Recognizer

TIMIT_RATE = 16000
HOP = RATE // 100
SOUND_RANGE = 1e-4  # A prompt's sound ends with its last hop within 40 dB of its loudest.
MOST_LATE_SECONDS = 0.25


def measure_timit(recognizer: Recognizer, folder: Path) -> None:
    """Aligns each recording with its sentence, and compares each word's start and end."""
    errors = []
    for path in sorted(folder.glob("*/*.wrd")):
        rows = [line.split() for line in path.read_text().splitlines()]
        result = recognizer.align(path.with_suffix(".wav"), " ".join(row[2] for row in rows))
        for word, (start, end, _) in zip(result.words, rows, strict=True):
            errors += [word.start - int(start) / TIMIT_RATE, word.end - int(end) / TIMIT_RATE]
    sizes = 1000 * np.abs(errors)
    print(
        f"TIMIT: {len(sizes)} boundaries are off by {sizes.mean():.0f} ms on average, and "
        f"{np.mean(sizes <= 100):.0%} by at most 100 ms"
    )


def measure_last_words(recognizer: Recognizer) -> bool:
    """Whether the last word of each prompt ends with its sound, when noise follows it."""
    sounds = [x.samples() for x in shuffled("en", seed=1) if 2 <= x.seconds <= 8][:20]
    samples, spans = join(sounds, [gap(0.7, "noise", seed) for seed in range(len(sounds))])
    words, late = recognizer.transcribe(samples, RATE).words, []
    for sound, (start, end) in zip(sounds, spans, strict=True):
        powers = sound[: len(sound) // HOP * HOP].reshape(-1, HOP).var(1)
        hops = np.flatnonzero(powers > SOUND_RANGE * powers.max())[-1] + 1
        late.append(max(x.end for x in words if x.start < end) - start - hops * HOP / RATE)
    print(f"before noise, last words end from {min(late):+.2f} to {max(late):+.2f} s off the sound")
    return bool(max(late) <= MOST_LATE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--timit", type=Path)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    recognizer = Recognizer(MODEL)
    if flags.timit:
        measure_timit(recognizer, flags.timit)
    if not measure_last_words(recognizer):
        raise SystemExit("below the bar: last words")


if __name__ == "__main__":
    main()
