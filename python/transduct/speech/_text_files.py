"""Transcripts and lists of hotwords."""

import os
from pathlib import Path

from transduct.speech._subtitle_files import is_srt, is_vtt, read_srt, read_vtt
from transduct.speech._written import WrittenCue, WrittenText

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


def read_transcript(
    source: str | os.PathLike[str] | WrittenText, cue_per_line: bool = False
) -> WrittenText:
    """Plain text, SRT or WebVTT, as its content shows. A str is the text, and a path its file."""
    if isinstance(source, WrittenText):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a transcript must be a str or a path, not {type(source).__name__}")
    path = None if isinstance(source, str) else Path(source)
    content = source if isinstance(source, str) else read_text(Path(source))
    # Files that were concatenated have a byte-order mark at the start of each.
    text = "\n".join(line.removeprefix("\ufeff") for line in content.splitlines())
    keeps_cues, header = True, list[str]()
    if is_vtt(text):
        cues, header = read_vtt(text)
    elif is_srt(text):
        cues = read_srt(text)
    else:
        cues = [WrittenCue(" ".join(line.split())) for line in text.splitlines()]
        keeps_cues = cue_per_line
    cues = [cue for cue in cues if cue.text]
    if not cues:
        raise ValueError(f"the transcript {path} is empty" if path else "the transcript is empty")
    words = [word for cue in cues for word in cue.text.split()]
    return WrittenText(words, cues, keeps_cues, header, path)


def read_hotwords(path: Path) -> list[str]:
    """A phrase for each line that is not empty."""
    return [line for line in read_text(path).splitlines() if line.strip()]
