"""Transcribed speech as batches of log-mel features and characters."""

import gzip
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from transduct.speech import read_manifest, read_samples

RATE = 8000  # The rate of telephone speech. Other recordings are resampled to it.
FRAMES_PER_SECOND = 100
WINDOW = 256  # Samples.
MELS = 40
MEL_CORNER_HZ = 700  # The mel scale is log(1 + hertz / 700).
EPSILON = 1e-5  # Keeps silence from giving log(0), or a division by 0.
BATCH_FRAMES = 20 * FRAMES_PER_SECOND  # With padding.

PROMPT_TEXT = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
PROMPT_AUDIO = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
LONGEST_PROMPT_FRAMES = 12 * FRAMES_PER_SECOND


class Utterance(NamedTuple):
    path: Path
    features: Tensor  # [frames of 10 ms, MELS]
    text: str


class Batch(NamedTuple):
    features: Tensor  # [B, frames, MELS]
    feature_lengths: Tensor  # [B]
    targets: Tensor  # [B, U]
    target_lengths: Tensor  # [B]


def log_mel(wave: Tensor) -> Tensor:
    """Features with a mean of 0 and a deviation of 1."""
    hop, window = RATE // FRAMES_PER_SECOND, torch.hann_window(WINDOW)
    spectrum = torch.stft(
        wave, WINDOW, hop, window=window, pad_mode="constant", return_complex=True
    )
    mels = torch.log1p(torch.fft.rfftfreq(WINDOW, 1 / RATE) / MEL_CORNER_HZ)
    position = mels / mels[-1] * (MELS + 1)
    filters = (1 - (position - torch.arange(1, MELS + 1)[:, None]).abs()).clamp(min=0)
    features = (filters @ spectrum.abs().square() + EPSILON).log().T
    return (features - features.mean()) / (features.std() + EPSILON)


def separates_words(character: str) -> bool:
    """Punctuation and control characters separate words, except for the apostrophe."""
    return character != "'" and unicodedata.category(character).startswith(("P", "Cc"))


def normalise(text: str) -> str:
    """Lower-case words without punctuation, in Unicode's composed form. Every accent is kept."""
    composed = unicodedata.normalize("NFC", text.lower())
    return " ".join("".join(" " if separates_words(c) else c for c in composed).split())


def read_utterance(
    path: Path, text: str, offset: float = 0, duration: float | None = None
) -> Utterance:
    wave = torch.from_numpy(read_samples(path, RATE, offset, duration))
    return Utterance(path, log_mel(wave), normalise(text))


def read_prompts() -> list[Utterance]:
    """Asterisk's English prompts (Allison Smith, CC BY-SA 3.0) that are plain words under 12 s."""
    if not (PROMPT_TEXT.exists() and PROMPT_AUDIO.exists()):
        raise ValueError(
            "the default speech is missing: apt-get install asterisk-core-sounds-en "
            "asterisk-core-sounds-en-wav, or pass --manifest"
        )
    listing = gzip.decompress(PROMPT_TEXT.read_bytes()).decode()
    named = re.findall(r"^([\w/-]+): ([A-Za-z ',.?!:;\"-]+)$", listing, re.M)
    paths = [(PROMPT_AUDIO / f"{name}.wav", text) for name, text in named]
    prompts = [read_utterance(path, text) for path, text in paths if path.exists()]
    return [prompt for prompt in prompts if len(prompt.features) <= LONGEST_PROMPT_FRAMES]


def read_speech(manifest: Path | None) -> list[Utterance]:
    """The lines of a manifest that have no `problem`, or else the prompts."""
    if manifest is None:
        return read_prompts()
    lines = [line for line in read_manifest(manifest) if line.problem is None]
    return [read_utterance(Path(x.audio), x.text, x.offset, x.duration) for x in lines]


def make_batch(utterances: list[Utterance], alphabet: str, device: torch.device | str) -> Batch:
    features = [x.features for x in utterances]
    targets = [torch.tensor([*map(alphabet.index, x.text)], dtype=torch.int32) for x in utterances]
    tensors = []
    for rows in (features, targets):
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32)
        tensors += [pad_sequence(rows, batch_first=True), lengths]
    return Batch(*(tensor.to(device) for tensor in tensors))


def group_by_length(utterances: list[Utterance]) -> list[list[Utterance]]:
    """Groups of utterances of like length, each of which makes a batch of about 20 s."""
    groups: list[list[Utterance]] = [[]]
    for utterance in sorted(utterances, key=lambda utterance: len(utterance.features)):
        if groups[-1] and (len(groups[-1]) + 1) * len(utterance.features) > BATCH_FRAMES:
            groups.append([])
        groups[-1].append(utterance)
    return groups
