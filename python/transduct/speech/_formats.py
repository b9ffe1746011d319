"""The words of a recording, as the text of each output format."""

import html
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transduct.speech._timed import clock

if TYPE_CHECKING:
    from transduct.speech._transcript import Transcript

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_CONFIDENCE_DIGITS = 4
_BREAKS_A_LINE = re.compile("[\x00-\x1f\x85\u2028\u2029]")


def printable(name: str | os.PathLike[str]) -> str:
    """A file's name as valid text, with an escape such as \\xe9 for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def recording_id(audio: Path | None) -> str:
    """The recording's name in CTM, whose fields end at white space and whose comments have ;;."""
    return re.sub(r"[\s;]", "_", printable(audio.stem)) if audio else "audio"


def _text(result: "Transcript", named: bool) -> Iterator[str]:
    name = _BREAKS_A_LINE.sub(lambda x: ascii(x[0])[1:-1], printable(result.audio or ""))
    yield f"{name}\t{result.text}" if named else result.text


def _json(result: "Transcript", named: bool) -> Iterator[str]:
    fields: dict[str, Any] = {"audio": result.audio and printable(result.audio)} if named else {}
    fields["words"] = [
        {
            "word": word.text,
            "start": word.start,
            "end": word.end,
            "confidence": round(word.confidence, _CONFIDENCE_DIGITS),
        }
        for word in result.words
    ]
    faults = {
        "missed": [span._asdict() for span in result.missed],
        "unwritten": [span._asdict() for span in result.unwritten],
        "damage": result.damage,
        "error": result.error and printable(result.error),
    }
    yield json.dumps(fields | {key: x for key, x in faults.items() if x}, ensure_ascii=False)


def _ctm(result: "Transcript", named: bool) -> Iterator[str]:
    name = recording_id(result.audio)
    for word in result.words:
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        yield f"{name} 1 {times} {word.text} {word.confidence:.{_CONFIDENCE_DIGITS}f}"


def _srt(result: "Transcript", named: bool) -> Iterator[str]:
    for number, cue in enumerate(result.cues, 1):
        yield f"{number}\n{clock(cue.start, ',')} --> {clock(cue.end, ',')}\n{cue.text}\n"


def _vtt(result: "Transcript", named: bool) -> Iterator[str]:
    yield "WEBVTT\n"
    for cue in result.cues:
        yield f"{clock(cue.start)} --> {clock(cue.end)}\n{html.escape(cue.text, quote=False)}\n"


def _intervals(result: "Transcript") -> Iterator[tuple[float, float, str]]:
    """The words and the gaps between them, since a tier of Praat has no holes."""
    reached = 0.0
    for word in result.words:
        if word.start > reached:
            yield reached, word.start, ""
        yield word.start, word.end, word.text
        reached = word.end
    if reached < result.duration:
        yield reached, result.duration, ""


def _textgrid(result: "Transcript", named: bool) -> Iterator[str]:
    intervals, length = list(_intervals(result)), f"{result.duration:.3f}"
    yield f"""\
File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = {length}
tiers? <exists>
size = 1
item []:
    item [1]:
        class = "IntervalTier"
        name = "words"
        xmin = 0
        xmax = {length}
        intervals: size = {len(intervals)}"""
    for number, (start, end, text) in enumerate(intervals, 1):
        escaped = text.replace('"', '""')
        yield f"""\
        intervals [{number}]:
            xmin = {start:.3f}
            xmax = {end:.3f}
            text = "{escaped}\""""


class Format(NamedTuple):
    suffix: str
    lines: Callable[["Transcript", bool], Iterator[str]]
    holds_several: bool  # Whether the results of several recordings may follow one another.


FORMATS = {
    "text": Format(".txt", _text, holds_several=True),
    "json": Format(".json", _json, holds_several=True),
    "ctm": Format(".ctm", _ctm, holds_several=True),
    "srt": Format(".srt", _srt, holds_several=False),
    "vtt": Format(".vtt", _vtt, holds_several=False),
    "textgrid": Format(".TextGrid", _textgrid, holds_several=False),
}
FORMAT_OF_SUFFIX = {form.suffix.lower(): name for name, form in FORMATS.items()}


def choose_format(path: str | os.PathLike[str], given: str | None, default: str = "text") -> str:
    """The format that was given, or else that of the suffix. A name with none gets `default`."""
    if given is not None:
        if given.lower() not in FORMATS:
            raise ValueError(f"the format {given!r} is not one of {', '.join(FORMATS)}")
        return given.lower()
    suffix = Path(path).suffix.lower()
    if suffix and suffix not in FORMAT_OF_SUFFIX:
        known = ", ".join(form.suffix for form in FORMATS.values())
        raise ValueError(f"the suffix of {path} is not one of {known}, so give the format")
    return FORMAT_OF_SUFFIX.get(suffix, default)


def plot_format(path: str | os.PathLike[str]) -> str:
    """The kind of picture that the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix not in PLOT_SUFFIXES:
        raise ValueError(f"the plot {path} must end in {', '.join(PLOT_SUFFIXES)}")
    return suffix.removeprefix(".")
