"""Runs the installed `transduct transcribe` and `transduct align` on tones with known times."""

import json
import subprocess
from pathlib import Path

import numpy as np

from audio_files import write_media
from tone_parakeet import FRAME_SECONDS, save_tone_model, speak

RATE = 44100  # Not the model's, so that it is resampled.


def run(*arguments):
    command = ["transduct", *arguments, "--model", "model"]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=600
    ).stdout


def check(text, spoken):
    words = json.loads(text)["words"]
    assert [word["word"] for word in words] == [word for word, _, _ in spoken], words
    times = [[word["start"], word["end"]] for word in words]
    np.testing.assert_allclose(times, [edges for _, *edges in spoken], atol=FRAME_SECONDS / 2)


if __name__ == "__main__":
    save_tone_model("model")
    samples, spoken = speak([5, "ab", 1, "bé'c", 2, "a1.", 20, "cab", "b", 9], RATE)
    write_media("talk.m4a", "aac", RATE, samples)
    Path("talk.txt").write_text(" ".join(word for word, _, _ in spoken), encoding="utf-8")

    check(run("transcribe", "talk.m4a", "--format", "json"), spoken)
    run("align", "talk.m4a", "talk.txt", "-o", "talk.srt")
    run("align", "talk.m4a", "talk.srt", "-o", "talk.json", "--plot", "talk.png")
    check(Path("talk.json").read_text(encoding="utf-8"), spoken)
    assert Path("talk.png").read_bytes().startswith(b"\x89PNG")
    print("transduct transcribe and transduct align find the words and their times")
