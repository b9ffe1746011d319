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
    from transduct.speech._recognition.piece_decoder import PieceAudio
    from transduct.speech._recognition.recording_state import RecordingState

DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
# Pieces go to the model once they last this long together, or come from this many recordings.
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
        from transduct.speech._recognition.piece_decoder import PieceDecoder

        self._model = SpeechModel(model, device, dtype)
        speller = self._model.speller
        phrases = [] if hotwords is None else speller.hotwords(hotwords)
        self._piece_decoder = PieceDecoder(self._model, beam, phrases, speller.outside(script))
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
        return self._recognize(_open(audio, sampling_rate), keeps_frames=False).transcript()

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
        outcomes = self._recognize_all(iter(recordings), lambda x: _open(x, sampling_rate), False)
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

    # `segment` calls this too, since it needs the state.
    def _align(
        self,
        audio: Any,
        text: str | os.PathLike[str] | WrittenText,
        sampling_rate: int | None = None,
        cue_per_line: bool = False,
    ) -> tuple[Transcript, "RecordingState"]:
        require("unicode_rbnf")
        written = read_transcript(text, cue_per_line)
        recording = _open(audio, sampling_rate, len(written.words))
        tokens, words = self._model.speller.spell(written.words)
        if not tokens:
            name = f" {written.path}" if written.path else ""
            raise ValueError(f"the transcript{name} has no word that the model can spell")
        state = self._recognize(recording, keeps_frames=True)
        return state.alignment(self._piece_decoder, written, tokens, words), state

    def _recognize(self, recording: Recording, keeps_frames: bool) -> "RecordingState":
        [(_, outcome)] = self._recognize_all(iter([recording]), open_recording, keeps_frames)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _piece_audio(
        self, source: Any, opener: Callable[[Any], Recording], keeps_frames: bool
    ) -> Iterator["tuple[RecordingState, PieceAudio] | RecordingState | Exception"]:
        """Yields each piece of a recording with the recording's state.

        The last item is the state alone, or the error that stopped the reading.
        """
        from transduct.speech._recognition.recording_state import RecordingState

        try:
            state = RecordingState(opener(source), self._model, keeps_frames)
            for audio in state.piece_audio():
                yield state, audio
                if state.error is not None:
                    break
        except EXPECTED_ERRORS as error:
            yield error
        else:
            yield state

    def _decode_batch(self, batch: list[tuple["RecordingState", "PieceAudio"]]) -> None:
        """Decodes the pieces, and adds each reading to its recording's state.

        If the model fails, each recording is tried alone, and the one that fails gets the error.
        """
        batch = [(state, audio) for state, audio in batch if state.error is None]
        try:
            readings = self._piece_decoder.decode([audio for _, audio in batch])
        except EXPECTED_ERRORS as error:
            groups = [list(group) for _, group in itertools.groupby(batch, lambda x: x[0])]
            if len(groups) == 1:
                batch[0][0].error = error.with_traceback(None)
                return
        else:
            for (state, audio), reading in zip(batch, readings, strict=True):
                state.take(audio.piece, reading)
            return
        for group in groups:
            self._decode_batch(group)

    def _recognize_all(
        self, sources: Iterator[Any], opener: Callable[[Any], Recording], keeps_frames: bool
    ) -> Iterator[tuple[Any, "RecordingState | Exception"]]:
        """Yields each source in order, with its finished state or its error.

        `opener` makes a source's `Recording`. The pieces of several recordings share a batch.
        `keeps_frames` is as for `RecordingState`.
        """
        batch: list[tuple[RecordingState, PieceAudio]] = []
        # The recordings that have been read to their ends, and wait for the batch to be decoded.
        waiting: list[tuple[Any, RecordingState | Exception]] = []

        def finish() -> Iterator[tuple[Any, "RecordingState | Exception"]]:
            if batch:
                # Loading comes first, so that its error is not blamed on a recording.
                self._piece_decoder.load()
                self._decode_batch(batch)
                batch.clear()
            while waiting:
                source, outcome = waiting.pop(0)
                yield (
                    source,
                    outcome if isinstance(outcome, Exception) else outcome.error or outcome,
                )

        for source in sources:
            for item in self._piece_audio(source, opener, keeps_frames):
                if isinstance(item, tuple):
                    batch.append(item)
                else:
                    waiting.append((source, item))
                is_full = sum(len(x.samples) for _, x in batch) >= self._batch_samples
                if is_full or len(waiting) >= _MOST_WAITING_RECORDINGS or not batch:
                    yield from finish()
        yield from finish()
