"""Transcripts and lists of hotwords."""

import os
from dataclasses import dataclass
from pathlib import Path

_MOST_BYTES = 64 * 2**20  # A thousand hours of speech.


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path} is too large for a text: the limit is {_MOST_BYTES >> 20} MiB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8 text: save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes in it, as UTF-16 does: save it as UTF-8")
    return text


@dataclass(frozen=True)
class WrittenText:
    """A transcript's words as they are written, and the lines that they stand in."""

    words: list[str]
    line_starts: list[int]  # The number of the first word of each line, or of each subtitle.


def read_transcript(source: str | os.PathLike[str], cue_per_line: bool = False) -> WrittenText:
    """A str is the text itself, and a path names its file."""
    words: list[str] = []
    starts = []
    for line in (source if isinstance(source, str) else read_text(Path(source))).splitlines():
        if line.split():
            starts.append(len(words))
            words += line.split()
    if not words:
        name = "" if isinstance(source, str) else f" {source}"
        raise ValueError(f"the transcript{name} is empty")
    return WrittenText(words, starts)


def read_hotwords(path: Path) -> list[str]:
    """A phrase for each line that is not empty."""
    return [line for line in read_text(path).splitlines() if line.strip()]
