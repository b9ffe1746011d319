"""Transcribed speech as log-mel features and text, for the training examples."""

import gzip
import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import soundfile
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

MELS = 40
FRAMES_PER_SECOND = 100
WINDOW_SECONDS = 0.032
HIGHEST_HZ = 4000  # All that 8 kHz telephone speech holds.
MEL_CORNER_HZ = 700  # The mel scale is log(1 + hertz / 700).
WINDOW_AT_8_KHZ = 256  # Samples. Spectra are scaled to what this window would give.
EPSILON = 1e-5  # Keeps silence from giving log(0), or a division by 0.
LONGEST_PROMPT_SECONDS = 12
BATCH_FRAMES = 20 * FRAMES_PER_SECOND  # With padding.
PROMPT_TEXT = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
PROMPT_AUDIO = Path("/usr/share/asterisk/sounds/en_US_f_Allison")


@dataclass
class Utterance:
    name: str
    features: Tensor  # [frames of 10 ms, MELS]
    text: str


def log_mel(path: Path, offset: float = 0, duration: float | None = None) -> Tensor:
    """Normalised features of the band up to 4 kHz, so that any sample rate gives the same."""
    with soundfile.SoundFile(path) as file:
        rate = file.samplerate
        file.seek(round(offset * rate))
        count = -1 if duration is None else round(duration * rate)
        wave = torch.from_numpy(file.read(count, "float32", always_2d=True)).mean(1)
    size = round(WINDOW_SECONDS * rate)
    if len(wave) < size:
        raise ValueError(f"{path} is shorter than 32 ms")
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
    if not isinstance(text, str):
        raise ValueError(f"text is {json.dumps(text)}, but must be a string")
    composed = unicodedata.normalize("NFC", text.lower())
    return " ".join("".join(" " if separates_words(c) else c for c in composed).split())


def read_manifest(path: Path) -> list[Utterance]:
    """JSON lines with `audio_filepath` and `text`; with an `offset`, `duration` counts too."""
    utterances = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = {key.lower(): value for key, value in json.loads(line).items()}
            audio = path.parent / Path(entry["audio_filepath"]).expanduser()
            if not audio.is_file():
                raise ValueError(f"there is no file {audio}")
            segment = (
                (entry["offset"], entry.get("duration")) if entry.get("offset") is not None else ()
            )
            name = entry["audio_filepath"] + (f"@{segment[0]}" if segment else "")
            utterances.append(Utterance(name, log_mel(audio, *segment), normalise(entry["text"])))
        except KeyError as error:
            raise ValueError(f"{path}, line {number}: {error} is missing") from error
        except (ValueError, TypeError, AttributeError, soundfile.SoundFileError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    return utterances


def read_prompts() -> list[Utterance]:
    """Asterisk's English prompts (Allison Smith, CC BY-SA 3.0) that are plain words under 12 s."""
    if not (PROMPT_TEXT.exists() and PROMPT_AUDIO.exists()):
        raise ValueError(
            "the default speech is missing: apt-get install asterisk-core-sounds-en "
            "asterisk-core-sounds-en-wav, or pass --manifest"
        )
    utterances = []
    for name, text in re.findall(
        r"^([\w/-]+): (.*)$", gzip.decompress(PROMPT_TEXT.read_bytes()).decode(), re.M
    ):
        audio = PROMPT_AUDIO / f"{name}.wav"
        is_words = re.fullmatch(r"[A-Za-z ',.?!:;\"-]+", text)
        if is_words and audio.exists() and soundfile.info(audio).duration < LONGEST_PROMPT_SECONDS:
            utterances.append(Utterance(name, log_mel(audio), normalise(text)))
    return utterances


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
