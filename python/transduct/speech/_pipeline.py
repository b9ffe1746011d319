"""From a recording to its words: encode it, find its tokens, and time the words."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from transduct._decode.decoder import Decoder
from transduct.speech._audio import Recording, Samples
from transduct.speech._loudness import Loudness, measure_loudness
from transduct.speech._model import SpeechModel
from transduct.speech._seams import join_at_seam
from transduct.speech._windows import cut_windows
from transduct.speech._words import (
    MILLISECONDS,
    HeardWord,
    Word,
    WordTokens,
    locate,
    time_words,
)

_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"


class _EncodedWindow(NamedTuple):
    frames: NDArray[np.float32]  # [T, H]
    kept: slice
    seam: int  # How many frames the windows before it kept.


class Pipeline:
    """One recording on its way through a model.

    Long silences are shortened before the encoder. Features are normalised over a window, so
    silence would skew those of the speech beside it, and on its own be taken for speech.
    """

    def __init__(self, recording: Recording, model: SpeechModel, decoder: Decoder) -> None:
        self._recording, self._model, self._decoder = recording, model, decoder
        blocks = recording.blocks(model.rate)
        self.loudness: Loudness = measure_loudness(blocks, model.rate, model.hop_samples)
        self._audible = self.loudness.audible_frames(model.frame_samples // model.hop_samples)

    def transcribe(self) -> list[Word]:
        """The words that the model hears.

        Each window is decoded from its start, as in training. A predictor that runs on into the
        next window, or one that starts in the middle of a window, leaves out speech.
        """
        if not self._audible.any():
            return []
        settled: list[HeardWord] = []
        recent: list[HeardWord] = []  # Those that the next window may hear too.
        for frames, kept, seam in self._encode(self._audible):
            first_frame = seam - kept.start
            best = self._decoder.decode(frames[None])[0][0]
            heard = [locate(x, best, first_frame) for x in self._model.speller.read(best.tokens)]
            passed = sum(word.end <= first_frame for word in recent)
            settled += recent[:passed]
            recent = join_at_seam(recent[passed:], heard, seam)
        return self._time(settled + recent, self._audible)

    def align(self, tokens: Sequence[int], words: Sequence[WordTokens]) -> list[Word]:
        """The words of a transcript. They get times even if the whole recording is silent."""
        chosen = self._audible if self._audible.any() else ~self._audible
        joined = np.empty((chosen.sum(), self._model.frame_width), np.float32)
        count = 0  # Less than a hop at the end makes no frame.
        for frames, kept, seam in self._encode(chosen):
            count = seam + len(frames[kept])
            joined[seam:count] = frames[kept]
        with self._progress("aligning", count, bar_format="{desc}"):
            path = self._decoder.align(joined[:count], tokens)
        return self._time([locate(x, path) if x.spoken else x.text for x in words], chosen)

    def _progress(self, stage: str, frames: int, bar_format: str = _BAR) -> Any:
        """A bar on standard error, if that is a terminal."""
        title = f"{self._recording.path.name}, {stage}"
        return tqdm(desc=title, total=frames, bar_format=bar_format, leave=False, disable=None)

    def _samples_of(self, chosen_frames: NDArray[np.bool_]) -> Iterator[Samples]:
        position = 0
        for block in self._recording.blocks(self._model.rate):
            frame_numbers = (position + np.arange(len(block))) // self._model.frame_samples
            if len(block) > 0 and frame_numbers[-1] >= len(chosen_frames):
                raise ValueError(f"{self._recording.path} grew while it was being read")
            yield block[chosen_frames[frame_numbers]]
            position += len(block)

    def _encode(self, chosen_frames: NDArray[np.bool_]) -> Iterator[_EncodedWindow]:
        model = self._model
        windows = cut_windows(self._samples_of(chosen_frames), model.rate, model.frame_samples)
        seam = 0
        with self._progress("encoding", int(chosen_frames.sum())) as bar:
            for samples, kept in windows:
                frames = model.encode([samples])[0]
                yield _EncodedWindow(frames, kept, seam)
                seam += len(frames[kept])
                bar.update(len(frames[kept]))

    def _time(
        self, words: Sequence[HeardWord | str], chosen_frames: NDArray[np.bool_]
    ) -> list[Word]:
        """The words' frames count only the chosen ones."""
        positions = np.flatnonzero(chosen_frames).tolist()
        placed = [
            x
            if isinstance(x, str)
            else x._replace(start=positions[x.start], last=positions[x.last])
            for x in words
        ]
        frame_ms = MILLISECONDS * self._model.frame_samples / self._model.rate
        timed = time_words(placed, frame_ms, self._recording.milliseconds)
        self.loudness.fit(timed, self._recording.milliseconds)
        return timed
