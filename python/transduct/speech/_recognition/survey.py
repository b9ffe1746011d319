"""What is known of a recording before the model hears it: where it has sound, and where voice."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from transduct.speech import _voice
from transduct.speech._audio import Recording
from transduct.speech._recognition.loudness import Loudness, LoudnessMeter
from transduct.speech._runs import Mask, around, runs, widened

if TYPE_CHECKING:
    from transduct.speech._model import SpeechModel

# Silence is both faint and steady, so neither soft speech nor speech in loud noise is taken for it.
_FAINT_POWER = 1e-5  # 50 dB below full scale.
_STEADY_RATIO = 4  # 6 dB, between the loudest frame and the softest.
_DITHER_POWER = 1e-9  # One step of 16-bit audio, squared. A change below it does not count.
_ZEROS_POWER = 1e-13  # Less than this is digital silence.
# Within voice, a pause is 30 dB below the loudest sound near it, for longer than a stop's closure.
_QUIET_SHARE, _QUIET_REACH_FRAMES, _PAUSE_MS = 1e-3, 6, 150


@dataclass(frozen=True)
class Survey:
    """Each array has an entry for each of the model's frames. The last frame may be short."""

    loudness: Loudness  # Finer than the rest: its powers are those of hops.
    powers: NDArray[np.float32]  # The mean power of the frame's hops, where full scale is 1.
    voice: Mask  # Where the voice detector finds speech.
    speaking: Mask  # Like `voice`, but false in every pause, even one that the detector bridges.
    possible_voice: Mask  # What may be faint voice, though the detector is not sure of it.
    frame_seconds: float

    def frames(self, seconds: float) -> int:
        """The number of frames that is nearest to `seconds`, and at least one."""
        return max(round(seconds / self.frame_seconds), 1)

    def near_sound(self, seconds: float) -> Mask:
        """Whether each frame has voice, or any other sound, within `seconds` of it."""
        margin = self.frames(seconds)
        near = around(self.powers, margin)
        loudest, softest = near.max(1), near.min(1)
        is_steady = loudest < _STEADY_RATIO * softest + _DITHER_POWER
        return np.asarray((loudest > _FAINT_POWER) | ~is_steady | widened(self.voice, margin))

    def has_digital_silence(self, start: int, stop: int) -> bool:
        """Whether one of these frames has nothing but zeros, or what resampling leaves of them."""
        return bool((self.powers[start:stop] < _ZEROS_POWER).any())

    def quietest(self, first: int, last: int) -> int:
        """The frame from `first` to `last` that has the least power round its start."""
        near = np.arange(first, last + 1)[:, None] + np.arange(-2, 2)
        return first + int(self.powers.take(near, mode="clip").sum(1).argmin())


def _without_pauses(voice: Mask, hops: NDArray[np.float32], least_hops: int) -> Mask:
    """Makes `Survey.speaking`. `hops` has a row of powers for each frame.

    A pause is two frames without voice, or `least_hops` hops that are far below the sound near
    them.
    """
    speaking = voice.copy()
    speaking[1:-1] |= voice[:-2] & voice[2:]
    loudest = around(hops.mean(1), _QUIET_REACH_FRAMES).max(1, keepdims=True)
    for start, stop in runs((hops < _QUIET_SHARE * loudest).ravel()):
        if stop - start >= least_hops:
            speaking[round(start / hops.shape[1]) : round(stop / hops.shape[1])] = False
    return speaking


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
    loudness = meter.finish()
    frame_hops, frame_seconds = (
        model.frame_samples // model.hop_samples,
        model.frame_samples / model.rate,
    )
    hops = np.pad(loudness.powers, (0, -len(loudness.powers) % frame_hops), "edge")
    hops = hops.reshape(-1, frame_hops)
    # A frame takes the verdict of the detector's step at its middle, or False if that is past the
    # end.
    middles = (np.arange(len(hops)) + 0.5) * frame_seconds * _voice.RATE / _voice.STEP_SAMPLES
    voice, possible = (
        np.append(steps, False).take(middles.astype(int), mode="clip")
        for steps in (detector.finish(), detector.possible())
    )
    speaking = _without_pauses(voice, hops, round(_PAUSE_MS / loudness.hop_ms))
    return Survey(loudness, hops.mean(1), voice, speaking, possible, frame_seconds)
