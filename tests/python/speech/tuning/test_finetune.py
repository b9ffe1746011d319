"""What `finetune` learns, and what it saves."""

import functools
import logging
import os
import random
import signal
from pathlib import Path

import accelerate
import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file

from tiny_transducers import PIECES, RUSSIAN, save_transducer
from tone_lessons import YO, read_lines, say, write_lessons
from tone_parakeet import RATE
from transduct._cli.main import main
from transduct.speech import Recognizer
from transduct.speech._model import SpeechModel, load_network
from transduct.speech._tuning.evaluation import Evaluator, Score, encode


@pytest.fixture
def saving_the_last_step(monkeypatch):
    """Random weights learn too little to lower the word error, so each score is made better.

    The list gets a held-out recording and its logits at each evaluation.
    """
    seen, evaluate = [], Evaluator.__call__

    def score(self, network):
        found, line = evaluate(self, network), self.lines[0]
        frames = encode(network, self.collator.audio_inputs([line]), self.dtype)
        seen.append(
            (line.audio, logits_of(network, frames.pooler_output[frames.attention_mask > 0]))
        )
        return found._replace(word_error=100 - len(seen))

    monkeypatch.setattr(Evaluator, "__call__", score)
    return seen


def logits_of(network, frames):
    """Every weight after the encoder has a part in them."""
    predicted = network.decoder(torch.tensor([[3, 4]]))[0, -1]
    return network.joint.head(torch.as_tensor(frames) + predicted).detach()


def changed_weights(start, tuned):
    before, after = (load_file(Path(x, "model.safetensors")) for x in (start, tuned))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_the_command_teaches_a_new_letter_digits_and_quotes(tune, shelf, capfd):
    write_lessons(Path(), write=lambda x: x.replace("c", YO).replace("1", "1\u2019"))
    manifest = Path("train.jsonl")
    for index, line in enumerate(read_lines(manifest)):
        say(f"train{index}.wav", line["text"].replace(YO, "c").replace("\u2019", "'").split())
    flags = ["--steps", "40", "--learning-rate", "0.05", "--model", str(shelf / "tone")]
    assert main(["finetune", "train.jsonl", "-o", "tuned", *flags]) == 0
    out, err = capfd.readouterr()
    assert out == ""
    assert f"added tokens for the characters that the model lacks: {YO}\n" in err
    assert "step 40 of 40: held-out word error 0.0%" in err
    assert "% before, 0.0% after" in err
    assert all(line.startswith("transduct: ") for line in err.splitlines())
    assert Path("tuned/finetune.png").read_bytes().startswith(b"\x89PNG")
    assert {x.stat().st_mode for x in Path("tuned").iterdir()} == {manifest.stat().st_mode}

    say("new.wav", ["bc", "1'", "ab", "ca"])
    expected = f"b{YO} 1' ab {YO}a"
    assert Recognizer("tuned").transcribe("new.wav").text == expected
    model = transformers.ParakeetForTDT.from_pretrained("tuned")
    processor = transformers.AutoProcessor.from_pretrained("tuned")
    inputs = processor(soundfile.read("new.wav")[0], sampling_rate=RATE)
    blank, durations = model.config.blank_token_id, [model.config.vocab_size + x for x in (0, 1)]
    settings = {"decoder_start_token_id": blank, "suppress_tokens": durations}
    tokens = model.generate(**inputs, **settings, max_new_tokens=60).sequences
    assert processor.batch_decode(tokens, skip_special_tokens=True) == [expected]


