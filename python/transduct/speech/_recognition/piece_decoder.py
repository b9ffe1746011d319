"""Encodes and decodes pieces of recordings in batches, and again where they lack words."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transduct._decode.decoder import Decoder
from transduct.speech._audio import Samples
from transduct.speech._recognition import retries
from transduct.speech._recognition.pieces import Piece
from transduct.speech._recognition.survey import Survey
from transduct.speech._recognition.tokens import TokenReader
from transduct.speech._words import Token

if TYPE_CHECKING:
    from transduct.speech._model import SpeechModel

_LOADING = threading.Lock()  # Loading a model changes settings of the process until it is done.
_SILENT_SAMPLE = 5 * 2.0**-15  # Zeros and the dither of 16-bit audio are below this.
_ZERO_SAMPLE = 1e-9  # Only zeros are below this, and dither is not.
# A recording has background noise if all but this share of its hops are at least this loud.
_BACKGROUND_QUANTILE, _LEAST_BACKGROUND = 0.02, 10 * 2.0**-15


class Reading(NamedTuple):
    """The model's output for a piece, or for a part of one."""

    tokens: list[Token]
    frames: NDArray[np.float32]  # [T, H]
    # [T]: the position of each encoder frame in the recording, in frames.
    times: NDArray[np.float64]


class PieceAudio(NamedTuple):
    """A piece with its samples, and with the survey of its recording."""

    survey: Survey
    piece: Piece
    samples: Samples


def _without_padding(samples: Samples, hop_samples: int) -> tuple[int, int]:
    """The start and stop of the samples, without digital silence round a noisy recording.

    The features of such silence lie far outside the range of the others, and can make the model
    miss the speech. Speech that itself fades into silence keeps the silence, since the model would
    take an abrupt end for a cut.
    """
    sounding = np.flatnonzero(np.abs(samples) > _SILENT_SAMPLE)
    start, stop = (int(sounding[0]), int(sounding[-1]) + 1) if len(sounding) > 0 else (0, 0)
    hops = samples[start : stop - (stop - start) % hop_samples].reshape(-1, hop_samples)
    if len(hops) == 0 or np.quantile(hops.std(1), _BACKGROUND_QUANTILE) < _LEAST_BACKGROUND:
        return 0, len(samples)
    # Zeros end exactly where the recording begins, though its first samples may be faint.
    near = max(start - hop_samples, 0)
    exact = near + np.flatnonzero(np.abs(samples[near : stop + hop_samples]) > _ZERO_SAMPLE)
    start = int(exact[0]) if start - exact[0] < hop_samples / 2 else start
    stop = int(exact[-1]) + 1 if exact[-1] - stop < hop_samples / 2 else stop
    is_padded = len(samples) - stop >= hop_samples
    return start if start >= hop_samples else 0, stop if is_padded else len(samples)


def _spliced(whole: Reading, part: Reading, attempt: retries.Attempt) -> Reading:
    """The reading `whole`, in which the result of an attempt, `part`, replaces what it covers."""
    parts = retries.split_tokens(whole.tokens, attempt)
    first, end = np.searchsorted(whole.times, [attempt.start, attempt.stop])
    return Reading(
        parts[0] + retries.without_repeats(part.tokens, parts) + parts[2],
        np.concatenate([whole.frames[:first], part.frames, whole.frames[end:]]),
        np.concatenate([whole.times[:first], part.times, whole.times[end:]]),
    )


