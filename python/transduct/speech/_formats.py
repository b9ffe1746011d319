"""The words of a recording, as the text of each output format."""

import html
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transduct.speech._subtitles import make_cues
from transduct.speech._timed import Span, Word, clock
from transduct.speech._written import WrittenCue, WrittenText

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_CONFIDENCE_DIGITS = 4
# These are escaped in a file's name, so that each result stays on one line.
_BREAKS_A_LINE = re.compile("[\x00-\x1f\x85\u2028\u2029]")
# SRT has no escapes, so such text on one line would be read as the times of a new cue.
_TIME_AND_ARROW = re.compile(r"(\d:\d[\d:.,]*) ?(-+ ?>)")


class Content(NamedTuple):
    """The fields of a `Transcript` that a format may write."""

    words: list[Word]
    duration: float
    audio: Path | None
    missed: list[Span]
    unwritten: list[Span]
    unsaid: list[int]
    damage: list[str]
    written: WrittenText | None
    # Whether the result must name its recording, since it shares an output with others.
    is_named: bool


def printable(name: str | os.PathLike[str]) -> str:
    """A file's name as valid text, with an escape such as \\xe9 for each byte that is not UTF-8."""
    return os.fspath(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


def recording_id(audio: Path | None) -> str:
    """The recording's name in CTM, whose fields end at white space and whose comments have ;;."""
    return re.sub(r"[\s;]", "_", printable(audio.stem)) if audio else "audio"


def _text(result: Content) -> Iterator[str]:
    name = _BREAKS_A_LINE.sub(lambda x: ascii(x[0])[1:-1], printable(result.audio or ""))
    text = " ".join(word.text for word in result.words)
    yield f"{name}\t{text}" if result.is_named else text


def _json(result: Content) -> Iterator[str]:
    fields: dict[str, Any] = (
        {"audio": result.audio and printable(result.audio)} if result.is_named else {}
    )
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
        "unsaid": result.unsaid,
        "damage": result.damage,
    }
    yield json.dumps(fields | {key: x for key, x in faults.items() if x}, ensure_ascii=False)


def _ctm(result: Content) -> Iterator[str]:
    name = recording_id(result.audio)
    for word in result.words:
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        yield f"{name} 1 {times} {word.text} {word.confidence:.{_CONFIDENCE_DIGITS}f}"


def _cues(result: Content) -> Iterator[tuple[float, float, WrittenCue]]:
    written = result.written
    for index, cue in enumerate(make_cues(result.words, result.duration, written, result.unsaid)):
        given = written.cues[index] if written and written.keeps_cues else WrittenCue(cue.text)
        yield cue.start, cue.end, given


def _srt(result: Content) -> Iterator[str]:
    for number, (start, end, cue) in enumerate(_cues(result), 1):
        text = _TIME_AND_ARROW.sub(r"\1\n\2", cue.srt or cue.text)
        yield f"{number}\n{clock(start, ',')} --> {clock(end, ',')}\n{text}\n"


def _vtt(result: Content) -> Iterator[str]:
    for block in ["WEBVTT", *(result.written.vtt_header if result.written else [])]:
        yield f"{block}\n"
    for start, end, cue in _cues(result):
        if cue.identifier:
            yield cue.identifier
        yield f"{clock(start)} --> {clock(end)} {cue.settings}".rstrip()
        yield f"{cue.vtt or html.escape(cue.text, quote=False)}\n"


def _intervals(result: Content) -> Iterator[tuple[float, float, str]]:
    """The words and the gaps between them, since a tier of Praat must cover the whole recording."""
    reached = 0.0
    for word in result.words:
        if word.start > reached:
            yield reached, word.start, ""
        yield word.start, word.end, word.text
        reached = word.end
    if reached < result.duration:
        yield reached, result.duration, ""


def _textgrid(result: Content) -> Iterator[str]:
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
    lines: Callable[[Content], Iterator[str]]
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


def choose_format(
    path: str | os.PathLike[str], given: str | None, default: str = "text", option: str = "format="
) -> str:
    """The format that was given, or else that of the suffix. A name with none gets `default`.

    `option` is how the user gives a format, for the error message.
    """
    if given is not None:
        if given.lower() not in FORMATS:
            raise ValueError(f"the format {given!r} is not one of {', '.join(FORMATS)}")
        return given.lower()
    suffix = Path(path).suffix.lower()
    if suffix and suffix not in FORMAT_OF_SUFFIX:
        known = ", ".join(form.suffix for form in FORMATS.values())
        raise ValueError(f"the suffix of {path} is not one of {known}, so give {option}")
    return FORMAT_OF_SUFFIX.get(suffix, default)


def plot_format(path: str | os.PathLike[str]) -> str:
    """The kind of picture that the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix not in PLOT_SUFFIXES:
        raise ValueError(f"the plot {path} must end in {', '.join(PLOT_SUFFIXES)}")
    return suffix.removeprefix(".")
