"""What `transcribe` and `align` refuse: in one line, early, and with no file touched."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def check_refusal(command, line, message):
    before = contents()
    status, out, err = command(*shlex.split(line))
    assert (status, out) == (2, "")
    assert err.startswith("transduct: ")
    assert err.count("\n") == 1
    assert message in err
    assert contents() == before


@pytest.fixture
def files(talk):
    Path("folder").mkdir()
    Path("bare").mkdir()
    Path("nothing.mp3").touch()
    shutil.copy("talk.wav", "folder/talk.wav")
    shutil.copy("talk.wav", "other.wav")
    Path("link.txt").symlink_to("talk.txt")
    Path("loop.txt").symlink_to("loop.txt")
    os.link("talk.txt", "same.txt")
    os.mkfifo("pipe.wav")
    for name in ("text.wav", "text.mp3", "headless.raw", "earlier.json"):
        Path(name).write_text(100 * "not audio")
    Path("blank.txt").write_bytes("\ufeff \r\n\t\n".encode())
    Path("latin.txt").write_bytes("a\nbé".encode("latin-1"))
    Path("utf16.txt").write_bytes("ab".encode("utf-16"))
    Path("no mark.txt").write_bytes("ab".encode("utf-16-le"))
    Path("foreign.txt").write_bytes("\u4f60\u597d ...".encode())
    soundfile.write("empty.wav", [], 8000)
    soundfile.write("click.wav", np.ones(16), 8000)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("transcribe none.wav -o earlier.json", "none.wav: No such file"),
        ("transcribe bare", "the folder bare has no recording"),
        ("align folder talk.txt", "talk.txt must be a folder too"),
        ("transcribe talk.wav --script klingon", "klingon"),
        ("transcribe pipe.wav", "audio must be a file"),
        ("transcribe text.wav -o earlier.json", "text.wav can't be read as audio"),
        ("transcribe text.mp3", "text.mp3 can't be read as audio: it is not in a known format"),
        ("transcribe headless.raw", "headless.raw can't be read as audio"),
        ("transcribe nothing.mp3", "nothing.mp3 can't be read as audio: it is empty"),
        ("transcribe empty.wav -o new/", "empty.wav has no samples"),
        ("transcribe talk.wav --hotwords none.txt", "none.txt: No such file"),
        ("transcribe talk.wav --hotwords latin.txt", "latin.txt, line 2, is not UTF-8"),
        ("transcribe talk.wav --model ./none", "./none is neither a folder nor a name"),
        ("transcribe talk.wav --model folder", "it has no config.json"),
        ("transcribe talk.wav -o talk.wav --format text", "overwrite the input talk.wav"),
        ("transcribe talk.wav --hotwords talk.txt -o .", "overwrite the input talk.txt"),
        ("transcribe talk.wav -o a.doc", "give --format"),
        ("transcribe talk.wav -o none/a.txt", "there is no folder"),
        ("transcribe talk.wav -o talk.txt/", "there is no folder"),
        ("transcribe talk.wav -o loop.txt", "a loop of links"),
        ("transcribe talk.wav --plot a.gif", "end in .png, .svg, .pdf"),
        ("transcribe talk.wav --plot a.png -o a.png --format srt", "would both be a.png"),
        ("transcribe talk.wav other.wav --format srt", "give -o FOLDER"),
        ("transcribe talk.wav other.wav -o a.json", "2 recordings need a folder"),
        ("transcribe talk.wav other.wav --plot a.png", "2 recordings need a folder"),
        ("transcribe talk.wav folder/talk.wav -o out", "would both be out/talk.txt"),
        ("transcribe talk.wav folder/talk.wav --format ctm", "would both be named talk"),
        ("align talk.wav", "the number of files is odd"),
        ("align talk.wav other.wav talk.txt same.txt", "talk.txt stands where a recording should"),
        ("align talk.wav none.txt", "none.txt: No such file"),
        ("align talk.wav folder", "folder: Is a directory"),
        ("align talk.wav blank.txt -o earlier.json", "blank.txt is empty"),
        ("align talk.wav utf16.txt", "save it as UTF-8"),
        ("align talk.wav 'no mark.txt'", "save it as UTF-8"),
        ("align click.wav talk.txt", "click.wav is too short"),
        ("align talk.wav talk.txt -o link.txt", "overwrite the input talk.txt"),
        ("align talk.wav talk.txt -o same.txt", "overwrite the input talk.txt"),
    ],
)
def test_before_the_model_is_imported(command, files, monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "transduct.speech._model", None)
    check_refusal(command, line, message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("align talk.wav foreign.txt", "foreign.txt has no word that the model can spell"),
        ("transcribe talk.wav --hotwords foreign.txt", "foreign.txt: the tokenizer can't spell"),
        ("transcribe talk.wav --dtype abacus", "abacus"),
        ("transcribe talk.wav --device abacus", "--device abacus can't be used"),
        ("transcribe talk.wav", "the model weightless can't be loaded"),
    ],
)
def test_before_the_weights_are_read(command, files, tone_folder, line, message):
    shutil.copytree(tone_folder, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    check_refusal(command, f"{line} --model weightless", message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "not a valid JSON file"),
        ("config.json", b'{"model_type": "parakeet_ctc"}', "it is a parakeet_ctc, not a"),
        ("tokenizer.json", b"{}", "can't be loaded"),
        ("model.safetensors", b"damaged", "can't be loaded"),
        ("model.safetensors", safetensors.torch.save({}), "its weights lack decoder."),
    ],
)
def test_a_damaged_model(command, talk, tone_folder, name, content, message):
    shutil.copytree(tone_folder, "damaged")
    Path("damaged", name).write_bytes(content)
    check_refusal(command, "transcribe talk.wav --model damaged", message)


def test_a_cause_that_takes_several_lines_is_given_whole(command, talk, tone_folder):
    shutil.copytree(tone_folder, "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    check_refusal(command, "transcribe talk.wav --model bare", "serialization file")


@pytest.mark.parametrize("library", ["av", "transformers", "matplotlib"])
def test_a_missing_library(command, talk, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    message = f"needs {library}: pip install 'transduct[speech]'"
    check_refusal(command, "transcribe talk.wav --plot a.png", message)
