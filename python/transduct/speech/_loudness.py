"""How loud a recording is from moment to moment, and so where it is silent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from transduct.speech._audio import Samples
from transduct.speech._words import MILLISECONDS, Word

# Silence is both faint and steady, so neither soft speech nor speech in loud noise is taken for it.
_FAINT_POWER = 1e-5  # 50 dB below full scale.
_STEADY_RATIO = 4  # 6 dB, between the loudest frame and the softest.
_DITHER_POWER = 1e-9  # One step of 16-bit audio, squared. A change below it does not count.
_MARGIN_MS = 1000  # Of silence, which is kept on each side of a sound.
_WORD_RANGE = 1e-4  # The softest sound of a word is less than 40 dB below its loudest.
_TAIL_RANGE = 1e-2  # After its last token, a word ends where the sound has fallen by 20 dB,
_MOST_EXTENSION_MS = 320  # or else this much later.


@dataclass(frozen=True)
class Loudness:
    """The signal's power in each hop."""

    powers: NDArray[np.float32]
    hop_ms: float

    def audible_frames(self, frame_hops: int) -> NDArray[np.bool_]:
        """False for each frame that has a second of silence on both sides."""
        whole_frames = np.pad(self.powers, (0, -len(self.powers) % frame_hops), "edge")
        powers = whole_frames.reshape(-1, frame_hops).mean(1)
        margin = math.ceil(_MARGIN_MS / (frame_hops * self.hop_ms))
        around = sliding_window_view(np.pad(powers, margin, "edge"), 2 * margin + 1)
        loudest, softest = around.max(1), around.min(1)
        is_steady = loudest < _STEADY_RATIO * softest + _DITHER_POWER
        return np.asarray((loudest > _FAINT_POWER) | ~is_steady)

    def fit(self, words: Sequence[Word], length_ms: int) -> None:
        """Move the words' edges to the sound, which their tokens follow only roughly."""
        for following, word in enumerate(words, 1):
            limit = words[following].start if following < len(words) else length_ms
            self._extend(word, min(limit, word.end + _MOST_EXTENSION_MS))
            self._trim(word)

    def _between(self, start_ms: int, end_ms: int) -> NDArray[np.float32]:
        return self.powers[int(start_ms / self.hop_ms) : math.ceil(end_ms / self.hop_ms)]

    def _extend(self, word: Word, limit: int) -> None:
        """Go on as long as the sound does."""
        loudest = self._between(word.start, word.end).max(initial=0)
        goes_on = self._between(word.end, limit) > _TAIL_RANGE * loudest
        hops = int(np.logical_and.accumulate(goes_on).sum())
        word.end = min(word.end + round(hops * self.hop_ms), limit)

    def _trim(self, word: Word) -> None:
        """Take the silence off both ends."""
        powers = self._between(word.start, word.end)
        is_sound = powers > _WORD_RANGE * powers.max(initial=0)
        sounding = int(word.start / self.hop_ms) + np.flatnonzero(is_sound)
        if len(sounding) > 0:
            word.start = max(word.start, math.floor(sounding[0] * self.hop_ms))
            word.end = min(word.end, math.ceil((sounding[-1] + 1) * self.hop_ms))


def measure_loudness(blocks: Iterable[Samples], rate: int, hop_samples: int) -> Loudness:
    """The last hop may be short, but there is at least one."""
    powers = []
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        whole = len(held) - len(held) % hop_samples
        powers.append(held[:whole].reshape(-1, hop_samples).var(1))
        held = held[whole:]
    if len(held) > 0 or not any(map(len, powers)):
        powers.append(np.array([held.var() if len(held) > 0 else 0], np.float32))
    return Loudness(np.concatenate(powers), MILLISECONDS * hop_samples / rate)