@pytest.mark.parametrize(
    ("family", "train"),
    [
        ("ParakeetTDT", "head"),
        ("ParakeetTDT", "lora"),
        ("ParakeetRNNT", "all"),
        ("Nemotron3_5Asr", "head"),
        ("Nemotron3_5Asr", "all"),
        ("NemotronAsrStreaming", "lora"),
    ],
)
def test_only_the_chosen_part_changes_and_is_saved_as_it_was_scored(
    tune, family, train, saving_the_last_step
):
    save_transducer("start", family)
    manifest = write_lessons(Path(), count=5, write=lambda x: x.replace("c", "d"))
    result = tune(manifest, model="start", train=train, steps=3, learning_rate=0.01)
    assert result.losses[3] < result.losses[1]
    (audio, scored), saved = saving_the_last_step[-1], SpeechModel("tuned", "cpu", "float32")
    (frames,) = saved.encode([soundfile.read(audio, dtype="float32")[0]])
    torch.testing.assert_close(logits_of(saved.network, frames), scored, atol=1e-3, rtol=1e-3)
    changed = changed_weights("start", "tuned")
    assert {"joint.head.weight", "decoder.embedding.weight", "encoder_projector.weight"} <= changed
    start = load_network("start")
    linear = {
        f"encoder.{name}.weight"
        for name, x in start.encoder.named_modules()
        if isinstance(x, torch.nn.Linear)
    }
    in_encoder = {x for x in changed if x.startswith(("encoder.", "prompt_projector."))}
    if train == "all":
        assert linear < in_encoder
        assert not any("running_" in x for x in changed)
    else:
        assert in_encoder == (linear if train == "lora" else set())
    start.save_pretrained("saved again")
    assert Path("tuned/config.json").read_text() == Path("saved again/config.json").read_text()


@pytest.mark.filterwarnings("ignore:.*no words were heard")
def test_other_scripts_keep_their_rows_and_unk_is_never_heard(tune, saving_the_last_step):
    save_transducer("start", "ParakeetTDT")
    start = load_network("start")
    start.joint.head.bias.data[PIECES.index("<unk>")] = 40
    start.save_pretrained("start")
    manifest = write_lessons(Path(), count=5, write=lambda x: x + " \u0436" * (len(x) > 12))
    tune(manifest, model="start", steps=3, learning_rate=0.01)
    before, after = start.joint.head, load_network("tuned").joint.head
    is_same = (before.weight == after.weight).all(1) & (before.bias == after.bias)
    same = {piece for piece, x in zip(PIECES, is_same, strict=False) if x}
    assert set(RUSSIAN) - same == {"\u0436"}
    assert same.isdisjoint("abcz1.")
    assert "\ufffd" not in Recognizer("tuned").transcribe("train0.wav").text


def test_no_layer_is_dropped(tune, shelf, saving_the_last_step):
    """With every layer dropped, as this configuration asks, none would be trained."""
    model = transformers.ParakeetForTDT.from_pretrained(shelf / "tiny")
    model.config.encoder_config.layerdrop = 1.0
    model.save_pretrained("start")
    transformers.AutoProcessor.from_pretrained(shelf / "tiny").save_pretrained("start")
    tune(model="start", train="all", steps=4, learning_rate=0.03)
    assert "encoder.layers.0.feed_forward1.linear1.weight" in changed_weights("start", "tuned")


def test_the_best_step_is_saved_and_not_the_last(tune, monkeypatch):
    """The saved projection is no longer centred, and must give the same frames."""
    scores, seen, probe = iter([0.5, 0.6, 0.2, 0.2, 0.3]), [], torch.eye(16)

    def logits(network):
        return network.joint.head(network.encoder_projector(probe)).detach()

    def score(_, network):
        seen.append(logits(network))
        return Score(next(scores), 0.0)

    monkeypatch.setattr(Evaluator, "__call__", score)
    result = tune(steps=4)
    assert (result.before, result.after, result.best_step) == (0.5, 0.2, 3)
    saved = logits(load_network("tuned"))
    assert [torch.allclose(saved, x, atol=1e-3) for x in seen] == [False] * 3 + [True, False]


@pytest.mark.parametrize("words", [49, 50])
def test_a_win_on_few_words_or_on_characters_alone_is_called_so(tune, monkeypatch, words):
    scores, said = iter([Score(0.2, 0.1), Score(0.2, 0.05)]), []
    monkeypatch.setattr(Evaluator, "__call__", lambda *_: next(scores))
    dev = write_lessons(Path(), "dev", 1, write=lambda _: words * "ab ")
    tune(dev=dev, steps=1, log=said.append)
    assert said[-2].endswith(f"20.0% after, on {words} words, with fewer wrong characters")
    assert ("held-out words are too few" in tune.warnings) == (words < 50)


