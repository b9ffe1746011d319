"""How loud a recording is from moment to moment, and so where its words begin and end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from transduct.speech._audio import Samples
from transduct.speech._words import MILLISECONDS, PlacedWord

_WORD_RANGE = 1e-4  # The softest sound of a word is less than 40 dB below its loudest.
_TAIL_RANGE = 1e-2  # After its last token, a word ends where the sound has fallen by 20 dB.
_MOST_EXTENSION_MS = 320  # A word is extended by at most this much.
# Sound is background noise if it is steady for this long on both sides of a word's end. Speech has
# at least this many times its power.
_BACKGROUND_REACH_MS, _ABOVE_BACKGROUND = 140, 4
_FADE_MS = 120  # A word's sound goes on for this long after it has sunk into the noise.


@dataclass(frozen=True)
class Loudness:
    """The signal's power in each hop, which is the step of the model's features: usually 10 ms."""

    powers: NDArray[np.float32]
    hop_ms: float

    def fit(self, words: Sequence[PlacedWord], length_ms: int) -> None:
        """Move the words' edges to the sound, which their tokens follow only roughly."""
        for following, word in enumerate(words, 1):
            limit = words[following].start if following < len(words) else length_ms
            self._extend(word, min(limit, word.end + _MOST_EXTENSION_MS))
            self._trim(word)

    def _between(self, start_ms: int, end_ms: int) -> NDArray[np.float32]:
        return self.powers[int(max(start_ms, 0) / self.hop_ms) : math.ceil(end_ms / self.hop_ms)]

    def _background(self, end_ms: int) -> float:
        """The power of the noise in which a word ends, or 0 if the sound there is not steady."""
        near = self._between(end_ms - _BACKGROUND_REACH_MS, end_ms + _BACKGROUND_REACH_MS)
        level = float(np.median(near)) if len(near) > 0 else 0.0
        return level if near.max(initial=0) < _ABOVE_BACKGROUND * level else 0.0

    def _extend(self, word: PlacedWord, limit: int) -> None:
        """Moves the word's end later for as long as its sound goes on, up to `limit`."""
        loudest = self._between(word.start, word.end).max(initial=0)
        goes_on = self._between(word.end, limit) > _TAIL_RANGE * loudest
        hops = int(np.logical_and.accumulate(goes_on).sum())
        word.end = min(word.end + round(hops * self.hop_ms), limit)

    def _trim(self, word: PlacedWord) -> None:
        """Take silence off both ends, and the background's noise off the end."""
        powers, first = self._between(word.start, word.end), int(word.start / self.hop_ms)
        sounding = np.flatnonzero(powers > _WORD_RANGE * powers.max(initial=0))
        if len(sounding) == 0:
            return
        noise = self._background(word.end)
        if noise > _TAIL_RANGE * powers.max():  # Steady sound as loud as that is speech.
            noise = 0.0
        clear = sounding[powers[sounding] > _ABOVE_BACKGROUND * noise]
        last = sounding[-1]
        if len(clear) > 0:
            last = min(last, clear[-1] + round(_FADE_MS / self.hop_ms))
        word.start = max(word.start, math.floor((first + sounding[0]) * self.hop_ms))
        word.end = min(word.end, math.ceil((first + last + 1) * self.hop_ms))


class LoudnessMeter:
    """Measures the loudness of one recording, whose samples come a block at a time."""

    def __init__(self, rate: int, hop_samples: int) -> None:
        self._rate, self._hop_samples = rate, hop_samples
        self._powers: list[NDArray[np.float32]] = []
        self._held = np.empty(0, np.float32)

    def push(self, block: Samples) -> None:
        held = np.concatenate([self._held, block])
        whole = len(held) - len(held) % self._hop_samples
        self._powers.append(held[:whole].reshape(-1, self._hop_samples).var(1))
        self._held = held[whole:]

    def finish(self) -> Loudness:
        """The loudness of all the samples. There is at least one hop, and the last may be short."""
        if len(self._held) > 0 or not any(map(len, self._powers)):
            self._powers.append(np.array([self._held.var() if len(self._held) else 0], np.float32))
        return Loudness(np.concatenate(self._powers), MILLISECONDS * self._hop_samples / self._rate)
