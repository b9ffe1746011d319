"""What is known of a recording before the model hears it: where it has sound, and where voice."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from transduct.speech import _voice
from transduct.speech._audio import Recording
from transduct.speech._recognition.loudness import Loudness, LoudnessMeter
from transduct.speech._runs import Mask, widened

if TYPE_CHECKING:
    from transduct.speech._model import SpeechModel

# Silence is both faint and steady, so neither soft speech nor speech in loud noise is taken for it.
_FAINT_POWER = 1e-5  # 50 dB below full scale.
_STEADY_RATIO = 4  # 6 dB, between the loudest frame and the softest.
_DITHER_POWER = 1e-9  # One step of 16-bit audio, squared. A change below it does not count.


@dataclass(frozen=True)
class Survey:
    """Its arrays have an entry for each of the model's frames. The last frame may be short."""

    loudness: Loudness
    powers: NDArray[np.float32]
    voice: Mask
    frame_seconds: float

    def frames(self, seconds: float) -> int:
        """The nearest number of frames, and at least one."""
        return max(round(seconds / self.frame_seconds), 1)

    def near_sound(self, seconds: float) -> Mask:
        """False for each frame that has so much silence, and no voice, on both sides."""
        margin = self.frames(seconds)
        around = sliding_window_view(np.pad(self.powers, margin, "edge"), 2 * margin + 1)
        loudest, softest = around.max(1), around.min(1)
        is_steady = loudest < _STEADY_RATIO * softest + _DITHER_POWER
        return np.asarray((loudest > _FAINT_POWER) | ~is_steady | widened(self.voice, margin))

    def quietest(self, first: int, last: int) -> int:
        """Of the boundaries before these frames, the one with the least power round it."""
        around = np.arange(first, last + 1)[:, None] + np.arange(-2, 2)
        return first + int(self.powers.take(around, mode="clip").sum(1).argmin())


def survey_recording(recording: Recording, model: "SpeechModel") -> Survey:
    """Reads the recording once, or twice if the model's rate is not the detector's."""
    meter, detector = LoudnessMeter(model.rate, model.hop_samples), _voice.VoiceDetector()
    for block in recording.blocks(model.rate):
        meter.push(block)
        if model.rate == _voice.RATE:
            detector.push(block)
    if model.rate != _voice.RATE:
        for block in recording.blocks(_voice.RATE):
            detector.push(block)
    loudness, steps = meter.finish(), np.append(detector.finish(), False)
    frame_hops, frame_seconds = (model.frame_samples / x for x in (model.hop_samples, model.rate))
    hops = np.pad(loudness.powers, (0, -len(loudness.powers) % int(frame_hops)), "edge")
    powers = hops.reshape(-1, int(frame_hops)).mean(1)
    middles = (np.arange(len(powers)) + 0.5) * frame_seconds * _voice.RATE / _voice.STEP_SAMPLES
    return Survey(loudness, powers, steps.take(middles.astype(int), mode="clip"), frame_seconds)