class PieceDecoder:
    """A model with the options of its search. The weights load when they are first needed.

    `hotwords` are the token sequences to favour, and `suppressed` the tokens never to emit.
    """

    def __init__(
        self, model: "SpeechModel", beam: int, hotwords: list[list[int]], suppressed: list[int]
    ) -> None:
        self._model, self._options = model, (beam, hotwords, suppressed)
        self._is_greedy = beam == 1 and not hotwords
        self.read_tokens = TokenReader(model)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return self._model.decoder(*self._options)

    @functools.cached_property
    def _greedy_decoder(self) -> Decoder:
        return self._model.decoder(suppressed=self._options[2])

    @functools.cached_property
    def aligner(self) -> Decoder:
        """A decoder that suppresses no token, since a transcript may be in any script."""
        return self._model.decoder() if self._options[2] else self._decoder

    def load(self) -> Decoder:
        """Loads the weights and makes the decoder, only once however many threads ask."""
        with _LOADING:
            return self._decoder

    def decode(self, pieces: Sequence[PieceAudio]) -> list[Reading]:
        """The best reading of each piece, after every round of retries."""
        readings = self._read([(x, x.piece.start, x.piece.stop) for x in pieces])
        tried = {(index, x.piece.start, x.piece.stop) for index, x in enumerate(pieces)}
        for plan in retries.ROUNDS:
            attempts = [
                (index, attempt)
                for index, x in enumerate(pieces)
                for attempt in plan(x.survey, x.piece, readings[index].tokens)
                if (index, attempt.start, attempt.stop) not in tried
            ]
            tried.update((index, x.start, x.stop) for index, x in attempts)
            parts = self._read([(pieces[index], x.start, x.stop) for index, x in attempts])
            for (index, attempt), part in zip(attempts, parts, strict=True):
                old = retries.split_tokens(readings[index].tokens, attempt)[1]
                if retries.is_better(pieces[index].survey, attempt, part.tokens, old):
                    readings[index] = _spliced(readings[index], part, attempt)
        return readings

    def _read(self, stretches: Sequence[tuple[PieceAudio, int, int]]) -> list[Reading]:
        """Encodes each stretch by itself, and decodes it from its start, as in training.

        A stretch is a piece with the frames at which to start and stop.
        """
        if not stretches:
            return []
        firsts, utterances = zip(*(self._cut(*stretch) for stretch in stretches), strict=True)
        undecoded = []
        for (*_, stop), first, frames in zip(
            stretches, firsts, self._model.encode(utterances), strict=True
        ):
            times = first + np.arange(len(frames))
            undecoded.append(Reading([], frames[times < stop], times[times < stop]))
        readings = self._decode(self._decoder, undecoded)
        if self._is_greedy:
            return readings

        # For hard speech, the empty text can be likelier than any one spelling, and a beam then
        # finds no words. So greedy decoding is tried too, where voice is left without words.
        def lack(index: int, reading: Reading) -> int:
            audio, start, stop = stretches[index]
            return retries.wordless_frames(audio.survey, reading.tokens, start, stop)

        if lacking := [index for index, x in enumerate(readings) if lack(index, x)]:
            greedy = self._decode(self._greedy_decoder, [undecoded[index] for index in lacking])
            for index, reading in zip(lacking, greedy, strict=True):
                if lack(index, reading) < lack(index, readings[index]):
                    readings[index] = reading
        return readings

    def _cut(self, audio: PieceAudio, start: int, stop: int) -> tuple[float, Samples]:
        """Where the samples to encode begin, in frames of the recording, and those samples."""
        size, origin = self._model.frame_samples, audio.piece.start
        samples = audio.samples[(start - origin) * size : (stop - origin) * size]
        if not audio.survey.voice[start:stop].any():
            return start, samples
        first, end = _without_padding(samples, self._model.hop_samples)
        return start + first / size, samples[first:end]

    def _decode(self, decoder: Decoder, readings: Sequence[Reading]) -> list[Reading]:
        lengths = [len(x.frames) for x in readings]
        batch = np.zeros((len(readings), max(lengths), self._model.frame_width), np.float32)
        for row, reading in zip(batch, readings, strict=True):
            row[: len(reading.frames)] = reading.frames
        return [
            x._replace(tokens=self.read_tokens(found[0], x.times.tolist()))
            for x, found in zip(readings, decoder.decode(batch, lengths), strict=True)
        ]
