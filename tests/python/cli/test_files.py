"""Where the results of `transcribe` and `align` go, and what a failure leaves behind."""

import json
import os
import shutil
import stat
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import pytest
import soundfile

from tone_parakeet import RATE, speak
from transduct.speech import Recognizer

TEXT = "ab bé'c a1. cab b\n"


@pytest.fixture
def two(talk):
    soundfile.write("the other.flac", speak([3, "ba", 20])[0], RATE)
    Path("other.txt").write_text("ba")
    return ["talk.wav", "the other.flac"]


def test_several_recordings_on_standard_output(command, two):
    assert command("transcribe", *two) == (0, f"talk.wav\t{TEXT}the other.flac\tba\n", "")
    lines = command("transcribe", *two, "--format", "json").out.splitlines()
    assert [(x["audio"], len(x["words"])) for x in map(json.loads, lines)] == [
        ("talk.wav", 5),
        ("the other.flac", 1),
    ]
    lines = command("transcribe", *two, "--format", "ctm").out.splitlines()
    assert [line.split()[0] for line in lines] == 5 * ["talk"] + ["the_other"]


def test_a_bad_recording_costs_only_its_own_result(command, two):
    Path("out").mkdir()
    Path("out/bad.txt").write_text("earlier")
    Path("bad.wav").write_text("not audio")
    status, out, err = command("transcribe", two[0], "bad.wav", two[1], "-o", "out")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "bad.wav" in err
    assert {path.name: path.read_text("utf-8") for path in Path("out").iterdir()} == {
        "talk.txt": TEXT,
        "bad.txt": "earlier",
        "the other.txt": "ba\n",
    }


def test_align_takes_pairs_and_makes_its_folders(command, two):
    pairs = two[0], "talk.txt", two[1], "other.txt"
    assert command("align", *pairs, "-o", "new/times", "--plot", "new/plots") == (0, "", "")
    assert sorted(os.listdir("new/plots")) == ["talk.png", "the other.png"]
    for audio, transcript in (pairs[:2], pairs[2:]):
        written = Path("new/times", audio).with_suffix(".json").read_text("utf-8")
        assert written == command("align", audio, transcript).out


def test_a_link_stays_and_the_file_keeps_its_mode(command, talk):
    Path("real.txt").write_text("earlier")
    Path("real.txt").chmod(0o600)
    Path("link.txt").symlink_to("real.txt")
    assert command("transcribe", "talk.wav", "-o", "link.txt") == (0, "", "")
    assert Path("link.txt").is_symlink()
    assert Path("real.txt").read_text("utf-8") == TEXT
    assert stat.S_IMODE(os.stat("real.txt").st_mode) == 0o600


def test_streams_are_written_to_and_not_replaced(command, talk):
    for name in ("-", "/dev/stdout"):
        assert command("transcribe", "talk.wav", "-o", name) == (0, TEXT, "")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8") as pipe:
        assert command("transcribe", "talk.wav", "-o", "pipe") == (0, "", "")
        assert pipe.read() == TEXT
    with open("log", "a") as log:
        print("earlier", file=log, flush=True)
        assert command("transcribe", "talk.wav", "-o", f"/dev/fd/{log.fileno()}").status == 0
    assert Path("log").read_text("utf-8") == f"earlier\n{TEXT}"


@pytest.mark.parametrize(
    ("error", "status", "err"),
    [
        (KeyboardInterrupt, 130, ""),
        (OSError(28, "No space"), 2, "transduct: talk.wav: out.srt can't be written: No space\n"),
    ],
)
def test_a_write_that_is_cut_short_leaves_the_earlier_file(command, talk, error, status, err):
    Path("out.srt").write_text("earlier")
    with mock.patch("os.fsync", side_effect=error):
        assert command("transcribe", "talk.wav", "-o", "out.srt") == (status, "", err)
    assert Path("out.srt").read_text() == "earlier"
    assert sorted(os.listdir()) == ["out.srt", "talk.txt", "talk.wav"]


def test_a_name_that_is_not_utf8(command, talk):
    name = os.fsdecode(b"caf\xe9\n")
    shutil.copy("talk.wav", f"{name}.wav")
    flags = "--format", "ctm", "-o", "out/", "--plot", "out/"
    assert command("transcribe", f"{name}.wav", *flags) == (0, "", "")
    assert Path(f"out/{name}.ctm").read_text("utf-8").startswith(r"caf\xe9_ 1 0.400 0.160 ab ")
    both = "transcribe", "talk.wav", f"{name}.wav"
    assert command(*both).out == f"talk.wav\t{TEXT}caf\\xe9\\n.wav\t{TEXT}"
    lines = command(*both, "--format", "json").out.splitlines()
    assert [json.loads(line)["audio"] for line in lines] == ["talk.wav", "caf\\xe9\n.wav"]
    lines = command(*both, "--format", "ctm").out.splitlines()
    assert [line.split()[0] for line in lines] == 5 * [r"caf\xe9_"] + 5 * ["talk"]


def test_a_folder_of_recordings(command, talk):
    Path("in/day 2").mkdir(parents=True)
    Path("in/.trash").mkdir()
    for name in ("b.WAV", "a.wav", "day 2/a.wav", "._a.wav", ".trash/c.wav"):
        shutil.copy("talk.wav", f"in/{name}")
    for name in ("a.txt", "b.TXT", "cover.jpg"):
        shutil.copy("talk.txt", f"in/{name}")
    found = "".join(f"in/{name}\t{TEXT}" for name in ("a.wav", "b.WAV", "day 2/a.wav"))
    assert command("transcribe", "in") == (0, found, "")
    assert command("transcribe", "in", "-o", "out") == (0, "", "")
    assert sorted(map(str, Path("out").rglob("*.txt"))) == [
        f"out/{name}.txt" for name in ("a", "b", "day 2/a")
    ]
    status, out, err = command("align", "in", "out")
    assert (status, [len(json.loads(x)["words"]) for x in out.splitlines()]) == (0, [5, 5, 5])
    status, out, err = command("align", "in")
    assert (status, out.count("\n")) == (2, 2)
    assert err == "transduct: in/day 2/a.txt: No such file or directory\n"


def test_a_plot_has_the_words_as_text(command, talk):
    words = ["ab", "bé'c", "a1.", "$\\x{$", "cab", "b", "\u4f60"]
    Path("talk.txt").write_text(" ".join(words), encoding="utf-8")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, _, err = command("align", "talk.wav", "talk.txt", "--plot", "talk.SVG")
    assert (status, err.count("\n")) == (0, 1)
    assert "can't spell 2 of the 7 words" in err
    texts = {element.text for element in ElementTree.parse("talk.SVG").iterfind(".//{*}text")}
    assert texts >= {*words, "talk.wav", "confidence"}


@pytest.mark.parametrize(("seconds", "rows"), [(0.001, 1), (10.001, 2), (601, 31)])
def test_a_plot_of_silence_has_a_row_for_each_stretch(command, seconds, rows):
    soundfile.write("a.wav", [0.0] * round(seconds * 1000), 1000)
    warning = "transduct: a.wav: warning: no words were heard\n"
    assert command("transcribe", "a.wav", "--plot", "a.png") == (0, "\n", warning)
    assert matplotlib.image.imread("a.png").shape[0] == pytest.approx(140 + 120 * rows, abs=1)


def test_transcribe_all_takes_a_folder(two, tone_folder):
    results = Recognizer(tone_folder).transcribe_all(".")
    assert [(x.audio.name, len(x.words)) for x in results] == [(two[0], 5), (two[1], 1)]
