"""The model's output for a stretch of a recording, before any text is compared with it."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from transduct.speech._recognition.survey import Survey
from transduct.speech._words import HeardWord

if TYPE_CHECKING:
    from transduct.speech._recognition.recording_state import RecordingState

# Sound is taken to be cut off if, for one of these pairs, that many last hops have that share of
# the power of speech.
_ABRUPT_ENDS = (3, 0.02), (8, 0.1)
_ABOVE_BACKGROUND = 10  # Those hops must also have this many times the background's power.
_REACH_SECONDS = 0.24  # A word accounts for the voice this near to it.


@dataclass(frozen=True)
class ModelOutput:
    """The output from `start` to `stop`. All positions are frames of the recording."""

    survey: Survey
    frames: NDArray[np.float32]  # [T, H], from the encoder. Long silences have none.
    times: NDArray[np.float64]  # [T]: the position of each encoder frame.
    words: list[HeardWord]
    start: float
    stop: float
    offset: float  # Where the recording begins in its file, in seconds.

    @classmethod
    def of(cls, state: "RecordingState", offset: float = 0) -> "ModelOutput":
        """The output for a whole recording. `state` must have kept its frames."""
        survey = state.survey
        return cls(survey, *state.frames(), state.heard_words(), 0, len(survey.voice), offset)

    @property
    def hypothesis(self) -> str:
        return " ".join(word.text for word in self.words)

    def seconds(self, position: float) -> float:
        """The time of a position, from the start of the file."""
        return self.offset + position * self.survey.frame_seconds

    def between(self, start_seconds: float, end_seconds: float) -> "ModelOutput":
        """The output between two times of the file, with the words whose sound is centred there."""
        start, stop = (
            (x - self.offset) / self.survey.frame_seconds for x in (start_seconds, end_seconds)
        )
        first, end = (bisect.bisect_left(self.words, x, key=self._centre) for x in (start, stop))
        rows = slice(*np.searchsorted(self.times, [start - 1, stop]))
        return replace(
            self,
            frames=self.frames[rows],
            times=self.times[rows],
            words=self.words[first:end],
            start=start,
            stop=stop,
        )

    def _centre(self, word: HeardWord) -> float:
        """The middle of a word's sound.

        Frames count by their power, since a token may span a pause.
        """
        first = int(word.start)
        powers = self.survey.powers[first : math.ceil(word.end)].astype(np.float64)
        if not powers.any():
            return word.start
        return first + 0.5 + float(np.average(np.arange(len(powers)), weights=powers))

    def gap_before(self, index: int) -> tuple[float, float]:
        """The frames that no word accounts for, before word `index` or after the last word."""
        reach = self.survey.frames(_REACH_SECONDS)
        start = self.words[index - 1].end + reach if index > 0 else self.start
        stop = self.words[index].start - reach if index < len(self.words) else self.stop
        return start, max(stop, start)

    def voice_seconds(self, start: float, stop: float) -> float:
        return int(self.survey.voice[round(start) : round(stop)].sum()) * self.survey.frame_seconds

    def ends_abruptly(self) -> bool:
        """Whether the last moment is nearly as loud as speech. A whole word would have faded."""
        loudness = self.survey.loudness
        hops = 1000 * self.survey.frame_seconds / loudness.hop_ms
        powers = loudness.powers[round(self.start * hops) : round(self.stop * hops)]
        if len(powers) == 0:
            return False
        background, speech = np.percentile(powers, [5, 80])
        return any(
            powers[-count:].mean() > max(share * speech, _ABOVE_BACKGROUND * background)
            for count, share in _ABRUPT_ENDS
        )
