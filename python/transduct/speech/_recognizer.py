"""Transcribes and aligns recordings."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from transduct._runtime.arguments import integer
from transduct.speech._audio import Recording, check_length, list_recordings, open_recording
from transduct.speech._notices import EXPECTED_ERRORS, require
from transduct.speech._text_files import read_transcript
from transduct.speech._transcript import Transcript, failed_transcript
from transduct.speech._written import WrittenText

if TYPE_CHECKING:
    from transduct.speech._recognition.hearing import Excerpt
    from transduct.speech._recognition.passage import Passage

DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
# Pieces go to the model once they last so long together, or come from so many recordings.
_CPU_BATCH_SECONDS, _ACCELERATOR_BATCH_SECONDS = 180, 960
_MOST_WAITING_RECORDINGS = 64


def _open(audio: Any, sampling_rate: int | None, words: int = 1) -> Recording:
    return check_length(open_recording(audio, sampling_rate), words)


class Recognizer:
    """Finds the words of recordings of any length, and the times of their words.

    The constructor reads the model's configuration and tokenizer. The weights load at first use.
    Threads may share a recognizer.

    Args:
        model: A name on the model hub, a folder, or a folder with a peft adapter.
        device: Where the encoder runs. "auto" takes an accelerator if there is one.
        dtype: The encoder's data type. "auto" takes the fastest that keeps the word error.
        beam: How many hypotheses the search keeps. 1 is greedy.
        hotwords: Phrases to favour.
        script: The script that the words keep to, such as "Latin", or several. By default any.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        device: Any = "auto",
        dtype: Any = "auto",
        beam: int = 1,
        hotwords: Iterable[str] | None = None,
        script: str | Iterable[str] | None = None,
    ) -> None:
        if integer(beam, "beam") < 1:
            raise ValueError(f"beam is {beam}, but must be at least 1")
        require("torch", "transformers", "silero_vad", "tqdm")
        from transduct.speech._model import SpeechModel  # PyTorch takes seconds to import.
        from transduct.speech._recognition.hearing import Listener

        self._model = SpeechModel(model, device, dtype)
        speller = self._model.speller
        phrases = [] if hotwords is None else speller.hotwords(hotwords)
        self._listener = Listener(self._model, beam, phrases, speller.outside(script))
        is_cpu = self._model.device.type == "cpu"
        seconds = _CPU_BATCH_SECONDS if is_cpu else _ACCELERATOR_BATCH_SECONDS
        self._batch_samples = seconds * self._model.rate

    def transcribe(self, audio: Any, sampling_rate: int | None = None) -> Transcript:
        """The words of a file, or of samples with their `sampling_rate`.

        Speech that got no words, and audio that is damaged, give a warning and are in the result.

        Raises:
            OSError: If the file can't be opened.
            ValueError: If it holds no audio that can be read.
        """
        return self._hear(_open(audio, sampling_rate), keeps_frames=False).transcript()

    def transcribe_all(
        self, recordings: Iterable[Any] | os.PathLike[str], sampling_rate: int | None = None
    ) -> Iterator[Transcript]:
        """Yields the result of each recording, in order.

        The iterator reads a few minutes ahead, to fill batches. A folder stands for the
        recordings in it and in its subfolders. A recording that can't be read, or that the model
        fails on, gives a warning, and a result with an `error` and no words.
        """
        if isinstance(recordings, str | os.PathLike) and os.path.isdir(recordings):
            recordings = list_recordings(recordings)
        if isinstance(recordings, str | bytes | os.PathLike):
            raise TypeError("transcribe_all takes several recordings: for one, call transcribe")
        outcomes = self._passages(iter(recordings), lambda x: _open(x, sampling_rate), False)
        return (
            failed_transcript(source, x) if isinstance(x, Exception) else x.transcript()
            for source, x in outcomes
        )

    def align(
        self,
        audio: Any,
        text: str | os.PathLike[str] | WrittenText,
        sampling_rate: int | None = None,
        cue_per_line: bool = False,
    ) -> Transcript:
        """The times of a transcript's words, the speech that it lacks, and its unsaid words.

        Args:
            audio: A file, or samples with their `sampling_rate`.
            text: A str is the transcript itself, and a path names its file: plain text, SRT or
                WebVTT. Subtitles keep their cues.
            cue_per_line: Each line of plain text becomes a cue.
        """
        return self._align(audio, text, sampling_rate, cue_per_line)[0]

    def _align(
        self,
        audio: Any,
        text: str | os.PathLike[str] | WrittenText,
        sampling_rate: int | None = None,
        cue_per_line: bool = False,
    ) -> tuple[Transcript, "Passage"]:
        require("unicode_rbnf")
        written = read_transcript(text, cue_per_line)
        recording = _open(audio, sampling_rate, len(written.words))
        tokens, words = self._model.speller.spell(written.words)
        if not tokens:
            name = f" {written.path}" if written.path else ""
            raise ValueError(f"the transcript{name} has no word that the model can spell")
        passage = self._hear(recording, keeps_frames=True)
        return passage.alignment(self._listener, written, tokens, words), passage

    def _hear(self, recording: Recording, keeps_frames: bool) -> "Passage":
        [(_, outcome)] = self._passages(iter([recording]), open_recording, keeps_frames)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _excerpts(
        self, source: Any, opener: Callable[[Any], Recording], keeps_frames: bool
    ) -> Iterator["tuple[Passage, Excerpt] | Passage | Exception"]:
        """A recording's excerpts, and then the recording itself or what is wrong with it."""
        from transduct.speech._recognition.passage import Passage

        try:
            passage = Passage(opener(source), self._model, keeps_frames)
            for excerpt in passage.excerpts():
                yield passage, excerpt
                if passage.error is not None:
                    break
        except EXPECTED_ERRORS as error:
            yield error
        else:
            yield passage

    def _hear_batch(self, batch: list[tuple["Passage", "Excerpt"]]) -> None:
        """Gives each recording its readings. One that the model fails on gets the error instead."""
        batch = [(passage, excerpt) for passage, excerpt in batch if passage.error is None]
        try:
            readings = self._listener.hear([excerpt for _, excerpt in batch])
        except EXPECTED_ERRORS as error:
            groups = [list(group) for _, group in itertools.groupby(batch, lambda x: x[0])]
            if len(groups) == 1:
                batch[0][0].error = error.with_traceback(None)
                return
        else:
            for (passage, excerpt), reading in zip(batch, readings, strict=True):
                passage.take(excerpt.piece, reading)
            return
        for group in groups:
            self._hear_batch(group)

    def _passages(
        self, sources: Iterator[Any], opener: Callable[[Any], Recording], keeps_frames: bool
    ) -> Iterator[tuple[Any, "Passage | Exception"]]:
        """Each source in order, once the model has heard it, or with what is wrong with it."""
        batch: list[tuple[Passage, Excerpt]] = []
        waiting: list[tuple[Any, Passage | Exception]] = []  # Read through, and not yet given.

        def finish() -> Iterator[tuple[Any, "Passage | Exception"]]:
            if batch:
                self._listener.load()  # A model that can't be loaded is no fault of a recording.
                self._hear_batch(batch)
                batch.clear()
            while waiting:
                source, outcome = waiting.pop(0)
                yield (
                    source,
                    outcome if isinstance(outcome, Exception) else outcome.error or outcome,
                )

        for source in sources:
            for item in self._excerpts(source, opener, keeps_frames):
                if isinstance(item, tuple):
                    batch.append(item)
                else:
                    waiting.append((source, item))
                is_full = sum(len(x.samples) for _, x in batch) >= self._batch_samples
                if is_full or len(waiting) >= _MOST_WAITING_RECORDINGS or not batch:
                    yield from finish()
        yield from finish()
