"""The timed parts of a result. Times are in seconds, rounded to whole milliseconds."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Word:
    """A word with its times in seconds, and the lowest of its tokens' probabilities."""

    text: str
    start: float
    end: float
    confidence: float


class Span(NamedTuple):
    """A stretch of a recording, in seconds."""

    start: float
    end: float


class Cue(NamedTuple):
    """A subtitle, whose text is plain and may have line breaks."""

    start: float
    end: float
    text: str


def milliseconds(seconds: float) -> int:
    """The nearest whole number of milliseconds."""
    return round(1000 * seconds)


def clock(seconds: float, decimal_mark: str = ".") -> str:
    """The time as HH:MM:SS.mmm."""
    whole, fraction = divmod(milliseconds(seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{fraction:03}"
