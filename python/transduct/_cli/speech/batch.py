"""Takes each recording through the model, so that one that fails costs only its own result."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from transduct._cli.messages import EXPECTED_ERRORS, FAILURE, describe, say
from transduct._cli.speech.destinations import Stream
from transduct._cli.speech.plan import Job
from transduct.speech import Recognizer
from transduct.speech._audio import Recording, open_recording
from transduct.speech._text_files import read_hotwords, read_transcript


@dataclass(frozen=True)
class Settings:
    """What holds for all the recordings."""

    model: str
    device: str
    format: str
    beam: int
    hotwords: Path | None


@dataclass
class _Task:
    """A job whose inputs are good."""

    job: Job
    recording: Recording
    words: list[str]  # Of its transcript, if it has one.


@contextlib.contextmanager
def _reporting(job: Job) -> Iterator[None]:
    """Says a job's warnings and its error, which ends the block but not the command."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except BrokenPipeError:
            raise
        except EXPECTED_ERRORS as error:
            cause = describe(error)
            is_named = any(str(path) in cause for path in (job.audio, job.transcript) if path)
            say(cause if is_named else f"{job.audio}: {cause}")
    for message in dict.fromkeys(str(warning.message.args[-1]) for warning in caught):
        say(f"{job.audio}: warning: {message}")


def _read_inputs(job: Job) -> _Task:
    words = read_transcript(job.transcript).words if job.transcript else []
    recording = open_recording(job.audio)
    if recording.milliseconds < max(len(words), 1):
        raise ValueError(f"{job.audio} is too short: it has less than a millisecond for each word")
    return _Task(job, recording, words)


def _finish(task: _Task, recognizer: Recognizer, form: str, is_one_of_several: bool) -> None:
    job = task.job
    if job.transcript:
        result = recognizer.align(task.recording, job.transcript)
    else:
        result = recognizer.transcribe(task.recording)
    shares_output = is_one_of_several and isinstance(job.output, Stream)
    job.output.write(result.render(form, shares_output).encode())
    if job.plot is not None and job.plot.path is not None:
        job.plot.path.parent.mkdir(parents=True, exist_ok=True)
        result.plot(job.plot.path)


def run_jobs(jobs: Sequence[Job], settings: Settings) -> int:
    """Returns the exit status. Each stage costs more than the last, so all errors come early."""
    phrases = read_hotwords(settings.hotwords) if settings.hotwords else []
    if settings.hotwords and not phrases:
        say(f"{settings.hotwords}: warning: it has no hotwords")
    readable = []
    for job in jobs:
        with _reporting(job):
            readable.append(_read_inputs(job))
    if not readable:
        return FAILURE

    recognizer = Recognizer(settings.model, settings.device, beam=settings.beam, hotwords=phrases)
    finished = 0
    for task in readable:
        with _reporting(task.job):
            _finish(task, recognizer, settings.format, is_one_of_several=len(jobs) > 1)
            finished += 1
    return 0 if finished == len(jobs) else FAILURE
