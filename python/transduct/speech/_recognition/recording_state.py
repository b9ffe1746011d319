"""Gathers the readings of one recording's pieces, and makes its transcript from them."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from transduct.speech._audio import Recording
from transduct.speech._recognition.comparison import compare
from transduct.speech._recognition.hallucinations import is_credible
from transduct.speech._recognition.piece_decoder import PieceAudio, PieceDecoder, Reading
from transduct.speech._recognition.pieces import Piece, plan_pieces, read_pieces
from transduct.speech._recognition.rematching import rematch
from transduct.speech._recognition.retries import wordless
from transduct.speech._recognition.seams import extend_at_seam
from transduct.speech._recognition.spacing import split_at_missing_spaces
from transduct.speech._recognition.survey import survey_recording
from transduct.speech._recognition.tokens import mean_confidence
from transduct.speech._timed import Span, Word
from transduct.speech._transcript import Transcript, make_transcript
from transduct.speech._words import (
    MILLISECONDS,
    HeardWord,
    Token,
    WordTokens,
    locate,
    time_words,
)
from transduct.speech._written import WrittenText

if TYPE_CHECKING:
    from transduct.speech._model import SpeechModel

_LEAST_BAR_SECONDS = 60  # A shorter recording gets no bar.
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"
# To be reported as missed, voice without words must be this many times as long as for a retry.
_MISSED_SCALE = 1.5


class RecordingState:
    """A recording with its pieces, and the tokens that the model has given for them so far.

    With `keeps_frames`, which alignment needs, the state also keeps the encoder's frames, and even
    a recording without sound gets a piece.
    """

    def __init__(self, recording: Recording, model: "SpeechModel", keeps_frames: bool) -> None:
        self.recording, self._model = recording, model
        self.survey = survey_recording(recording, model)
        self._pieces = plan_pieces(self.survey)
        if keeps_frames and not self._pieces:
            stop = min(len(self.survey.voice), self.survey.frames(20))
            self._pieces = [Piece(0, stop, 0, stop)]
        self.error: Exception | None = None  # Why the model could not take one of its pieces.
        self._tokens: list[Token] = []
        # The frames of each piece's kept range, as readings without tokens.
        self._kept: list[Reading] | None = [] if keeps_frames else None

    def piece_audio(self) -> Iterator[PieceAudio]:
        """Reads the samples of each piece. On a terminal, a bar counts the pieces."""
        path, model = self.recording.path, self._model
        pieces = read_pieces(self.recording.blocks(model.rate), self._pieces, model.frame_samples)
        # Even a disabled bar starts a thread, and fixes the start method of multiprocessing.
        if self.recording.duration >= _LEAST_BAR_SECONDS and sys.stderr and sys.stderr.isatty():
            name = path and path.name
            pieces = tqdm(pieces, name, len(self._pieces), leave=False, bar_format=_BAR)
        for piece, samples in pieces:
            yield PieceAudio(self.survey, piece, samples)

    def take(self, piece: Piece, reading: Reading) -> None:
        """Adds the reading of a piece. The pieces must come in order."""
        extend_at_seam(self._tokens, reading.tokens, piece.start, piece.kept_start)
        if self._kept is not None:
            is_kept = (piece.kept_start <= reading.times) & (reading.times < piece.kept_stop)
            self._kept.append(Reading([], reading.frames[is_kept], reading.times[is_kept]))

    def transcript(self) -> Transcript:
        """The words that the model heard."""
        words = self._time(self.heard_words())
        self._model.speller.warn_of_unknown(
            " ".join(word.text for word in words), self.recording.path
        )
        return make_transcript(self.recording, words, missed=self._spans(self._missed()))

    def alignment(
        self,
        piece_decoder: PieceDecoder,
        text: WrittenText,
        tokens: list[int],
        words: Sequence[WordTokens],
    ) -> Transcript:
        """Times the words of a transcript, which `tokens` spell, and finds where it is wrong."""
        frames, times = self.frames()
        path = piece_decoder.read_tokens(
            piece_decoder.aligner.align(frames, tokens), times.tolist()
        )
        written = [locate(word, path) if word.spoken else word.text for word in words]
        heard = self.heard_words()
        written = rematch(self.survey, written, heard, {x.start for x in text.word_ranges})
        unwritten, unsaid = compare(self.survey, written, heard, self._missed())
        return make_transcript(
            self.recording,
            self._time(written),
            text,
            unwritten=self._spans(unwritten),
            unsaid=unsaid,
        )

    def frames(self) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """The frames that were kept, and the position of each in the recording."""
        assert self._kept is not None
        if len(self._kept) > 1:
            frames = np.concatenate([x.frames for x in self._kept])
            self._kept = [Reading([], frames, np.concatenate([x.times for x in self._kept]))]
        return self._kept[0].frames, self._kept[0].times

    def heard_words(self) -> list[HeardWord]:
        """The words that the model heard, without those that are doubtful and have no voice."""
        found: list[HeardWord] = []
        for tokens in split_at_missing_spaces(self.survey, self._tokens):
            for word in self._model.speller.read([token.id for token in tokens], warns=False):
                heard = locate(word, tokens)
                mean = mean_confidence([tokens[position] for position in word.spoken])
                if is_credible(self.survey, heard, mean, found[-1] if found else None):
                    found.append(heard)
        return found

    def _missed(self) -> list[tuple[int, int]]:
        return wordless(self.survey, self._tokens, 0, len(self.survey.voice), _MISSED_SCALE)

    def _spans(self, stretches: Sequence[tuple[int, int]]) -> list[Span]:
        seconds, length = self.survey.frame_seconds, self.recording.milliseconds / MILLISECONDS
        return [Span(start * seconds, min(stop * seconds, length)) for start, stop in stretches]

    def _time(self, words: Sequence[HeardWord | str]) -> list[Word]:
        length = self.recording.milliseconds
        placed = time_words(words, MILLISECONDS * self.survey.frame_seconds, length)
        self.survey.loudness.fit(placed, length)
        return [
            Word(x.text, x.start / MILLISECONDS, x.end / MILLISECONDS, x.confidence) for x in placed
        ]
