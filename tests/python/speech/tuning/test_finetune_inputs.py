"""Lines that can't be trained on, the lines that are held out, and refusals."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from tone_lessons import read_lines, say, write_lessons, write_lines
from tone_parakeet import RATE
from transduct.speech._tuning import evaluation, trainer
from transduct.speech._tuning.batches import BatchesByLength
from transduct.speech._tuning.holdout import hold_out
from transduct.speech._tuning.settings import Settings, choose_schedule
from transduct.speech._tuning.utterances import Utterance


@pytest.mark.parametrize("train", ["head", "all"])
def test_bad_lines_are_left_out_and_named(tune, train):
    clean = write_lessons(Path(), count=8)
    say("good.wav", 4 * ["cab"])
    Path("cut.wav").write_bytes(Path("good.wav").read_bytes()[:30000])
    Path("junk.wav").write_bytes(b"This is no audio.")
    soundfile.write("long.wav", np.zeros(61 * RATE), RATE)
    soundfile.write("click.wav", np.zeros(100), RATE)
    bad = [
        ({"audio_filepath": "good.wav", "problem": "a word is missing"}, "a word is missing"),
        ({"audio_filepath": "cut.wav"}, "cut.wav"),
        ({"audio_filepath": "junk.wav"}, "junk.wav"),
        ({"audio_filepath": "long.wav"}, "longer than 60 s"),
        ({"audio_filepath": "click.wav"}, "less than 0.08 s"),
        ({"audio_filepath": "good.wav", "text": 999 * "ab "}, "can't be aligned"),
    ]
    lines = [{"text": "ab"} | line for line, _ in bad]
    dirty = write_lines(Path("dirty.jsonl"), [*read_lines(clean), *lines])
    result = tune(dirty, train=train, steps=3)
    assert len(result.left_out) == len(bad)
    for number, (message, (_, cause)) in enumerate(zip(result.left_out, bad, strict=True), 9):
        assert message.startswith(f"dirty.jsonl, line {number}: ")
        assert cause in message
        assert message in tune.warnings
    assert result.losses == pytest.approx(tune(clean, "clean", train=train, steps=3).losses)


def test_lines_without_words_teach_silence(tune):
    lines = read_lines(write_lessons(Path(), count=3))
    say("quiet.wav", [])
    write_lines(Path("quiet.jsonl"), [*lines, *9 * [{"audio_filepath": "quiet.wav", "text": ""}]])
    result = tune("quiet.jsonl", batch_size=1, steps=11)
    assert result.held_out_words > 0
    assert len(result.losses) == 11


@pytest.mark.parametrize("bad_calls", [{3}, set(range(5, 99))])
def test_a_step_that_is_not_finite_changes_no_weight(tune, monkeypatch, bad_calls):
    calls, encode = itertools.count(1), trainer.encode

    def spoil(*arguments):
        encoded = encode(*arguments)
        factor = math.nan if next(calls) in bad_calls else 1
        return encoded._replace(pooler_output=encoded.pooler_output * factor)

    monkeypatch.setattr(trainer, "encode", spoil)
    result = tune(learning_rate=0.3)
    assert f"step {min(bad_calls)} is skipped, since the loss" in tune.warnings
    assert "train.jsonl, line " in tune.warnings
    assert ("training stops at step 14" in tune.warnings) == (len(bad_calls) > 1)
    assert result.after < result.before
    assert result.losses.keys() == set(range(1, 21)) - bad_calls
    assert all(torch.isfinite(x).all() for x in load_file("tuned/model.safetensors").values())


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_run_that_diverges_saves_the_starting_model(tune, rate):
    assert tune(learning_rate=rate).best_step == 0
    assert "no step beat" in tune.warnings


def test_weights_that_are_not_finite_do_not_beat_a_word_error_above_one(tune, monkeypatch):
    evaluate = evaluation.Evaluator.__call__

    def spoil(self, network):
        if network.training:
            network.joint.head.weight.data[0] = math.inf
        return evaluate(self, network)

    monkeypatch.setattr(evaluation.Evaluator, "__call__", spoil)
    result = tune(dev=write_lessons(Path(), "dev", 2, seed=1, write=lambda _: "b"), steps=1)
    assert result.word_errors[1] == 1 < result.before
    assert result.best_step == 0


def line(audio, text, offset=0.0):
    return Utterance("m.jsonl", 1, audio, offset, 2.0, text, audio, 2.0)


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_line_is_repeated_in_training(seed):
    lines = [line(f"{i}.wav", f"Text {i}.") for i in range(100)]
    lines += [line(f"{i}.wav", f"other words {i}") for i in range(30)]
    lines += [line(f"{i}.wav", f"overlapping {i}", 1.0) for i in range(30, 60)]
    lines += [line(f"again {i}.wav", f"text {i}") for i in range(60, 90)]
    training, held = hold_out(lines, seed)
    assert len(training) + len(held) == 190
    assert 19 <= len(held) <= 20
    numbers = ({x.text.strip(".").split()[-1] for x in side} for side in (training, held))
    assert next(numbers).isdisjoint(next(numbers))


def test_few_texts_that_are_said_many_times_are_all_trained_on():
    lines = [line("one.wav", f"word {i % 12}", 2.0 * i) for i in range(240)]
    training, held = hold_out(lines, 0)
    assert len(held) == 24
    assert len({x.text for x in training}) == 12


def test_dev_lines_that_are_trained_on_get_a_warning(tune, shelf):
    shutil.copy(shelf / "train3.wav", "copy.wav")
    tune(dev=write_lines(Path("dev.jsonl"), [{"audio_filepath": "copy.wav", "text": "a"}]), steps=1)
    assert "dev.jsonl, line 1 shares its audio with " in tune.warnings


def test_batches_have_like_lengths_and_an_epoch_has_every_line():
    lengths = np.random.default_rng(0).uniform(1, 20, 1001)
    lines = [Utterance("", i, "", 0, None, "", "", x) for i, x in enumerate(lengths)]
    batches = BatchesByLength(lines, 8, seed=0)
    first, second = ([batches[i] for i in range(start, start + 126)] for start in (0, 126))
    assert first != second
    assert {x.number for batch in second for x in batch} == set(range(1001))
    assert sum(8 * max(x.seconds for x in batch) for batch in first) < 1.15 * lengths.sum()


@pytest.mark.parametrize(
    ("lines", "ranks", "expected"),
    [
        (3, 1, (3, 200, 20)),
        (150, 1, (8, 200, 20)),
        (150, 16, (16, 200, 20)),
        (384_000, 8, (128, 12_000, 1000)),
    ],
)
def test_the_defaults_follow_the_amount_of_speech(lines, ranks, expected):
    schedule = choose_schedule(Settings("head", None, None, None, 1e-3, 0), lines, ranks)
    assert tuple(vars(schedule).values()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"manifest": "bad.jsonl"}, "bad.jsonl, line 2: there is no file"),
        ({"dev": "bad.jsonl"}, "bad.jsonl, line 2: there is no file"),
        ({"manifest": "flagged.jsonl"}, "every line of flagged.jsonl has a problem"),
        ({"keep": ["absent.wav"]}, "there is no recording or folder absent.wav"),
        ({"output": "."}, "is not empty: it holds a.wav"),
        ({"output": ".", "resume": True}, "is not empty: it holds a.wav"),
        ({"output": "a.wav"}, "is not a folder"),
        ({"cache": "tuned/frames"}, "outside the output folder"),
        ({"train": "encoder"}, "must be head, lora or all"),
        ({"epochs": 2}, "epochs or steps"),
        ({"learning_rate": math.nan}, "learning_rate is nan"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_refusals_come_before_the_model_loads(tune, options, message):
    say("a.wav", ["ab"])
    good = {"audio_filepath": "a.wav", "text": "ab"}
    write_lines(Path("bad.jsonl"), [good, good | {"audio_filepath": "b.wav"}])
    write_lines(Path("flagged.jsonl"), [good | {"problem": "cut short"}])
    before = sorted(Path().rglob("*"))
    with pytest.raises(ValueError, match=message):
        tune(model="./no such model", **options)
    assert sorted(Path().rglob("*")) == before


def test_one_line_is_too_few_and_leaves_the_folder_free(tune):
    say("a.wav", ["ab"])
    manifest = write_lines(Path("one.jsonl"), 5 * [{"audio_filepath": "a.wav", "text": "ab"}])
    with pytest.raises(ValueError, match="too few different lines"):
        tune(manifest)
    assert tune(steps=1).losses
