"""Transcribed speech as log-mel features and text, for the training examples."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speech_recordings import Recording, list_manifest, list_prompts

MELS = 40
FRAMES_PER_SECOND = 100
WINDOW_SECONDS = 0.032
HIGHEST_HZ = 4000  # All that 8 kHz telephone speech holds.
MEL_CORNER_HZ = 700  # The mel scale is log(1 + hertz / 700).
WINDOW_AT_8_KHZ = 256  # Samples. Spectra are scaled to what this window would give.
EPSILON = 1e-5  # Keeps silence from giving log(0), or a division by 0.
LONGEST_PROMPT_SECONDS = 12
BATCH_FRAMES = 20 * FRAMES_PER_SECOND  # With padding.
PROMPT_WORDS = r"[A-Za-z ',.?!:;\"-]+"


@dataclass
class Utterance:
    name: str
    features: Tensor  # [frames of 10 ms, MELS]
    text: str


def log_mel(recording: Recording) -> Tensor:
    """Normalised features of the band up to 4 kHz, so that any sample rate gives the same."""
    samples, rate = recording.read()
    wave, size = torch.from_numpy(samples), round(WINDOW_SECONDS * rate)
    spectrum = torch.stft(
        wave, size, rate // FRAMES_PER_SECOND, window=torch.hann_window(size), return_complex=True
    )
    mels = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / MEL_CORNER_HZ)
    position = mels / torch.log1p(torch.tensor(HIGHEST_HZ / MEL_CORNER_HZ)) * (MELS + 1)
    filters = (1 - (position - torch.arange(1, MELS + 1)[:, None]).abs()).clamp(min=0)
    features = (filters @ (spectrum.abs() * WINDOW_AT_8_KHZ / size).square() + EPSILON).log().T
    return (features - features.mean()) / (features.std() + EPSILON)


def separates_words(character: str) -> bool:
    """Punctuation and control characters do, but for the apostrophe."""
    return character != "'" and unicodedata.category(character).startswith(("P", "Cc"))


def normalise(text: str) -> str:
    """Lower-case words without punctuation, in Unicode's composed form. Every mark is kept."""
    composed = unicodedata.normalize("NFC", text.lower())
    return " ".join("".join(" " if separates_words(c) else c for c in composed).split())


def to_utterance(recording: Recording) -> Utterance:
    return Utterance(recording.name, log_mel(recording), normalise(recording.text))


def read_manifest(path: Path) -> list[Utterance]:
    return [to_utterance(recording) for recording in list_manifest(path)]


def read_prompts() -> list[Utterance]:
    """Asterisk's English prompts that are plain words under 12 s."""
    prompts = list_prompts(PROMPT_WORDS)
    return [to_utterance(x) for x in prompts if x.seconds < LONGEST_PROMPT_SECONDS]


def make_batches(utterances: list[Utterance], alphabet: str, device: str) -> list[list[Tensor]]:
    """Utterances of like length, about 20 s to a batch: features, targets and their lengths."""
    groups: list[list[Utterance]] = [[]]
    for utterance in sorted(utterances, key=lambda utterance: len(utterance.features)):
        if groups[-1] and (len(groups[-1]) + 1) * len(utterance.features) > BATCH_FRAMES:
            groups.append([])
        groups[-1].append(utterance)
    batches = []
    for group in groups:
        features = [utterance.features for utterance in group]
        targets = [
            torch.tensor([alphabet.index(c) for c in u.text], dtype=torch.int32) for u in group
        ]
        padded = [pad_sequence(rows, batch_first=True) for rows in (features, targets)]
        lengths = [
            torch.tensor(list(map(len, rows)), dtype=torch.int32) for rows in (features, targets)
        ]
        batches.append([tensor.to(device) for tensor in padded + lengths])
    return batches
