"""The voice detector, on a synthetic voice and on sounds that are none."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tone_parakeet import RATE, speak
from transduct.speech import Span
from transduct.speech._runs import runs
from transduct.speech._voice import STEP_SAMPLES, VoiceDetector


def voiced(samples):
    """The stretches that the detector takes for voice, in seconds."""
    detector = VoiceDetector()
    detector.push(samples)
    edges = np.minimum(np.array(runs(detector.finish())) * STEP_SAMPLES, len(samples))
    return [Span(start, end) for start, end in (edges * 1000 // RATE / 1000).tolist()]


def vowels(seconds):
    """Pulses of a falling pitch through the formants of a, i, o and e in turn."""
    time = np.arange(round(seconds * RATE)) / RATE
    pulses = np.diff(np.floor(np.cumsum(130 + 25 * np.cos(2.5 * time)) / RATE), prepend=0)
    source, sound = scipy.signal.lfilter([1], [1, -0.95], pulses - pulses.mean()), 0
    formants = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)]
    for index, vowel in enumerate(formants):
        filtered = source
        for hertz in vowel:
            filtered = scipy.signal.lfilter(
                *scipy.signal.iirpeak(hertz, hertz / 90, RATE), filtered
            )
        weight = np.maximum(np.cos(2 * np.pi * (1.1 * time - index / 4)), 0) ** 3
        sound = sound + weight * filtered / filtered.std()
    return (0.3 * sound / np.abs(sound).max()).astype(np.float32)


def hiss(seconds, level):
    return level * np.random.default_rng(0).standard_normal(round(seconds * RATE), np.float32)


def step_by_step(samples):
    """The network as Silero documents it, one step in each call."""
    folder = Path(importlib.util.find_spec("silero_vad").origin).parent
    weights = load_file(folder / "data/silero_vad_16k.safetensors")
    cell = torch.nn.LSTMCell(128, 128)
    cell.load_state_dict({name: weights[f"lstm_cell.{name}"] for name in cell.state_dict()})
    state = None
    for step in functional.pad(torch.from_numpy(samples), (64, 0)).unfold(0, 576, 512):
        x = functional.pad(step[None, None], (0, 64), "reflect")
        x = functional.conv1d(x, weights["stft_conv.weight"], stride=128)
        x = (x[:, :129] ** 2 + x[:, 129:] ** 2).sqrt()
        for layer, stride in enumerate([1, 2, 2, 1], 1):
            own = weights[f"conv{layer}.weight"], weights[f"conv{layer}.bias"]
            x = functional.conv1d(x, *own, stride, padding=1).relu()
        state = cell(x[..., 0], state)
        own = weights["final_conv.weight"], weights["final_conv.bias"]
        yield functional.conv1d(state[0].relu()[..., None], *own).sigmoid().item()


@torch.no_grad()
def test_many_steps_at_once_give_the_probabilities_of_one_at_a_time():
    samples = np.concatenate([hiss(15, 0.01), vowels(3), hiss(1.2, 0.001)])
    detector = VoiceDetector()
    for block in np.array_split(samples, 7):
        detector.push(block)
    detector.finish()
    found = np.concatenate(detector._probabilities)[:, 0]
    np.testing.assert_allclose(found, list(step_by_step(samples)), atol=1e-3)


@pytest.mark.parametrize("gain", [1, 0.003])
def test_a_voice_is_found_at_any_level(gain):
    spans = voiced(gain * np.concatenate([hiss(2, 1e-4), vowels(1), hiss(2, 1e-4)]))
    assert spans[0].start == pytest.approx(2, abs=0.15)
    assert spans[-1].end == pytest.approx(3, abs=0.25)


def test_tones_hiss_and_nothing_are_no_voice():
    tones = speak([5, "ab", 1, "bé'c", 2, "a1.", 20, "cab", "b", 9])[0].astype(np.float32)
    beep = np.pad(0.3 * np.sin(np.arange(8000, dtype=np.float32) / 3), 8000)
    for samples in (tones, beep, hiss(3, 0.1), hiss(3, 1e-4), hiss(0.01, 1), hiss(0, 1)):
        assert voiced(samples) == []


def test_global_state_is_left_alone():
    """Importing silero_vad would set the number of threads."""
    state = torch.get_rng_state()
    voiced(hiss(1, 0.1))
    assert torch.equal(state, torch.get_rng_state())
    assert "silero_vad" not in sys.modules
