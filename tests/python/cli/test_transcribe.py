"""`transduct transcribe`, from audio of every kind to words."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from tokenizers import Tokenizer, models

from audio_files import ENCODINGS, write_media
from tiny_parakeet import save_tiny_model
from tone_parakeet import RATE, SYMBOLS, speak, tone_model

SCRIPT = [4, "ab", 3, "c1", 10, "bé", "a", 12]


def heard(command, *arguments):
    status, out, err = command("transcribe", *arguments, "--format", "json")
    words = [(x["word"], x["start"], x["end"]) for x in json.loads(out)["words"]]
    warning = "" if words else f"transduct: {arguments[0]}: warning: no words were heard\n"
    assert (status, err) == (0, warning)
    return words


def test_words_and_times(command, talk):
    assert command("transcribe", "talk.wav") == (0, "ab bé'c a1. cab b\n", "")
    assert heard(command, "talk.wav") == heard(command, "talk.wav", "--beam", "4") == talk


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_a_random_model_gives_the_text_of_its_own_decoding(command, talk, kind):
    save_tiny_model("random", kind)
    model = getattr(transformers, f"ParakeetFor{kind}").from_pretrained("random")
    model.joint.head.weight.data *= 1000  # So that the tokens depend on the audio.
    model.joint.head.bias.data[: model.config.pad_token_id + 1] = -1e6
    if kind == "TDT":  # With a duration of 0 transformers would emit at one frame without limit.
        model.joint.head.bias.data[model.config.vocab_size] = -1e6
    model.save_pretrained("random")
    processor = transformers.AutoProcessor.from_pretrained("random")
    inputs = processor(soundfile.read("talk.wav")[0], sampling_rate=RATE)
    tokens = model.generate(**inputs, max_new_tokens=1000).sequences[0]
    wanted = processor.decode(tokens, skip_special_tokens=True).split()
    assert len(set("".join(wanted))) > 1
    assert [word for word, *_ in heard(command, "talk.wav", "--model", "random")] == wanted


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a b.flac", 8000, [1], "PCM_16"),
        ("é.FLAC", 44100, [1, 1], "PCM_24"),
        ("a.mp3", 48000, [1, 1], None),
        ("a.ogg", 22050, [1], None),
        ("opposite.wav", 16000, [1, -1], None),
        ("one side.aiff", 11025, [0, 1], None),
        ("six.wav", 96000, [1, -1, 0, 0.5, -0.5, 0], "FLOAT"),
        ("on the scale of integers.wav", 16000, [1e30], "FLOAT"),
        ("flac named.wav", 16000, [1], "PCM_16"),
    ],
)
def test_rates_channels_and_encodings(command, name, rate, channels, subtype):
    samples, words = speak(SCRIPT, rate)
    container = "FLAC" if name.startswith("flac") else None
    soundfile.write(name, np.outer(samples, channels), rate, subtype, format=container)
    assert heard(command, name) == words


@pytest.mark.parametrize("name", ["a.m4a", "a.mp4", "a.webm"])
def test_what_a_phone_records(command, name):
    codec, rate = ENCODINGS[name]
    samples, words = speak(SCRIPT, rate)
    write_media(name, codec, rate, samples, video_seconds=0 if name == "a.m4a" else 4)
    assert heard(command, name) == words


def test_one_huge_sample_costs_no_word(command):
    samples, words = speak(SCRIPT)
    samples[100] = 500
    soundfile.write("a.wav", samples, RATE, "FLOAT")
    assert heard(command, "a.wav") == words


@pytest.mark.parametrize("longest_gap", [0, 12])
def test_no_word_is_lost_or_doubled_at_a_seam(command, longest_gap):
    """With no gaps the seams fall inside words."""
    random = np.random.default_rng(0)
    script = []
    for word in random.choice(["abc", "bé1", "éa'1", "c'b.", "aé", "ba1c."], 330).tolist():
        script += [word, int(random.integers(longest_gap + 1))]
    samples, words = speak([*script, 1], 22050)
    assert words[-1][2] > 90
    soundfile.write("long.wav", samples, 22050)
    assert heard(command, "long.wav") == words


def test_long_silences_give_no_words_and_keep_the_times(command):
    samples, words = speak([700, "ab", 2000, "bc", 3, "a1", 900])
    soundfile.write("sparse.wav", samples, RATE)
    assert heard(command, "sparse.wav") == words


@pytest.mark.parametrize(("gain", "subtype"), [(0.05, "FLOAT"), (1e-9, "FLOAT"), (1e-4, "PCM_32")])
def test_faint_speech_is_not_silence(command, gain, subtype):
    samples, words = speak(SCRIPT)
    soundfile.write("faint.wav", gain * samples, RATE, subtype)
    assert heard(command, "faint.wav") == words


def test_late_punctuation_does_not_stretch_a_word(command):
    samples, words = speak([3, "ab", 12, ".", "ba", 12])
    soundfile.write("a.wav", samples, RATE)
    assert heard(command, "a.wav") == words == [("ab.", 0.24, 0.4), ("ba", 1.44, 1.6)]


@pytest.mark.parametrize("length", [16, 159, 161, 1279, 1281, 16000])
def test_short_or_silent_audio(command, length):
    """A random model would find words in anything that reached it."""
    save_tiny_model("random", "RNNT")
    random = np.random.default_rng(0)
    soundfile.write("zeros.wav", np.zeros(length), RATE)
    soundfile.write("dither.wav", random.integers(-1, 2, length, np.int16), RATE)
    soundfile.write("noise.wav", random.uniform(-1, 1, length), RATE)
    for name in ("zeros.wav", "dither.wav"):
        assert heard(command, name, "--model", "random") == []
    found = heard(command, "noise.wav", "--model", "random")
    assert all(0 <= start < end <= length / RATE for _, start, end in found)


@pytest.mark.parametrize(
    "text", ["bé'c1a\n", "\ufeff\r\n  be\u0301\u2019c1a \r\n\r\nabba", "b\u00adé'c1a\r\u200b\r"]
)
def test_a_hotword_changes_a_close_decision(command, tone_folder, text):
    """This model takes the tone of b for a, a little sooner than for b."""
    shutil.copytree(tone_folder, "unsure")
    model = tone_model()
    head, a, b = model.joint.head, SYMBOLS.index("▁a"), SYMBOLS.index("▁b")
    head.weight.data[a] = head.weight.data[b]
    head.bias.data[a] += 0.5
    model.save_pretrained("unsure")
    soundfile.write("a.wav", speak([4, "bé'c1a", 20])[0], RATE)
    Path("hot words.txt").write_bytes(text.encode())
    arguments = "transcribe", "a.wav", "--model", "unsure", "--beam", "2"
    assert command(*arguments) == (0, "aé'c1a\n", "")
    assert command(*arguments, "--hotwords", "hot words.txt") == (0, "bé'c1a\n", "")


def test_an_empty_list_of_hotwords_gives_a_warning(command, talk):
    Path("hot.txt").write_text("\n")
    warning = "transduct: hot.txt: warning: it has no hotwords\n"
    assert command("transcribe", "talk.wav", "--hotwords", "hot.txt") == (
        0,
        "ab bé'c a1. cab b\n",
        warning,
    )


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_joined_files_are_heard_whole(command, suffix):
    path = Path(f"a.{suffix}")
    soundfile.write(path, speak(SCRIPT)[0], RATE)
    path.write_bytes(3 * (path.read_bytes() + b"TAG" + bytes(125)))
    assert heard(command, str(path)) == speak(3 * SCRIPT)[1]


def test_a_file_that_is_cut_short_gives_its_words_a_message_and_a_status(command):
    samples, words = speak(2 * SCRIPT)
    soundfile.write("a.wav", samples, RATE)
    os.truncate("a.wav", 44 + len(samples))
    status, out, err = command("transcribe", "a.wav", "--format", "json")
    message = "it is cut short or damaged: the audio from 2.96 to 5.92 s is missing"
    assert (status, err) == (2, f"transduct: a.wav: warning: {message}\n")
    assert json.loads(out)["damage"] == [message]
    assert [(x["word"], x["start"], x["end"]) for x in json.loads(out)["words"]] == words[:4]


def test_a_tokenizer_that_lacks_the_models_tokens_gives_a_warning(command, talk, tone_folder):
    shutil.copytree(tone_folder, "mixed")
    few = Tokenizer(models.BPE({"<unk>": 0, "<pad>": 1, "a": 2}, []))
    transformers.ParakeetTokenizer(tokenizer_object=few).save_pretrained("mixed")
    status, out, err = command("transcribe", "talk.wav", "--model", "mixed")
    assert (status, err.count("\n")) == (0, 1)
    assert "\ufffd" in out
    assert err.startswith("transduct: talk.wav: warning: the model heard characters that it has no")
