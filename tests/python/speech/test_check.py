"""`check`, as a call and as a command, on the tone model."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tone_parakeet import RATE, save_tone_model, speak, tone_model
from transduct import speech
from transduct._cli.main import main

SCRIPT = [4, "ab", 2, "bé'c", 2, "a1", 3, "cab", 2, "bca", 4]
TEXT = "ab bé'c a1 cab bca"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tone_model(folder)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield str(folder)
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    soundfile.write("data/a.wav", speak(SCRIPT)[0], RATE)


def write_manifest(*lines):
    full = [{"audio_filepath": "a.wav", "text": TEXT} | line for line in lines]
    Path("data/m.jsonl").write_text("".join(json.dumps(x) + "\n" for x in full))
    return full


def read(path):
    return [json.loads(x) for x in Path(path).read_text(encoding="utf-8").splitlines()]


def test_the_same_words_are_no_problem(model):
    texts = [
        TEXT,
        "AB, “BÉ\u2019C” A1… CAB — BCA!",
        "ab bé'c a one cab bca",
        "ab be'c a1 c ab bca",
        "ab bé'c a1 cabж bca",  # finetune would add a token.
        "ab bé'c a1 жук bca",
    ]
    write_manifest(*({"text": text} for text in texts))
    lines = speech.check("data/m.jsonl", model=model).lines
    assert [(x["hypothesis"], x["problem"]) for x in lines] == [(TEXT, None)] * len(texts)
    assert lines[0]["score"] == 1


def test_each_kind_of_error_is_told_with_its_place(model):
    cases = [
        ({"text": "ab bé'c a1 bca"}, "the text lacks 'cab', which is said at 1.5 s"),
        ({"text": "ab bé'c"}, "the text lacks 'a1 cab bca', which is said at 1.1 s"),
        ({"text": "ab bé'c a1 béé bca"}, "the text has 'béé' where 'cab' is said, at 1.5 s"),
        ({"text": "ab acca bé'c a1 cab bca"}, "the text has 'acca', which is not said at 0.5 s"),
        ({"duration": 1.4}, "the speech ends at 1.3 s, before the text's 'cab bca'"),
        ({"text": "a1 bca", "offset": 0.96}, "the text lacks 'cab', which is said at 1.5 s"),
        ({"text": "écc baa éa"}, "the text has 'écc baa éa' where"),
        ({"text": "ab be'c cab bca"}, "the text lacks 'a1', which is said at 1.1 s"),
        ({"text": "ж"}, "the text has 'ж' where"),
        ({"text": f"{TEXT} жук"}, "the speech ends at 2.2 s, before the text's 'жук'"),
        ({"text": "cc " * 3000}, "the text has 'cc cc"),
    ]
    write_manifest(*(fields for fields, _ in cases))
    report = speech.check("data/m.jsonl", model=model)
    for line, (_, problem) in zip(report.lines, cases, strict=True):
        assert line["problem"].startswith(problem)
        assert len(line["problem"]) < 300
        assert 0 <= line["score"] < 0.5
    assert report.problems == report.count == len(cases)


def test_a_decimal_point_counts(model):
    soundfile.write("data/a.wav", speak([4, "ab", 2, "1.1", 2, "cab", 4])[0], RATE)
    write_manifest({"text": "ab 1,1 cab"}, {"text": "ab 11 cab"})
    right, wrong = speech.check("data/m.jsonl", model=model).lines
    assert right["problem"] is None
    assert "'11' where '1.1' is said" in wrong["problem"]


def test_a_bad_line_costs_only_itself(model):
    Path("data/junk.wav").write_text("This is no audio.")
    Path("data/half.wav").write_bytes(Path("data/a.wav").read_bytes()[:40_000])
    soundfile.write("data/long.wav", np.zeros(700 * 1000), 1000)
    soundfile.write("data/silent.wav", np.zeros(RATE), RATE)
    cases = [
        ({"audio_filepath": "junk.wav"}, "junk.wav"),
        ({"audio_filepath": "half.wav"}, "damaged"),
        ({"audio_filepath": "long.wav"}, "cut it with segment"),
        ({"audio_filepath": "silent.wav"}, "not said"),
        ({"duration": 0.002}, "not said"),
        ({"text": " "}, "no words"),
    ]
    write_manifest(*(x for fields, _ in cases for x in (fields, {})))
    lines = speech.check("data/m.jsonl", model=model).lines
    assert [line["problem"] for line in lines[1::2]] == [None] * len(cases)
    for line, (_, cause) in zip(lines[::2], cases, strict=True):
        assert cause in line["problem"]


def test_a_long_line_is_checked_throughout(model):
    soundfile.write("data/a.wav", speak(SCRIPT * 30)[0], RATE)
    write_manifest({"text": f"{TEXT} " * 30}, {"text": f"{TEXT} " * 29 + "ab bé'c a1 bca"})
    right, wrong = speech.check("data/m.jsonl", model=model).lines
    assert right["problem"] is None
    assert wrong["problem"] == "the text lacks 'cab', which is said at 75.8 s"


def test_the_command_keeps_fields_and_prints_the_word_error(model, capfd):
    given = write_manifest(
        {"speaker": {"name": "Zoë\u2028", "id": [1, 2.5]}, "problem": "mended since"},
        {"text": "ab bé'c cab bca"},
    )
    assert main(["check", "data/m.jsonl", "-o", "data/out.jsonl", "--model", model]) == 0
    assert capfd.readouterr() == ("", "transduct: word error 11.11 %; 2 lines, 1 with a problem\n")
    first, second = read("data/out.jsonl")
    assert first == given[0] | {"hypothesis": TEXT, "score": 1, "problem": None}
    assert list(second) == ["audio_filepath", "text", "hypothesis", "score", "problem"]


def test_the_word_error_names_the_lines_that_it_leaves_out(model, capfd):
    Path("data/junk.wav").write_text("This is no audio.")
    write_manifest({"text": "ab bé'c a1 cab"}, {"audio_filepath": "junk.wav"})
    assert main(["check", "data/m.jsonl", "--model", model]) == 0
    assert "word error 25.00 %, without 1 line whose audio" in capfd.readouterr().err


def test_its_own_output_comes_back_the_same(model):
    write_manifest({"id": 2**70}, {"text": "ab cab"})
    speech.check("data/m.jsonl", "once.jsonl", model=model)
    speech.check("once.jsonl", "data/twice.jsonl", model=model)
    assert Path("data/twice.jsonl").read_bytes() == Path("once.jsonl").read_bytes()


def test_a_model_with_added_tokens(model):
    network, processor = tone_model(), speech.Processor(model)
    speech.add_tokens(network, processor, ["ж", "<hash>"])
    network.save_pretrained("tuned")
    processor.save_pretrained("tuned")
    write_manifest({}, {"text": "ab bé'c a1 жжж bca"}, {"text": "ab bé'c a1 cab <hash> <hash> bca"})
    right, *wrong = speech.check("data/m.jsonl", model="tuned").lines
    assert (right["hypothesis"], right["problem"]) == (TEXT, None)
    assert "'жжж' where 'cab' is said" in wrong[0]["problem"]
    assert "hash" in wrong[1]["problem"]


def test_paths_lead_to_the_audio_from_any_output(model, capfd):
    write_manifest({})
    assert speech.check("data/m.jsonl", "out.jsonl", model=model).lines is None
    assert main(["check", "data/m.jsonl", "--model", model]) == 0
    for line in (*read("out.jsonl"), json.loads(capfd.readouterr().out)):
        assert line["audio_filepath"] == os.path.abspath("data/a.wav")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("data/m.jsonl", "would overwrite the input"),
        ("link", "would overwrite the input"),
        ("data/a.wav", "would overwrite the input"),
        ("data", "not a folder"),
        ("nowhere/out.jsonl", "can't be written"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_loads(output, message, capfd):
    write_manifest({})
    os.symlink("data/m.jsonl", "link")
    before = {x: x.read_bytes() for x in Path("data").iterdir()}
    assert main(["check", "data/m.jsonl", "-o", output, "--model", "no/model"]) == 2
    assert message in capfd.readouterr().err
    assert {x: x.read_bytes() for x in Path("data").iterdir()} == before


def test_a_failure_leaves_the_earlier_output(capfd):
    write_manifest({}, {"offset": "1"})
    Path("out.jsonl").write_text("earlier")
    arguments = ["check", "data/m.jsonl", "-o", "out.jsonl", "--model", "no/model"]
    assert main(arguments) == 2
    assert "data/m.jsonl, line 2: offset" in capfd.readouterr().err
    write_manifest({})
    assert main(arguments) == 2
    assert "no/model" in capfd.readouterr().err
    assert Path("out.jsonl").read_text() == "earlier"
    assert sorted(os.listdir()) == ["data", "out.jsonl"]
