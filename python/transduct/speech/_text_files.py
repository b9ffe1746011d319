"""Reads transcripts and lists of hotwords."""

import os
import re
from pathlib import Path

from transduct.speech._subtitle_files import has_cues, is_srt, is_vtt, read_srt, read_vtt
from transduct.speech._written import WrittenCue, WrittenText

_MOST_BYTES = 64 * 2**20  # A thousand hours of speech.
TRANSCRIPT_SUFFIXES = (".txt", ".srt", ".vtt")
# How other formats begin. Their markup and times would be aligned as if they were words.
_OTHER_FORMATS = {
    "SubStation Alpha": r"\[Script Info\]",
    "XML or HTML": r"<(\?xml|tt\b|sami>|html\b|!doctype )",
    "RTF": r"\{\\rtf",
    "JSON": r'(\[\s*)?\{\s*"[^"\n]*"\s*:',
    "SubViewer": r"\d+:\d\d:\d\d\.\d+,\d+:\d\d:",
    "MicroDVD": r"\{\d+\}\{\d+\}",
    "TextGrid": r'File type = "ooTextFile',
}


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


def _check_plain(text: str, name: str) -> None:
    for kind, start in _OTHER_FORMATS.items():
        if re.match(start, text.lstrip(), re.I):
            raise ValueError(f"{name} is {kind}: save it as plain text, SRT or WebVTT")
    if has_cues(text):
        raise ValueError(f"{name} has plain text and then subtitles: it must be one or the other")


def read_transcript(
    source: str | os.PathLike[str] | WrittenText, cue_per_line: bool = False
) -> WrittenText:
    """Plain text, SRT or WebVTT, as its content shows. A str is the text, and a path its file."""
    if isinstance(source, WrittenText):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a transcript must be a str or a path, not {type(source).__name__}")
    path = None if isinstance(source, str) else Path(source)
    name = f"the transcript {path}" if path else "the transcript"
    if not path and str(source).lower().endswith(TRANSCRIPT_SUFFIXES) and os.path.isfile(source):
        raise ValueError(f"a str is the transcript itself: for the file, give Path({source!r})")
    content = source if isinstance(source, str) else read_text(Path(source))
    # Files that were concatenated have a byte-order mark at the start of each.
    # Some old programs end a file with Ctrl-Z.
    text = "\n".join(line.removeprefix("\ufeff") for line in content.rstrip("\x1a").splitlines())
    keeps_cues, header = True, list[str]()
    if is_vtt(text):
        cues, header = read_vtt(text)
    elif is_srt(text):
        cues = read_srt(text)
    else:
        _check_plain(text, name)
        cues = [WrittenCue(" ".join(line.split())) for line in text.splitlines()]
        keeps_cues = cue_per_line
    cues = [cue for cue in cues if cue.text]
    if not cues:
        raise ValueError(f"{name} is empty")
    words = [word for cue in cues for word in cue.text.split()]
    return WrittenText(words, cues, keeps_cues, header, path)


def read_hotwords(path: Path) -> list[str]:
    """A phrase for each line that is not empty."""
    return [line for line in read_text(path).splitlines() if line.strip()]
