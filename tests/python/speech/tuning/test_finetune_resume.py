"""Runs that are stopped and resumed, and runs on several ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

from tone_lessons import read_lines, say, write_lessons, write_lines
from transduct.speech._model import SpeechModel
from transduct.speech._tuning import folder, trainer


def contents(output):
    return {x.name: x.read_bytes() for x in Path(output).iterdir()}


def interrupt(monkeypatch, owner, name, call):
    """Ctrl-C comes just after that call of the function."""
    own, calls = getattr(owner, name), []

    def function(*arguments, **keywords):
        result = own(*arguments, **keywords)
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, function)


@pytest.mark.parametrize("train", ["head", "lora"])
def test_a_run_that_is_interrupted_anywhere_ends_as_an_unbroken_one(tune, shelf, train):
    """The tiny model has dropout, and a batch of 10 is accumulated."""
    options = {"model": shelf / "tiny", "train": train, "steps": 4, "batch_size": 10}
    unbroken = tune(output="unbroken", learning_rate=0.03, **options)
    assert unbroken.best_step > 0
    moments = [
        *[(SpeechModel, "encode", 1)] * (train == "head"),
        (trainer, "encode", 3),  # In the middle of a step.
        (safetensors.torch, "save_file", 2),  # In the middle of a checkpoint.
        (folder, "write_whole", 1),  # Before the checkpoint before it is deleted.
        (Path, "write_bytes", 1),  # As the model is saved.
        (Path, "rename", 3),  # As it is moved into place.
    ]
    for moment in moments:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, *moment)
            tune(resume=True, learning_rate=0.03, **options)
        assert not Path("tuned/config.json").exists()
        for path in Path("tuned").glob("*/checkpoint-*/model.safetensors"):
            assert all("lora_" in x for x in load_file(path) if x.startswith("encoder."))
    for _ in range(2):  # Resuming a finished run changes nothing.
        assert tune(resume=True, learning_rate=0.03, **options) == unbroken
        assert contents("tuned") == contents("unbroken")
    with pytest.raises(ValueError, match="holds a tuned model"):
        tune()


def test_resuming_with_other_inputs_is_refused(tune, shelf, monkeypatch):
    manifest = write_lessons(Path(), count=6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, folder, "write_whole", 1)
        tune(manifest, steps=3)
    lines = read_lines(manifest)
    say("other.wav", ["a"])
    others = [
        ({"resume": False}, "holds an unfinished run: add --resume"),
        ({"learning_rate": 0.2}, "its learning_rate was 0.1, not 0.2"),
        ({"train": "all"}, "its train was head, not all"),
        ({"model": shelf / "tiny"}, "the model is not the same"),
        ({"dev": manifest}, "the held-out speech is not the same"),
        ({"keep": "other.wav"}, "the speech to keep is not the same"),
    ]
    for name, change in [("text", "a"), ("audio_filepath", "other.wav")]:
        other = write_lines(Path(f"{name}.jsonl"), [lines[0] | {name: change}, *lines[1:]])
        others.append(({"manifest": other}, "the manifest or its audio is not the same"))
    for options, message in others:
        with pytest.raises(ValueError, match=message):
            tune(**{"manifest": manifest, "steps": 3, "resume": True} | options)

    # The same data in another place is no other data, and a user's file is never replaced.
    Path("moved").mkdir()
    for path in Path().glob("train*"):
        shutil.move(path, "moved")
    Path("tuned/config.json").write_text("mine")
    with pytest.raises(ValueError, match=r"config\.json is in the way"):
        tune("moved/train.jsonl", steps=3, resume=True)
    assert Path("tuned/config.json").read_text() == "mine"
    Path("tuned/config.json").unlink()
    assert [*tune("moved/train.jsonl", steps=3, resume=True).word_errors] == [0, 1, 2, 3]


def test_two_runs_do_not_share_a_folder(tune):
    with folder.OutputFolder("tuned").locked():
        with pytest.raises(ValueError, match="another run is writing to tuned"):
            tune(resume=True)
        assert Path("tuned/finetune-in-progress").is_dir()


def command(shelf, *launcher):
    flags = ["--steps", "12", "--learning-rate", "0.03", "--batch-size", "5", "--model"]
    arguments = ["finetune", shelf / "train.jsonl", "-o", "tuned", *flags, shelf / "tiny"]
    return [sys.executable, *launcher, "-m", "transduct", *arguments]


@pytest.fixture
def run_here(tune, shelf, monkeypatch):
    """The same run as `command`, in this process."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = {"steps": 12, "learning_rate": 0.03, "batch_size": 5, "model": shelf / "tiny"}
    return lambda output, **more: tune(output=output, **options, **more)


def test_a_killed_run_ends_as_an_unbroken_one(run_here, shelf):
    with subprocess.Popen(command(shelf), stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if "step 4 of" in line:  # A checkpoint is written just after this.
                process.kill()
    assert process.returncode == -signal.SIGKILL
    said = []
    assert run_here("tuned", resume=True, log=said.append) == run_here("unbroken")
    assert said[1].startswith("resuming from step")
    assert contents("tuned") == contents("unbroken")


def test_two_ranks_follow_one(run_here, shelf):
    """The ranks have three lines and two, of other lengths."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        command(shelf, *launcher, "--nproc-per-node", "2"),
        capture_output=True,
        text=True,
        timeout=500,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("% before") == 1
    assert "deprecated" not in done.stderr
    one, two = run_here("one"), json.loads(Path("tuned/finetune.json").read_text())["result"]
    assert [*two["losses"].values()] == pytest.approx([*one.losses.values()], rel=1e-3)
    assert [*two["word_errors"].values()] == [*one.word_errors.values()]
    weights = (load_file(f"{x}/model.safetensors") for x in ("one", "tuned"))
    torch.testing.assert_close(*weights, atol=1e-2, rtol=0)
