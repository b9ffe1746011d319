"""What the model made of a stretch of a recording, before any text is compared with it."""

import bisect
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from transduct.speech._recognition.survey import Survey
from transduct.speech._words import HeardWord

if TYPE_CHECKING:
    from transduct.speech._recognition.passage import Passage

_ABRUPT_HOPS = 3
# Sound that is cut off is within 13 dB of the speech's level, and 10 dB above the background.
_NEAR_SPEECH, _ABOVE_BACKGROUND = 0.05, 10
_REACH_SECONDS = 0.24  # A word accounts for the voice so near to it.


def _middle(word: HeardWord) -> float:
    return (word.start + word.end) / 2


@dataclass(frozen=True)
class Evidence:
    """Its positions are frames of the recording, and it covers those from `start` to `stop`."""

    survey: Survey
    frames: NDArray[np.float32]  # [T, H], from the encoder. Long silences have none.
    times: NDArray[np.float64]  # [T]: the position of each.
    words: list[HeardWord]
    start: float
    stop: float
    offset: float  # Where the recording begins in its file, in seconds.

    @classmethod
    def of(cls, passage: "Passage", offset: float = 0) -> "Evidence":
        """The passage must have kept its frames."""
        survey = passage.survey
        return cls(survey, *passage.frames(), passage.heard_words(), 0, len(survey.voice), offset)

    @property
    def hypothesis(self) -> str:
        return " ".join(word.text for word in self.words)

    def seconds(self, position: float) -> float:
        """From the start of the file."""
        return self.offset + position * self.survey.frame_seconds

    def between(self, start_seconds: float, end_seconds: float) -> "Evidence":
        """A part, with the words whose middles lie in it."""
        start, stop = (
            (x - self.offset) / self.survey.frame_seconds for x in (start_seconds, end_seconds)
        )
        first, end = (bisect.bisect_left(self.words, x, key=_middle) for x in (start, stop))
        rows = slice(*np.searchsorted(self.times, [start - 1, stop]))
        return replace(
            self,
            frames=self.frames[rows],
            times=self.times[rows],
            words=self.words[first:end],
            start=start,
            stop=stop,
        )

    def gap_before(self, index: int) -> tuple[float, float]:
        """The stretch before that word, or after the last, that no word accounts for."""
        reach = self.survey.frames(_REACH_SECONDS)
        start = self.words[index - 1].end + reach if index > 0 else self.start
        stop = self.words[index].start - reach if index < len(self.words) else self.stop
        return start, max(stop, start)

    def voice_seconds(self, start: float, stop: float) -> float:
        return int(self.survey.voice[round(start) : round(stop)].sum()) * self.survey.frame_seconds

    def is_cut_off(self, at_end: bool) -> bool:
        """Whether its first, or last, moment is as loud as speech."""
        loudness = self.survey.loudness
        hops = 1000 * self.survey.frame_seconds / loudness.hop_ms
        powers = loudness.powers[round(self.start * hops) : round(self.stop * hops)]
        if len(powers) == 0:
            return False
        background, speech = np.percentile(powers, [5, 80])
        edge = (powers[-_ABRUPT_HOPS:] if at_end else powers[:_ABRUPT_HOPS]).mean()
        return bool(edge > max(_NEAR_SPEECH * speech, _ABOVE_BACKGROUND * background))
