"""examples/train.py and align.py, on a manifest of tones."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import align
import train
from speech_data import normalise
from speech_decoding import decoder_of
from speech_model import Transducer
from speech_recipe import Recipe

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


def step_losses(run, flags, steps):
    with mock.patch.object(train, "save_curve"):  # Drawing takes longer than the steps.
        output = run("--steps", str(steps), *flags.split())
    return losses_in(output)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--hat --topology constrained --fastemit 0.01",
        "--durations 0 1 2 3 --sigma 0.05",
        "--big-blanks 2 4 --sigma 0.05",
        "--loss pruned --topology modified --delay-penalty 0.01",
    ],
)
def test_learns_and_draws(run, tmp_path, flags):
    output = run("--epochs", "45", *flags.split())
    assert float(re.search(r"training character error: ([\d.]+)%", output)[1]) < 35
    assert 0 <= float(re.search(r"mean emission time: ([\d.]+) s", output)[1]) < 0.8
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_first_steps_follow_torchaudio(run):
    theirs = step_losses(run, "--loss torchaudio", 8)
    assert len(theirs) == 8
    for flags in ("", "--loss transduct"):
        assert step_losses(run, flags, 8) == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--fastemit 0.5 --delay-penalty 0.5 --topology modified --hat --epochs 4",
        "--fastemit 0.5 --durations 1 2 --sigma 0.1 --delay-penalty 0.5 --delay-ramp 3",
    ],
)
def test_variants_are_the_same_fused_and_unfused(run, flags):
    fused = step_losses(run, flags, 4)
    assert len(fused) == 4
    assert fused == pytest.approx(step_losses(run, f"{flags} --loss transduct", 4), rel=1e-3)


SCHEDULED = "--delay-penalty 0.2 --delay-ramp 12"


def test_checkpointed_and_compiled_steps_follow_eager(run):
    eager = step_losses(run, SCHEDULED, 12)
    assert len(eager) == 12 and eager != pytest.approx(step_losses(run, "", 12), rel=1e-3)
    assert step_losses(run, f"{SCHEDULED} --checkpoint", 12) == eager
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        compiled = step_losses(run, f"{SCHEDULED} --compile aot_eager", 12)
    assert compiled == pytest.approx(eager, rel=1e-4)


def test_steps_under_fsdp_on_two_ranks_follow_one_process(run, tmp_path):
    eager = step_losses(run, SCHEDULED, 6)
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = f"--manifest m.jsonl --steps 6 {SCHEDULED} --fsdp --checkpoint"
    job = subprocess.run(
        [sys.executable, *launcher.split(), train.__file__, *flags.split()],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert job.returncode == 0, job.stderr
    assert losses_in(job.stdout) == pytest.approx(eager, rel=1e-4)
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


def test_text_that_cannot_fit_is_left_out(run):
    line = json.dumps({"audio_filepath": "3.wav", "text": "abc" * 5})
    output = run("--steps", "2", "--topology", "modified", extra_line=line)
    assert "left out: 1 of a batch" in output and re.search(r"step 2  loss \d", output)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"topology": "constrained"},
        {"loss": "transduct", "big_blanks": [2, 4]},
        {"durations": [0, 1, 3]},
    ],
)
@torch.no_grad()
def test_the_decoder_has_the_models_probabilities(options):
    torch.manual_seed(0)
    model = Transducer(7, Recipe(**options), width=8, joint=8)
    encoded = torch.randn(12, 8)
    ((found,),) = decoder_of(model).decode(encoded[None])
    predicted = model.predict(torch.tensor([found.tokens]))[0, :-1]
    best = model.join(encoded[found.frames], predicted)[:, :7].softmax(1).max(1)
    assert found.tokens and found.tokens == best.indices.tolist()
    assert found.confidences == pytest.approx(best.values.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss torchaudio --hat", "--hat can't combine with --loss torchaudio"),
        ("--loss pruned --fastemit 0.1", "--fastemit can't combine with --loss pruned"),
        ("--loss fused --big-blanks 2", "--big-blanks can't combine with --loss fused"),
        ("--durations 0 1 --big-blanks 2", "--durations can't combine with --big-blanks"),
        ("--durations 0 1 --topology modified", "--topology can't combine with --durations"),
        ("--sigma 0.05", "--sigma needs --durations or --big-blanks"),
        ("--durations 1 1", "--durations takes up to 32 different numbers"),
        ("--durations 0", "--durations needs one above 0"),
        ("--fsdp", "--fsdp and torchrun go together"),
        ("--delay-ramp 5", "needs --delay-penalty"),
        ("--fastemit nan", "--fastemit must be finite"),
    ],
)
def test_flags_that_cannot_work_are_named(run, capsys, flags, message):
    with pytest.raises(SystemExit):
        run(*flags.split())
    assert message in capsys.readouterr().err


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
    alignment = align.Alignment([1, 3, 3, 7], 0.0, None, frame_seconds=0.5)
    assert align.word_times("ba c", alignment) == [("ba", 0.5, 2.0), ("c", 3.5, 4.0)]


def test_unknown_recording_is_named(run, capsys):
    with pytest.raises(SystemExit):
        run("--recording", "9.wav", script=align)
    assert "--recording 9.wav is not in the speech" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"}', "'audio_filepath' is missing"),
        ('{"audio_filepath": "1.wav", "text": null}', "text is null, but must be a string"),
    ],
)
def test_bad_manifest_line_is_named(run, capsys, line, message):
    with pytest.raises(SystemExit):
        run(extra_line=line)
    assert f"line 17: {message}" in capsys.readouterr().err
