"""`check`: every line of a manifest, with the model's reading and what is wrong with its text."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transduct.speech._audio import Recording, open_recording
from transduct.speech._manifest import Manifest, read_manifest
from transduct.speech._manifest_line import Line
from transduct.speech._manifest_output import Report, writing_manifest
from transduct.speech._notices import describe, require
from transduct.speech._recognizer import DEFAULT_MODEL, Recognizer
from transduct.speech._word_error import count_errors

_MOST_SECONDS = 600
_MOST_CHARACTERS = 100 * _MOST_SECONDS


def _open(line: Line) -> Recording:
    if len(line.text) > _MOST_CHARACTERS:
        raise ValueError(f"the text has over {_MOST_CHARACTERS} characters: cut it with segment")
    # What lies beyond the limit need not be read.
    duration = min(line.duration or float("inf"), _MOST_SECONDS + 1)
    recording = open_recording(line.audio, offset=line.offset, duration=duration)
    if recording.duration > _MOST_SECONDS:
        raise ValueError(f"{line.audio} lasts over {_MOST_SECONDS} s: cut it with segment")
    if recording.milliseconds == 0:
        raise ValueError(f"{line.audio} has no audio from {line.offset} s on")
    return recording


def damage_problem(recording: Recording) -> str | None:
    """The problem of a line whose audio has a stretch that could not be read."""
    return f"the audio is damaged: {'; '.join(recording.damage)}" if recording.damage else None


def _results(
    manifest: Manifest, recognizer: Recognizer
) -> Iterator[tuple[Line, str | None, float, str | None]]:
    """Each line, its hypothesis (None if no audio was read), its score and its problem."""
    from transduct.speech._checking.model_output import ModelOutput
    from transduct.speech._checking.text_checker import TextChecker

    checker = TextChecker(recognizer._model)
    for line, state in recognizer._recognize_all(iter(manifest), _open, keeps_frames=True):
        if isinstance(state, Exception):
            yield line, None, 0.0, describe(state)
            continue
        model_output = ModelOutput.of(state, line.offset)
        if damage := damage_problem(state.recording):
            yield line, model_output.hypothesis, 0.0, damage
        else:
            yield line, model_output.hypothesis, *checker(line.text, model_output)


def check(
    manifest: str | os.PathLike[str],
    output: Any = None,
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: Any = "auto",
    dtype: Any = "auto",
) -> Report:
    """Gives every line of a manifest back, in order, with `hypothesis`, `score` and `problem`.

    Args:
        manifest: JSON lines with `audio_filepath`, `text`, and perhaps `offset` and `duration`.
        output: A path or an open file for the lines. Without one, they are kept in the result.
        model: As for `Recognizer`, and so are `device` and `dtype`.

    Raises:
        ValueError: For a line that is malformed, before the model loads. Audio that can't be read
            is only that line's problem.
    """
    require("av", "jiwer", "unicode_rbnf", "tqdm")
    from tqdm import tqdm

    lines = read_manifest(manifest)
    report = Report([] if output is None else None)
    errors = words = 0
    inputs = itertools.chain([lines.path], Path(model).glob("*"), (Path(x.audio) for x in lines))
    with writing_manifest(output, inputs) as writer:
        results = _results(lines, Recognizer(model, device, dtype))
        bar = tqdm(results, "checking", len(lines), leave=False, unit="line", disable=None)
        for line, hypothesis, score, problem in bar:
            if hypothesis is None:
                report.errors.append(f"{lines.where(line)}: {problem}")
            else:
                counts = count_errors(line.text, hypothesis)
                errors, words = errors + counts[0], words + counts[1]
            found = {"hypothesis": hypothesis or "", "score": round(score, 4), "problem": problem}
            fields = line.fields_for(writer.folder) | found
            writer.write(fields)
            report._add(fields)
    report.word_error = errors / words if words else None
    return report