def test_the_starting_model_is_saved_if_no_step_beats_it(tune, shelf):
    result = tune(dev=write_lessons(Path(), "dev", 4, seed=1, write=str))
    assert (result.best_step, result.before, result.after) == (0, 0, 0)
    assert result.word_errors[20] > 0
    assert "no step beat the starting model" in tune.warnings
    assert changed_weights(shelf / "tone", "tuned") == set()
    assert YO not in transformers.AutoTokenizer.from_pretrained("tuned").get_vocab()


def test_speech_to_keep_is_not_forgotten(tune):
    """The manifest has no "é", and writes the model's "c" as nothing."""
    Path("old/part").mkdir(parents=True)
    say("old/part/long.wav", 20 * ["é", "aé", "éb"])
    say("old/short.wav", ["bé"])
    Path("old/notes.txt").write_text("Not a recording.")
    said = []
    tune(keep="old", steps=40, log=said.append)
    assert "(0.5 minutes)" in said[0].partition("keeping")[2]
    say("new.wav", ["éb", "ca", "é"])
    assert Recognizer("tuned").transcribe("new.wav").text == f"éb {YO}a é"
    tune(output="forgetful", steps=40)
    assert "é" not in Recognizer("forgetful").transcribe("new.wav").text


def test_each_utterance_is_encoded_once_for_each_model_and_audio(tune, shelf, monkeypatch):
    encoded, encode = [], SpeechModel.encode
    monkeypatch.setattr(SpeechModel, "encode", lambda x, y: encoded.extend(y) or encode(x, y))
    manifest = write_lessons(Path(), count=8)

    def count(output, **options):
        encoded.clear()
        return tune(manifest, output, cache="cache", steps=1, **options).losses, len(encoded)

    losses, first = count("first")
    assert first == 8
    assert count("again") == (losses, 0)
    stored = next(Path("cache").rglob("*.safetensors"))
    stored.write_bytes(stored.read_bytes()[:-1])
    assert count("mended") == (pytest.approx(losses), 1)
    status = os.stat("train0.wav")
    soundfile.write("train0.wav", soundfile.read("train0.wav")[0][::-1], RATE)
    os.utime("train0.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count("other audio")[1] == 1
    assert count("other model", model=shelf / "tiny")[1] == 8


def test_frames_of_another_lookahead_are_not_reused(tune):
    save_transducer("start", "NemotronAsrStreaming")
    options = {"model": "start", "cache": "cache", "steps": 1}
    manifest = write_lessons(Path(), count=3)
    tune(manifest, "first", **options)
    processor = transformers.AutoProcessor.from_pretrained("start")
    processor.set_num_lookahead_tokens(processor.supported_num_lookahead_tokens[-1])
    processor.save_pretrained("start")
    tune(manifest, "second", **options)
    assert len([*Path("cache").rglob("*.safetensors")]) == 2 * 3


def test_the_precision_of_accelerate_launch_changes_nothing(tune, monkeypatch):
    plain = tune(output="plain", steps=2)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert tune(steps=2) == plain


def test_the_call_is_silent_and_changes_no_global_state(tune, shelf, capfd, request):
    """That includes the state of an `Accelerator` which the caller has made."""

    def state():
        seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        logs = logging.getLogger("transformers").level, logging.root.manager.disable
        handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
        modes = torch.get_num_threads(), torch.is_grad_enabled()
        return seeds, logs, handlers, modes, dict(os.environ), accelerator.mixed_precision

    forget = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    forget()  # Other tests may have run a Trainer.
    request.addfinalizer(forget)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    before = state()
    capfd.readouterr()
    tune(model=shelf / "tiny", train="lora", steps=2)
    assert state() == before
    assert capfd.readouterr() == ("", "")
