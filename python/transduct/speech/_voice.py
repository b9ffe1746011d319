"""Where a recording has voice, by Silero's detector (MIT licence), which knows no language.

Importing `silero_vad` sets PyTorch's thread count, and its model takes one step in each call. So
the weights that it packages are read here, and each layer runs over many steps at once.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from transduct.speech._audio import Samples
from transduct.speech._runs import Mask, around, runs, widened

RATE = 16000
STEP_SAMPLES = 512  # The detector gives one probability for each step.
_CONTEXT_SAMPLES = 64  # A step also sees this much of the step before it.
_SPECTRUM_HOP = 128  # The samples between two windows of a step's spectrogram.
_CONVOLUTION_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
_MOST_STEPS = 512  # The most steps in one call of the network, which bounds its memory.
# Silero's own thresholds: a stretch of voice reaches the first probability, and stays above the
# second.
_CERTAIN, _POSSIBLE = 0.5, 0.35
_LEAST_STEPS = 7  # Voice of fewer steps is a click or the onset of a tone.
# The detector misses faint speech, most of all after loud speech. So it also runs on a raised copy
# of the recording, in which each step's gain brings the loudest sample near it toward a fixed peak.
_RAISED_PEAK, _MOST_GAIN, _GAIN_REACH_STEPS = 0.3, 100, 6
# The raised copy adds only voice that is some steps away from known voice, and has a high mean
# probability.
_TAIL_STEPS, _RAISED_MEAN = 2, 0.72


@functools.cache
def _network() -> tuple[dict[str, Any], Any]:
    """The weights by name, and the recurrent layer."""
    import torch
    from safetensors.torch import load_file

    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'silero_vad'", name="silero_vad")
    weights = load_file(Path(package.origin).with_name("data") / "silero_vad_16k.safetensors")
    width = weights["lstm_cell.weight_hh"].shape[1]
    lstm = torch.nn.LSTM(width, width, device="meta")  # So it draws no random numbers.
    own = {name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in lstm.state_dict()}
    lstm.load_state_dict(own, assign=True)
    return weights, lstm


def _is_voice(probabilities: NDArray[np.float32], least_mean: float = 0) -> Mask:
    found = np.zeros(len(probabilities), np.bool_)
    for start, stop in runs(probabilities > _POSSIBLE):
        own = probabilities[start:stop]
        is_likely = own.max() > _CERTAIN and own.mean() > least_mean
        found[start:stop] = is_likely and len(own) >= _LEAST_STEPS
    return found


class VoiceDetector:
    """Finds the voice in one recording, whose samples come at `RATE`, a block at a time."""

    def __init__(self) -> None:
        self._held = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._state: Any = None
        self._probabilities = [np.empty((0, 2), np.float32)]  # As recorded, and raised.

    def push(self, block: Samples) -> None:
        self._held = np.concatenate([self._held, block], dtype=np.float32)
        while len(self._held) >= _CONTEXT_SAMPLES + _MOST_STEPS * STEP_SAMPLES:
            self._take_steps(_MOST_STEPS)

    def finish(self) -> Mask:
        """Whether each step has voice."""
        self._held = np.pad(self._held, (0, (_CONTEXT_SAMPLES - len(self._held)) % STEP_SAMPLES))
        if steps := len(self._held) // STEP_SAMPLES:
            self._take_steps(steps)
        recorded, raised = np.concatenate(self._probabilities).T
        voice = _is_voice(recorded)
        return voice | _is_voice(raised * ~widened(voice, _TAIL_STEPS), _RAISED_MEAN)

    def possible(self) -> Mask:
        """After `finish`: whether the raised copy has voice in each step.

        A beep may pass for voice.
        """
        return _is_voice(np.concatenate(self._probabilities)[:, 1])

    def _take_steps(self, count: int) -> None:
        """Runs the network on the next `count` steps, as recorded and raised, in a batch of two.

        The network is a magnitude spectrogram, four convolutions, an LSTM and one output.
        """
        import torch
        from torch.nn import functional

        weights, lstm = _network()
        steps = sliding_window_view(self._held, _CONTEXT_SAMPLES + STEP_SAMPLES)
        steps = steps[: count * STEP_SAMPLES : STEP_SAMPLES]
        peaks = around(np.abs(steps).max(1), _GAIN_REACH_STEPS).max(1)
        gains = _RAISED_PEAK / np.clip(peaks, _RAISED_PEAK / _MOST_GAIN, _RAISED_PEAK)
        padded = np.pad(steps, ((0, 0), (0, _CONTEXT_SAMPLES)), "reflect")
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            basis = weights["stft_conv.weight"][:, 0]
            windows = torch.from_numpy(padded).unfold(1, basis.shape[1], _SPECTRUM_HOP)
            spectra = torch.hypot(*(windows.contiguous() @ basis.T).chunk(2, -1)).transpose(1, 2)
            raised = spectra * torch.from_numpy(gains)[:, None, None]
            hidden = torch.stack([spectra, raised], 1).flatten(0, 1)
            for name, stride in _CONVOLUTION_STRIDES.items():
                weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
                hidden = functional.conv1d(hidden, weight, bias, stride, padding=1).relu()
            hidden, self._state = lstm(hidden.reshape(count, 2, -1), self._state)
            logits = hidden.relu() @ weights["final_conv.weight"].ravel()
            self._probabilities.append((logits + weights["final_conv.bias"]).sigmoid().numpy())
        self._held = self._held[count * STEP_SAMPLES :]
