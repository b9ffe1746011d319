"""Reading NeMo's manifests."""

import json
import math
import os
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import soundfile

from transduct.speech import read_manifest

GOOD = '{"audio_filepath": "a.wav", "text": "Привет", "offset": 0.25, "duration": 0.5}'


@pytest.fixture
def path(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(8000, 0.1), 8000)
    return tmp_path / "m.jsonl"


def with_fields(**fields):
    return json.dumps(json.loads(GOOD) | fields)


@pytest.mark.parametrize(
    "content",
    [
        f"{GOOD}\n{GOOD}",
        f"\ufeff{GOOD}\r\n\r\n  \r\n\ufeff {GOOD} \r\n",
        f"{GOOD}\n".replace("text", "Text").replace("offset", "OFFSET ") * 2,
        f"{GOOD}\n".replace("filepath", "filename") * 2,
    ],
)
def test_ways_to_save_one_manifest(path, content):
    path.write_bytes(content.encode())
    manifest = pickle.loads(pickle.dumps(read_manifest(path)))
    expected = str(path.with_name("a.wav")), "Привет", 0.25, 0.5, None
    assert [line[1:6] for line in manifest] == [expected] * 2
    assert list(manifest) == [manifest[0], manifest[-1]] == manifest[:]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"[{GOOD}]", "JSON array"),
        ("# Training data", "comment"),
        ("audio_filepath,text", "not a JSON object"),
        ("7", "not a JSON object"),
        ("{", "does not end on this line"),
        ("{'text': 'a'}", "not valid JSON at column 2"),
        (f"{GOOD},", "',' follows its JSON object"),
        (f"{GOOD}\r{GOOD}", "carriage return"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"text": "a"}', "'audio_filepath' is missing"),
        ('{"audio_filepath": "a.wav"}', "'text' is missing"),
        (with_fields(text=None), "text is null, but must be a string"),
        (with_fields(text="\ud800"), "surrogate"),
        (with_fields(audio_filepath=["a.wav"]), "must be a string"),
        (with_fields(audio_filepath="b.wav"), "there is no file .*b.wav"),
        (with_fields(audio_filepath="a\0.wav"), "there is no file"),
        (with_fields(audio_filepath="."), "is a folder"),
        (with_fields(offset=-1), "offset is -1, but"),
        (with_fields(offset=True), "offset is true, but"),
        (with_fields(duration="1,5"), 'duration is "1,5", but'),
        (with_fields(duration=math.nan), "duration is NaN, but"),
        (with_fields(duration=math.inf), "duration is Infinity, but"),
        (with_fields(offset=1.5), "offset 1.5 is past the end of .*a.wav, which lasts 1.000 s"),
    ],
    ids=lambda text: text[:40],
)
def test_an_error_has_the_file_the_line_and_the_cause(path, line, cause):
    path.write_text(f"{GOOD}\n\n{line}\n{GOOD}\n", encoding="utf-8")
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}, line 3: .*{cause}"):
        read_manifest(path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1251"])
def test_other_encodings_are_refused(path, encoding):
    path.write_text(GOOD, encoding=encoding)
    with pytest.raises(ValueError, match=r"line 1: .*as UTF-8"):
        read_manifest(path)


def test_a_manifest_without_lines_is_refused(path):
    path.write_text("\n")
    with pytest.raises(ValueError, match="has no lines"):
        read_manifest(path)


def test_audio_is_sought_beside_the_manifest_and_then_from_the_working_folder(path, monkeypatch):
    work = path.with_name("work")
    work.mkdir()
    for name in ("a.wav", "b.wav"):
        (work / name).touch()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(work))
    names = "a.wav", "b.wav", "~/a.wav"
    path.write_text("\n".join(with_fields(audio_filepath=x, offset=0) for x in names))
    manifest = read_manifest("../m.jsonl")
    monkeypatch.chdir("/")
    found = [os.path.realpath(line.audio) for line in manifest]
    assert found == [str(x) for x in (path.with_name("a.wav"), work / "b.wav", work / "a.wav")]


def test_durations_and_problems(path):
    lines = with_fields(problem="wrong"), with_fields(duration=0), with_fields(duration=None)
    path.write_text("\n".join(lines))
    found = [(x.duration, x.problem) for x in read_manifest(path)]
    assert found == [(0.5, "wrong"), (None, None), (None, None)]


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3"])
def test_the_offset_is_checked_in_every_file(path, suffix):
    soundfile.write(path.with_name(f"0{suffix}"), np.full(8000, 0.1), 8000)
    for i in range(1, 200):
        os.link(path.with_name(f"0{suffix}"), path.with_name(f"{i}{suffix}"))
    lines = [with_fields(audio_filepath=f"{i}{suffix}", offset=0.99) for i in range(200)]
    path.write_text("\n".join(lines))
    assert len(read_manifest(path)) == 200
    path.write_text("\n".join([*lines[:-1], lines[-1].replace("0.99", "1.01")]))
    with pytest.raises(ValueError, match=r"line 200: the offset 1\.01 is past the end"):
        read_manifest(path)


def test_a_manifest_that_grows_or_shrinks_while_it_is_read(path):
    line = with_fields(text="word " * 4000) + "\n"
    path.write_text(line * 5)
    lines = iter(read_manifest(path))
    next(lines)
    with path.open("a") as file:
        file.write(line)
    assert len(list(lines)) == 4
    lines = iter(read_manifest(path))
    next(lines)
    os.truncate(path, 3 * len(line))
    with pytest.raises(ValueError, match="changed while it was in use"):
        list(lines)


def test_a_pipe_can_be_read_again(path):
    reader, writer = os.pipe()
    os.write(writer, with_fields(audio_filepath=str(path.with_name("a.wav"))).encode())
    os.close(writer)
    manifest = read_manifest(f"/dev/fd/{reader}")
    os.close(reader)
    assert [line.text for line in manifest] == [manifest[0].text] == ["Привет"]


def test_a_manifest_that_changes_is_refused(path):
    path.write_text(GOOD, encoding="utf-8")
    manifest = read_manifest(path)
    path.write_text(with_fields(text="other"))
    with pytest.raises(ValueError, match="changed while it was in use"):
        manifest[0]


def test_lines_are_not_held_in_memory(path):
    path.write_text(f"{with_fields(text='word ' * 200, offset=0)}\n" * 5000)
    tracemalloc.start()
    manifest = read_manifest(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(manifest)
