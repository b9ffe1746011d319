"""The examples that train a small model, on a manifest of tones."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import align
import train
import train_pruned
import train_tdt
from toy.data import normalise

WORDS = ["ab", "ba c", "Cab!", "b", "ac", "c, b", "bac", "a"]


@pytest.fixture(autouse=True)
def one_thread():
    """Steps this small only lose by a second thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    lines = []
    for index, word in enumerate(WORDS):
        rate, name = (8000, f"{index}.wav") if index % 2 else (16000, f"{index}.flac")
        time = np.arange(rate // 5) / rate
        tones = [np.sin(2000 * (1 + "abc".find(c)) * time) / 2 for c in word.lower()]
        soundfile.write(tmp_path / name, np.concatenate(tones), rate)
        lines.append(json.dumps({"audio_filepath": name, "text": word}))

    def run(*flags, extra_line="", script=train):
        (tmp_path / "m.jsonl").write_text("\r\n\r\n".join([*lines, extra_line]), "utf-8-sig")
        paths = ["--manifest", str(tmp_path / "m.jsonl"), "--plot", str(tmp_path / "loss.png")]
        monkeypatch.setattr(sys, "argv", [script.__name__, *paths, *flags])
        script.main()
        return capsys.readouterr().out

    return run


def losses_in(output):
    return [float(x) for x in re.findall(r"step \d+  loss (\S+)", output)]


@pytest.mark.parametrize("script", [train, train_tdt, train_pruned])
def test_learns_and_draws(run, tmp_path, script):
    output = run("--epochs", "45", script=script)
    assert float(re.search(r"training character error: ([\d.]+)%", output)[1]) < 35
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_first_steps_follow_torchaudio(run, monkeypatch):
    from torchaudio.functional import rnnt_loss

    def by_torchaudio(model, batch):
        encoded, frames = model.encode(batch)
        logits = model.join(encoded[:, :, None], model.predict(batch.targets)[:, None])
        return rnnt_loss(logits, batch.targets, frames, batch.target_lengths, 0, reduction="sum")

    ours = losses_in(run("--steps", "8"))
    monkeypatch.setattr(train.FusedTransducer, "forward", by_torchaudio)
    assert len(ours) == 8
    assert ours == pytest.approx(losses_in(run("--steps", "8")), rel=1e-3)


def test_steps_under_fsdp_on_two_ranks_follow_one_process(run, tmp_path):
    alone = losses_in(run("--steps", "6"))
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    script = Path(train.__file__).with_name("train_fsdp.py")
    job = subprocess.run(
        [sys.executable, *launcher.split(), script, "--manifest", "m.jsonl", "--steps", "6"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert job.returncode == 0, job.stderr
    assert losses_in(job.stdout) == pytest.approx(alone, rel=1e-4)
    assert job.stdout.count("training character error") == 1


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Cafe\u0301, CAF\u00c9!", "caf\u00e9 caf\u00e9"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("สวัสดี", "สวัสดี"),
        ("क्\u200dष", "क्\u200dष"),  # The joiner chooses the letters' shape.
        ("It's\t5 $.", "it's 5 $"),
    ],
)
def test_text_keeps_its_marks_in_one_form(text, wanted):
    assert normalise(text) == wanted


@pytest.mark.parametrize("kind", [train.FusedTransducer, train_tdt.TdtTransducer])
@torch.no_grad()
def test_the_decoder_has_the_models_probabilities(kind):
    torch.manual_seed(0)
    model = kind(7)
    encoded = torch.randn(12, model.output.in_features)
    ((found,),) = model.decoder().decode(encoded[None])
    predicted = model.predict(torch.tensor([found.tokens]))[0, :-1]
    best = model.join(encoded[found.frames], predicted)[:, :7].softmax(1).max(1)
    assert found.tokens and found.tokens == best.indices.tolist()
    assert found.confidences == pytest.approx(best.values.tolist(), abs=1e-5)


def test_align_prints_word_times_and_draws(run, tmp_path):
    output = run("--epochs", "30", "--recording", "1.wav", script=align)
    starts, ends, words = zip(
        *re.findall(r"^ +([\d.]+) +([\d.]+)  (\w+)$", output, re.M), strict=True
    )
    starts, ends = np.array([starts, ends], float)
    assert words == ("ba", "c") and 0 <= starts[0] <= starts[1]
    assert (starts < ends).all() and ends[0] <= ends[1] <= 0.84
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_word_times_span_their_characters_frames():
    alignment = align.Alignment([1, 3, 3, 7], 0.0, None)
    words, starts, ends = zip(*align.word_times("ba c", alignment), strict=True)
    assert words == ("ba", "c")
    assert [*starts, *ends] == pytest.approx([0.06, 0.42, 0.24, 0.48])


def test_unknown_recording_is_named(run, capsys):
    with pytest.raises(SystemExit):
        run("--recording", "9.wav", script=align)
    assert "--recording 9.wav is not in the speech" in capsys.readouterr().err


def test_bad_manifest_line_is_named(run, capsys):
    with pytest.raises(SystemExit):
        run(extra_line='{"text": "a"}')
    assert re.search("line 17: .*audio_filepath", capsys.readouterr().err)
