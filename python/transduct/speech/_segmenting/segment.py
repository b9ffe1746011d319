"""`segment`: long recordings and their texts become the short lines of a manifest."""

import errno
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transduct.speech._audio import open_recording
from transduct.speech._checking.check import damage_problem
from transduct.speech._manifest_line import audio_name
from transduct.speech._manifest_output import Report, writing_manifest
from transduct.speech._notices import EXPECTED_ERRORS, FailureWarning, describe, require, warn
from transduct.speech._recognizer import DEFAULT_MODEL, Recognizer
from transduct.speech._text_files import TRANSCRIPT_SUFFIXES, read_transcript
from transduct.speech._written import WrittenText

if TYPE_CHECKING:
    from transduct.speech._checking.text_checker import TextChecker
    from transduct.speech._segmenting.lines import Segment

_Name = str | os.PathLike[str]
LEAST_MAX_SECONDS = 0.1
# Alignment finds some words of any text by chance. So no line is trusted unless it finds this share
# of the text's words or of the heard ones, whichever are fewer.
# The count is that of the words with this confidence or, if greater, of those in good lines.
_LEAST_FOUND_SHARE, _FOUND_CONFIDENCE = 0.25, 0.5


def _as_file(text: _Name) -> _Name:
    """A path, if `text` names a file or has a transcript's suffix.

    Any other str is the text itself.
    """
    is_name = os.path.isfile(text) or os.fspath(text).lower().endswith(TRANSCRIPT_SUFFIXES)
    return Path(text) if is_name else text


def _pairs(audio: Any, text: Any) -> list[tuple[Path, _Name]]:
    recordings, texts = (
        [x] if isinstance(x, str | os.PathLike) else list(x) for x in (audio, text)
    )
    if not all(isinstance(x, str | os.PathLike) for x in (*recordings, *texts)):
        raise TypeError("a manifest names files, so segment takes recordings as paths")
    if len(recordings) != len(texts) or not texts:
        raise ValueError(f"there are {len(recordings)} recordings, but {len(texts)} texts")
    for path in map(Path, recordings):
        if path.suffix.lower() in TRANSCRIPT_SUFFIXES:
            raise ValueError(f"{path} stands where a recording should")
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    return list(zip(map(Path, recordings), map(_as_file, texts), strict=True))


def _damage_in(path: Path, line: "Segment") -> str | None:
    try:
        offset, duration = line.start_ms / 1000, (line.end_ms - line.start_ms) / 1000
        return damage_problem(open_recording(path, offset=offset, duration=duration))
    except ValueError as error:
        return str(error)


def _cut(
    recognizer: Recognizer, checker: "TextChecker", path: Path, text: WrittenText, seconds: float
) -> tuple[list["Segment"], list[str]]:
    """One recording's lines, and its damage."""
    from transduct.speech._checking.model_output import ModelOutput
    from transduct.speech._segmenting.layout import lay_out
    from transduct.speech._segmenting.lines import Cutter

    transcript, state = recognizer._align(path, text)
    layout = lay_out(transcript, [x.start for x in text.word_ranges], state.survey)
    model_output = ModelOutput.of(state)
    segments = list(Cutter(layout, model_output, checker, transcript.duration, seconds).segments())
    found = max(
        sum(word.confidence >= _FOUND_CONFIDENCE for word in transcript.words),
        sum(len(x.text.split()) for x in segments if not x.problem),
    )
    if found < _LEAST_FOUND_SHARE * min(len(transcript.words), len(model_output.words)):
        problem = "the text seems to be another recording's: few of its words are said"
        segments = [x._replace(problem=x.problem or problem) for x in segments]
    if transcript.damage:
        segments = [x._replace(problem=x.problem or _damage_in(path, x)) for x in segments]
    return segments, [f"{path}: {message}" for message in transcript.damage]


def segment(
    audio: _Name | Sequence[_Name],
    text: _Name | Sequence[_Name],
    output: Any = None,
    *,
    max_seconds: float = 20,
    model: _Name = DEFAULT_MODEL,
    device: Any = "auto",
    dtype: Any = "auto",
) -> Report:
    """Cuts recordings at pauses into lines with `offset`, `duration`, `text` and `problem`.

    Args:
        audio: A file, or several.
        text: For each, its file of plain text, SRT or WebVTT; or the text itself.
        output: A path or an open file for the lines. They are also kept in the result.
        max_seconds: No line is longer.
        model: As for `Recognizer`, and so are `device` and `dtype`.

    A recording that can't be read gives a warning and an entry in the result's `errors`, and costs
    only its own lines. If none can be read, the error is raised.
    """
    if not (isinstance(max_seconds, numbers.Real) and LEAST_MAX_SECONDS <= max_seconds < math.inf):
        raise ValueError(
            f"max_seconds is {max_seconds!r}, but must be at least {LEAST_MAX_SECONDS}"
        )
    require("av", "jiwer", "unicode_rbnf")
    pairs = _pairs(audio, text)
    texts = [read_transcript(source) for _, source in pairs]
    files = [x for pair in pairs for x in pair if isinstance(x, os.PathLike)]
    report = Report([])
    with writing_manifest(output, [*files, *Path(model).glob("*")]) as writer:
        recognizer = Recognizer(model, device, dtype)
        from transduct.speech._checking.text_checker import TextChecker  # It imports PyTorch.

        checker = TextChecker(recognizer._model)
        for number, ((path, _), written) in enumerate(zip(pairs, texts, strict=True), 1):
            try:
                segments, damage = _cut(recognizer, checker, path, written, float(max_seconds))
            except EXPECTED_ERRORS as error:
                if number == len(pairs) and report.count == 0:
                    # The writer of the manifest would report an OSError as a failed write.
                    if isinstance(error, OSError):
                        raise ValueError(describe(error, path)) from error
                    raise
                report.errors.append(describe(error, path))
                warn(None, report.errors[-1], FailureWarning)
                continue
            report.errors += damage
            name = audio_name(os.fspath(path), os.fspath(path.absolute()), writer.folder)
            for start, end, words, problem in segments:
                times = {"offset": start / 1000, "duration": (end - start) / 1000}
                fields = {"audio_filepath": name, **times, "text": words, "problem": problem}
                writer.write(fields)
                report._add(fields)
    return report
