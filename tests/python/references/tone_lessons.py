"""Manifests of tones whose text differs from what the tone model hears, so that it must learn."""

import json

import numpy as np
import soundfile

from tone_parakeet import RATE, speak

WORDS = ["ab", "ba", "cab", "bc", "a1", "ca", "bac", "1", "cc"]
YO = "\u0451"  # A Cyrillic letter that the model lacks.
# The tone model's weights are large and have few steps to move in.
QUICK = {"steps": 20, "learning_rate": 0.1, "batch_size": 4}
QUICK_FLAGS = ["--steps", "20", "--learning-rate", "0.1", "--batch-size", "4"]


def lesson(text):
    """The tone that the model hears as "c" is written as another letter."""
    return text.replace("c", YO)


def say(path, words):
    script = [x for word in words for x in (word, 3)]
    soundfile.write(path, speak([4, *script, 4])[0], RATE)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_lessons(folder, name="train", count=20, seed=0, write=lesson):
    """Every line has a "c", and no two have the same words."""
    generator, texts = np.random.default_rng(seed), {}
    while len(texts) < count:
        words = ["cab", *generator.choice(WORDS, generator.integers(1, 4))]
        texts[" ".join(generator.permutation(words))] = None
    lines = []
    for index, text in enumerate(texts):
        say(folder / f"{name}{index}.wav", text.split())
        lines.append({"audio_filepath": f"{name}{index}.wav", "text": write(text)})
    return write_lines(folder / f"{name}.jsonl", lines)
