"""Transcripts and lists of hotwords."""

from pathlib import Path

_MOST_BYTES = 64 * 2**20  # A thousand hours of speech.


def _read(path: Path) -> str:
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


def read_transcript(path: Path) -> list[str]:
    """Its words, as they are written."""
    words = _read(path).split()
    if not words:
        raise ValueError(f"the transcript {path} is empty")
    return words


def read_hotwords(path: Path) -> list[str]:
    """A phrase for each line that is not empty."""
    return [line for line in _read(path).splitlines() if line.strip()]
