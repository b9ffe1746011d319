"""Asterisk's prompts in five languages: their texts, recordings joined from them, and word error.

They come from Debian's asterisk-core-sounds-LANGUAGE and asterisk-core-sounds-LANGUAGE-wav.
"""

import gzip
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
import soundfile
from numpy.typing import NDArray

LANGUAGES = ("en", "es", "fr", "it", "ru")
RATE = 8000
_NOT_SPOKEN = re.compile(r"\[.*?\]|\(.*?\)|<.*?>")  # Descriptions of tones, and remarks.
_FILLINGS = {"zeros": 0.0, "dither": 2.0**-15, "noise": 1e-3}  # Deviations: noise is at -60 dB.


class Prompt(NamedTuple):
    language: str
    name: str
    text: str
    path: Path
    seconds: float

    def samples(self) -> NDArray[np.float32]:
        return np.asarray(soundfile.read(self.path, dtype="float32")[0])


def spoken_prompts(language: str = "en") -> dict[str, Prompt]:
    """The prompts that have both a recording and words, by name."""
    package = f"asterisk-core-sounds-{language}"
    listing = Path(f"/usr/share/doc/{package}/core-sounds-{language}.txt.gz")
    folder = Path("/usr/share/asterisk/sounds", language)
    if not (listing.exists() and folder.exists()):
        raise SystemExit(f"the prompts are missing: apt-get install {package} {package}-wav")
    lines = gzip.decompress(listing.read_bytes()).decode()
    found = {}
    for name, written in re.findall(r"^([\w/-]+): (.*)$", lines, re.M):
        text, path = " ".join(_NOT_SPOKEN.sub(" ", written).split()), folder / f"{name}.wav"
        if words(text) and path.exists():
            found[name] = Prompt(language, name, text, path, soundfile.info(path).duration)
    return found


def shuffled(language: str, seed: int) -> list[Prompt]:
    prompts = sorted(spoken_prompts(language).values())
    return [prompts[i] for i in np.random.default_rng(seed).permutation(len(prompts))]


def first_seconds(prompts: Sequence[Prompt], seconds: float) -> list[Prompt]:
    """As few of the first prompts as last that long."""
    return list(prompts[: np.searchsorted(np.cumsum([x.seconds for x in prompts]), seconds) + 1])


def gap(seconds: float, filling: str = "zeros", seed: int = 0) -> NDArray[np.float32]:
    """`filling` is zeros, dither or noise."""
    noise = np.random.default_rng(seed).standard_normal(round(seconds * RATE), np.float32)
    return _FILLINGS[filling] * noise


def join(
    sounds: Sequence[NDArray[np.float32]], gaps: Sequence[NDArray[np.float32]]
) -> tuple[NDArray[np.float32], list[tuple[float, float]]]:
    """Each sound and then its gap, at `RATE`; and each sound's start and end in seconds."""
    parts = [part for pair in zip(sounds, gaps, strict=True) for part in pair]
    edges = (np.cumsum([0, *map(len, parts)]) / RATE).tolist()
    return np.concatenate(parts), list(zip(edges[:-1:2], edges[1::2], strict=True))


def words(text: str) -> str:
    """Letter case and punctuation do not count. How a number is written does."""
    return " ".join(re.findall(r"[\w']+", text.lower()))


def word_errors(said: Iterable[str], heard: Iterable[str]) -> tuple[int, int]:
    """The words that were replaced, lost or added, and the words that were said.

    Each side's texts are joined, so the two may be divided differently.
    """
    reference = words(" ".join(said))
    edits = jiwer.process_words(reference, words(" ".join(heard)))
    return edits.substitutions + edits.deletions + edits.insertions, len(reference.split())
