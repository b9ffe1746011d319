"""The words of a recording, as the text of each output format."""

import html
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from transduct.speech._subtitles import make_cues
from transduct.speech._words import MILLISECONDS, Word

_CONFIDENCE_DIGITS = 4


@dataclass(frozen=True)
class Result:
    audio: Path
    milliseconds: int
    words: list[Word]
    shares_output: bool = False  # With other recordings, so that it must say which it is.


def recording_id(audio: Path) -> str:
    """Its name in CTM, whose fields end at white space and whose comments begin with ;;."""
    return re.sub(r"[\s;]", "_", audio.stem)


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / MILLISECONDS:.3f}"


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, fraction = divmod(milliseconds, MILLISECONDS)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{fraction:03}"


def _text(result: Result) -> Iterator[str]:
    name = f"{result.audio}\t" if result.shares_output else ""
    yield name + " ".join(word.text for word in result.words)


def _json(result: Result) -> Iterator[str]:
    name = {"audio": str(result.audio)} if result.shares_output else {}
    words = [
        {
            "word": word.text,
            "start": word.start / MILLISECONDS,
            "end": word.end / MILLISECONDS,
            "confidence": round(word.confidence, _CONFIDENCE_DIGITS),
        }
        for word in result.words
    ]
    yield json.dumps({**name, "words": words}, ensure_ascii=False)


def _ctm(result: Result) -> Iterator[str]:
    name = recording_id(result.audio)
    for word in result.words:
        times = f"{_seconds(word.start)} {_seconds(word.end - word.start)}"
        yield f"{name} 1 {times} {word.text} {word.confidence:.{_CONFIDENCE_DIGITS}f}"


def _srt(result: Result) -> Iterator[str]:
    for number, cue in enumerate(make_cues(result.words), 1):
        yield str(number)
        yield f"{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}"
        yield from cue.lines
        yield ""


def _vtt(result: Result) -> Iterator[str]:
    yield "WEBVTT"
    yield ""
    for cue in make_cues(result.words):
        yield f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}"
        yield from (html.escape(line, quote=False) for line in cue.lines)
        yield ""


def _intervals(result: Result) -> Iterator[tuple[int, int, str]]:
    """The words and the gaps between them, since a tier of Praat has no holes."""
    reached = 0
    for word in result.words:
        if word.start > reached:
            yield reached, word.start, ""
        yield word.start, word.end, word.text
        reached = word.end
    if reached < result.milliseconds:
        yield reached, result.milliseconds, ""


def _textgrid(result: Result) -> Iterator[str]:
    intervals, length = list(_intervals(result)), _seconds(result.milliseconds)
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
            xmin = {_seconds(start)}
            xmax = {_seconds(end)}
            text = "{escaped}\""""


class Format(NamedTuple):
    suffix: str
    lines: Callable[[Result], Iterator[str]]
    holds_several: bool  # Whether the results of several recordings may follow one another.

    def encode(self, result: Result) -> bytes:
        """UTF-8. A file's name keeps its bytes."""
        return "".join(f"{line}\n" for line in self.lines(result)).encode(errors="surrogateescape")


FORMATS = {
    "text": Format(".txt", _text, holds_several=True),
    "json": Format(".json", _json, holds_several=True),
    "ctm": Format(".ctm", _ctm, holds_several=True),
    "srt": Format(".srt", _srt, holds_several=False),
    "vtt": Format(".vtt", _vtt, holds_several=False),
    "textgrid": Format(".TextGrid", _textgrid, holds_several=False),
}
