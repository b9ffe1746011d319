"""Takes each recording through the model, so that one that fails costs only its own result."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from transduct._cli.messages import (
    EXPECTED_ERRORS,
    FAILURE,
    describe,
    say,
    saying_warnings,
    without_progress_bars,
)
from transduct._cli.speech.plan import Job
from transduct.speech import Recognizer, Transcript
from transduct.speech._audio import check_recording
from transduct.speech._text_files import read_transcript
from transduct.speech._written import WrittenText

_Item = TypeVar("_Item")


@contextlib.contextmanager
def _reporting(job: Job) -> Iterator[None]:
    """Prints a job's warnings and its error.

    The error ends the `with` block, but not the command.
    """
    try:
        with saying_warnings(job.source.audio):
            yield
    except BrokenPipeError:
        raise
    except EXPECTED_ERRORS as error:
        say(describe(error, job.source.audio, job.source.transcript))


def _write(job: Job, result: Transcript) -> bool:
    """Writes the result and its plot. Returns whether the recording was free of damage."""
    with without_progress_bars():
        job.output.write(result.render(job.format, job.is_named).encode())
    if job.plot is not None and job.plot.path is not None:
        job.plot.path.parent.mkdir(parents=True, exist_ok=True)
        result.plot(job.plot.path)
    return not result.damage


def _counted(items: Sequence[_Item]) -> Iterable[_Item]:
    """On a terminal, a bar counts the recordings that are done."""
    from tqdm import tqdm

    is_shown = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(items, "recordings", leave=False, unit="file") if is_shown else items


def _transcribe(recognizer: Recognizer, jobs: Sequence[Job]) -> int:
    """Returns how many results were written, of recordings without damage. So does `_align`."""
    whole = 0
    with saying_warnings(jobs[0].source.audio if len(jobs) == 1 else None):
        results = recognizer.transcribe_all(job.source.audio for job in jobs)
        for job, result in zip(_counted(jobs), results, strict=True):
            if result.error is None:  # Otherwise its warning has said why.
                with _reporting(job):
                    whole += _write(job, result)
    return whole


def _align(recognizer: Recognizer, texts: Sequence[tuple[Job, WrittenText]]) -> int:
    whole = 0
    for job, text in _counted(texts):
        with _reporting(job):
            whole += _write(job, recognizer.align(job.source.audio, text))
    return whole


def run_jobs(jobs: Sequence[Job], load: Callable[[], Recognizer], cue_per_line: bool) -> int:
    """Runs the jobs, and returns the exit status.

    The inputs are checked before `load` is called, since a model is slow to load.
    """
    recordings, texts = [], []
    for job in jobs:
        with _reporting(job):
            audio, transcript, _ = job.source
            text = read_transcript(transcript, cue_per_line) if transcript else None
            # Transcribing needs only as much audio as one word does.
            check_recording(audio, len(text.words) if text else 1)
            if text is None:
                recordings.append(job)
            else:
                texts.append((job, text))
    if not (recordings or texts):
        return FAILURE
    whole = _align(load(), texts) if texts else _transcribe(load(), recordings)
    return 0 if whole == len(jobs) else FAILURE
