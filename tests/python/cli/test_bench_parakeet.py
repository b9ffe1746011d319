"""`transduct bench parakeet8`, with a tiny random model and two tones in place of the real ones."""

import gzip
import json
import shutil
import sys

import numpy as np
import pytest
import soundfile

from tiny_parakeet import BLANK, save_tiny_model, tiny_model
from transduct._cli.bench import parakeet
from transduct._cli.bench.measure import Contender, Host, measure
from transduct._cli.bench.workloads import PARAKEET8
from transduct._cli.main import main

COMMAND = ["bench", "parakeet8", "--repeats", "1", "--json"]


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "model")
    for name, seconds in (("long", 2), ("short", 1)):
        soundfile.write(tmp_path / f"{name}.wav", np.sin(np.arange(8000 * seconds) ** 1.2), 8000)
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"long: a tone\nshort: beep\n"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(parakeet, "MODEL", str(tmp_path / "model"))
    monkeypatch.setattr(parakeet, "PROMPTS", ("long", "short"))
    monkeypatch.setattr(parakeet, "PROMPT_AUDIO", tmp_path)
    monkeypatch.setattr(parakeet, "PROMPT_TEXT", tmp_path / "text.gz")


def rows_of(output):
    (workload,) = json.loads(output)["workloads"]
    return {row["name"]: row for row in workload["results"]}


def test_it_is_encoded_once_and_checked(tmp_path, capsys, monkeypatch):
    parakeet.cache_file().parent.mkdir(parents=True)
    parakeet.cache_file().write_text("damaged")
    assert main(COMMAND) == 0
    rows = rows_of(capsys.readouterr().out)
    for name in ("transduct, fused", "joiner + transduct"):
        assert 0 < rows[name]["gradient_error"] < 2e-5

    shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr(Host, "capacity", lambda self: 1000)
    assert main(COMMAND) == 0
    output = capsys.readouterr()
    assert "joiner + transduct" not in rows_of(output.out)
    assert "joiner + transduct is left out" in output.err


@pytest.mark.parametrize("missing", ["library", "speech", "model"])
def test_a_missing_source_is_named_in_one_line(tmp_path, capsys, monkeypatch, missing):
    if missing == "library":
        monkeypatch.setitem(sys.modules, "av", None)
    elif missing == "speech":
        (tmp_path / "text.gz").unlink()
    else:
        shutil.rmtree(tmp_path / "model")
    capsys.readouterr()
    assert main(COMMAND) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert {"library": "[speech]", "speech": "apt-get", "model": "the model"}[missing] in line


def test_decoding(tmp_path, capsys):
    model = tiny_model()
    model.joint.head.bias.data[BLANK + 1] = -100  # transformers sets no limit to durations of 0.
    model.save_pretrained(tmp_path / "model")
    assert main(["bench", "--decode", "--repeats", "1", "--json"]) == 0
    reports = json.loads(capsys.readouterr().out)["workloads"]
    assert [(x["utterances"], x["as_transformers"]) for x in reports] == [(1, 1), (2, 2)]
    assert main(["bench", "--decode", "--repeats", "1", "--no-peers", "--dtype", "bfloat16"]) == 0
    output = capsys.readouterr().out
    assert "transduct, beam 4" in output and "transformers" not in output


@pytest.mark.parametrize("flags", ["libri8", "--joiner", "--dtype float16", "--device cuda"])
def test_what_decoding_cannot_do_is_named(capsys, flags):
    assert main(["bench", "--decode", *flags.split()]) == 2
    assert "--decode" in capsys.readouterr().err


def test_the_published_size():
    assert PARAKEET8.cells == 261_697


def test_a_partial_yardstick_is_scaled(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks))
    (result,) = measure([Contender("part", lambda: None, scale=16)], 1, Host())
    assert result.median == 16
