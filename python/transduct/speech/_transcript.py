"""The result for one recording."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from transduct._runtime.whole_files import write_whole
from transduct.speech._audio import Recording
from transduct.speech._formats import FORMATS, Content, choose_format, plot_format, printable
from transduct.speech._notices import FailureWarning, describe, require, warn
from transduct.speech._subtitles import make_cues
from transduct.speech._timed import Cue, Span, Word
from transduct.speech._written import WrittenText

_MOST_SPANS_NAMED = 10  # The warnings about one recording name at most this many places.


@dataclass
class Transcript:
    """The words of a recording with their times, and whatever went wrong with it."""

    words: list[Word]
    """The words, in the order in which they were said."""
    duration: float
    """The recording's length in seconds."""
    audio: Path | None = None
    """The recording's file, or None for samples."""
    missed: list[Span] = field(default_factory=list)
    """Speech in which `transcribe` heard no words."""
    unwritten: list[Span] = field(default_factory=list)
    """Speech that the text given to `align` lacks."""
    unsaid: list[int] = field(default_factory=list)
    """The positions in `words` of those that `align` was given, but found no speech for."""
    damage: list[str] = field(default_factory=list)
    """A message for each part of the file that could not be read."""
    error: str | None = None
    """Why `transcribe_all` has no result for this recording."""
    _written: WrittenText | None = field(default=None, repr=False)
    _powers: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        """The words, on one line."""
        return " ".join(word.text for word in self.words)

    @property
    def cues(self) -> list[Cue]:
        """The subtitles: those that `align` was given, or else sentences cut to fit a screen."""
        return make_cues(self.words, self.duration, self._matching_text(), self.unsaid)

    def _matching_text(self) -> WrittenText | None:
        """The written transcript, unless the caller has changed the words since."""
        is_same = self._written and self._written.words == [word.text for word in self.words]
        return self._written if is_same else None

    def render(self, format: str = "text", named: bool = False) -> str:
        """The text of a file in `format`. With `named`, text and JSON give the recording's path."""
        if self.error is not None:
            raise ValueError(f"there is no result to write: {self.error}")
        faults = self.missed, self.unwritten, self.unsaid, self.damage
        content = Content(
            self.words, self.duration, self.audio, *faults, self._matching_text(), named
        )
        return "".join(f"{line}\n" for line in FORMATS[choose_format("", format)].lines(content))

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes text, json, ctm, srt, vtt or textgrid, by default as the suffix says."""
        content = self.render(choose_format(path, format)).encode()
        with contextlib.suppress(OSError):
            if self.audio is not None and self.audio.samefile(path):
                raise ValueError(f"{path} is the recording, which the transcript would overwrite")
        write_whole(path, content)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the words over the signal, to a .png, .svg or .pdf file."""
        if self.error is not None:
            raise ValueError(f"there is no result to draw: {self.error}")
        file_format = plot_format(path)
        require("matplotlib")
        from transduct.speech._plot import draw

        title = printable(self.audio.name) if self.audio else ""
        write_whole(path, draw(self.words, self.duration, self._powers, title, file_format))


def _listed(spans: Sequence[Span]) -> str:
    named = ", ".join(f"{x.start:.1f} to {x.end:.1f} s" for x in spans[:_MOST_SPANS_NAMED])
    others = len(spans) - _MOST_SPANS_NAMED
    return f"{named}, and in {others} more places" if others > 0 else named


def _in_milliseconds(spans: Iterable[tuple[float, float]]) -> list[Span]:
    return [Span(round(float(start), 3), round(float(end), 3)) for start, end in spans]


def make_transcript(
    recording: Recording,
    words: Iterable[Word],
    written: WrittenText | None = None,
    missed: Iterable[tuple[float, float]] = (),
    unwritten: Iterable[tuple[float, float]] = (),
    unsaid: Iterable[int] = (),
) -> Transcript:
    """The result, with a warning for each thing that it lacks.

    With `written`, there must be one word for each of its words.
    """
    result = Transcript(
        list(words),
        recording.milliseconds / 1000,
        recording.path,
        _in_milliseconds(missed),
        _in_milliseconds(unwritten),
        list(unsaid),
        list(recording.damage),
        _written=written,
        _powers=recording.powers,
    )
    messages = [*recording.notes, *result.damage]
    if (others := len(result.damage) - _MOST_SPANS_NAMED) > 1:
        messages[-others:] = [f"it is damaged in {others} more places"]
    for message in messages:
        warn(result.audio, message)
    if result.missed:
        warn(result.audio, f"there is speech that got no words, from {_listed(result.missed)}")
    elif not result.words:
        warn(result.audio, "no words were heard")
    if result.unwritten:
        warn(result.audio, f"the transcript lacks the speech from {_listed(result.unwritten)}")
    return result


def failed_transcript(source: object, error: BaseException) -> Transcript:
    """The result for a recording that raised `error` among several. It also warns of the error."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    cause = describe(error, path)
    warn(None, cause, FailureWarning)
    return Transcript([], 0.0, path, error=cause)
