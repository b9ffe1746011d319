"""Recordings with transcripts as they were written, for finetune.py."""

import gzip
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from speech_data import PROMPT_AUDIO, PROMPT_TEXT

SHORTEST_SECONDS = 0.05  # Features are normalised over time, which takes a few frames.


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    offset: float
    seconds: float

    def samples(self, sample_rate: int) -> np.ndarray:
        """One channel, at this rate."""
        rate = soundfile.info(self.path).samplerate
        start, count = round(self.offset * rate), round(self.seconds * rate)
        channels, _ = soundfile.read(self.path, count, start, dtype="float32", always_2d=True)
        return soxr.resample(channels.mean(1), rate, sample_rate)


def recording(
    path: Path, text: str, offset: float | None = None, duration: float | None = None
) -> Recording:
    """The whole file, or with an `offset` a part of it."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if offset is not None and offset < 0:
        raise ValueError(f"the offset {offset} is negative")
    seconds = soundfile.info(path).duration - (offset or 0)
    if offset is not None and duration is not None:
        seconds = min(seconds, duration)
    if seconds < SHORTEST_SECONDS:
        raise ValueError(f"{path} gives less than {SHORTEST_SECONDS} s of audio")
    return Recording(path, " ".join(text.split()), offset or 0, seconds)


def list_manifest(manifest: Path) -> list[Recording]:
    """JSON lines with `audio_filepath` and `text`, and perhaps `offset` and `duration`."""
    found = []
    for number, line in enumerate(manifest.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                row = {key.lower(): value for key, value in json.loads(line).items()}
                path = manifest.parent / Path(row["audio_filepath"]).expanduser()
                found.append(recording(path, row["text"], row.get("offset"), row.get("duration")))
        except (KeyError, ValueError, TypeError, AttributeError, soundfile.SoundFileError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{manifest}, line {number}: {cause}") from error
    return found


def list_prompts() -> list[Recording]:
    """Asterisk's English prompts (Allison Smith, CC BY-SA 3.0) that are plain words."""
    if not PROMPT_TEXT.exists() or not PROMPT_AUDIO.exists():
        raise ValueError(
            "pass --manifest, or install the default speech: "
            "apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav"
        )
    transcripts = gzip.decompress(PROMPT_TEXT.read_bytes()).decode()
    plain = re.findall(r"^([\w/-]+): ([A-Za-z][A-Za-z ',.?!:;-]*)$", transcripts, re.M)
    files = [(PROMPT_AUDIO / f"{name}.wav", text) for name, text in plain]
    return [recording(path, text) for path, text in files if path.exists()]
