"""A sound whose every moment can be found again, as a file of each format."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

from audio_files import ENCODINGS, write_media
from transduct.speech._audio import open_recording

RATE, SECONDS = 16000, 6
# These have no field for the encoder's delay, which is at most this long.
UNTRIMMED = ("a.mp2", "a.aac", "a.ac3", "a.ts", "a.mpg", "a.avi", "a.flv", "a.asf", "bare.mp3")
DELAY = 0.03
FROM_SOUNDFILE = ("a.ogg", "variable.mp3", "a.rf64", "a.nist")
OPTIONS = {
    "bare.mp3": {"write_xing": "0"},
    "live.webm": {"live": "1"},
    "a.webm": {"cluster_time_limit": "500"},
    "a.mkv": {"cluster_time_limit": "500"},
    **{name: {"movflags": "faststart"} for name in ("a.m4a", "alac.m4a", "a.mp4", "a.mov")},
}
NAMES = [*ENCODINGS, *FROM_SOUNDFILE, "bare.mp3", "live.webm"]
PICTURE = np.random.default_rng(0).bytes(2**14)
ID3V1, ID3V2 = b"TAG" + b"caf\xe9".ljust(125, b"\0"), b"ID3\3\0\0\0\1\0\0" + PICTURE


@functools.cache
def sound(rate=RATE, seconds=SECONDS):
    """Tones whose sum never repeats, so that each moment can be found again."""
    times = np.arange(round(rate * seconds)) / rate
    hertz = np.random.default_rng(0).uniform(200, 3000, 24)
    return sum(0.02 * np.sin(2 * np.pi * x * times + x) for x in hertz)


def write(path, seconds=SECONDS):
    if path.name in FROM_SOUNDFILE:
        soundfile.write(path, sound(22050, seconds), 22050)
    else:
        codec, rate = ENCODINGS.get(path.name) or ENCODINGS[f"a{path.suffix}"]
        write_media(path, codec, rate, sound(rate, seconds), options=OPTIONS.get(path.name))
    return path


@functools.cache
def content_of(name):
    with tempfile.TemporaryDirectory() as folder:
        return write(Path(folder, name)).read_bytes()


def read(path, content):
    """The samples and the damage of a file with this content."""
    path.write_bytes(content)
    recording = open_recording(path)
    samples = np.concatenate([*recording.blocks(RATE)])
    assert len(samples) == round(recording.duration * RATE)
    return samples, recording.damage


def place_of(second, samples):
    """Where in `samples` the quarter of a second lies that begins at `second` of the sound."""
    wanted = sound()[round(second * RATE) :][: RATE // 4]
    scores = correlate(samples, wanted, "valid") / (wanted @ wanted)
    assert scores.max() > 0.7
    return scores.argmax() / RATE


def near(second, name):
    return pytest.approx(second, abs=DELAY if name in UNTRIMMED else 0.002)
