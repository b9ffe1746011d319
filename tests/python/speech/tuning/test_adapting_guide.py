"""Runs the shell commands of the guide, with the tone model as the default model."""

import re
import shlex
from pathlib import Path

import numpy as np
import soundfile

from tone_lessons import WORDS, read_lines, say
from tone_parakeet import RATE, speak
from transduct._cli.main import main

GUIDE = Path(__file__).parents[4] / "docs/adapting.md"


def test_the_guide_leads_to_a_model_that_writes_as_the_text_does(tune, shelf, capfd):
    """The model hears "ab.", where the text has "ab,". That is no problem to `check`."""
    generator = np.random.default_rng(0)
    phrases = [[*generator.choice(WORDS, 12), "ab."] for _ in range(12)]
    script = [x for phrase in phrases for word in phrase for x in (word, 12 if "." in word else 2)]
    soundfile.write("talk.mp3", speak([5, *script])[0], RATE)
    Path("talk.txt").write_text("\n".join(map(" ".join, phrases)).replace(".", ","))
    soundfile.write("new.mp3", speak([5, "cab", 2, "a1", 2, "bc", 2, "ab.", 5])[0], RATE)
    Path("other-speech").mkdir()
    say("other-speech/old.wav", ["bé", "é"])

    blocks = re.findall(r"(?<!<!-- fragment -->\n)```sh\n(.*?)```", GUIDE.read_text(), re.S)
    printed = {}
    for program, name, *arguments in map(shlex.split, "".join(blocks).splitlines()):
        assert program == "transduct"
        quick = ["--steps", "20", "--learning-rate", "0.1"] * (name == "finetune")
        capfd.readouterr()
        assert main([name, "--model", str(shelf / "tone"), *quick, *arguments]) == 0
        printed[name] = capfd.readouterr().out
    assert len(read_lines(Path("checked.jsonl"))) > 2
    assert printed["transcribe"].split() == ["cab", "a1", "bc", "ab,"]
    assert Path("careful/config.json").exists()
