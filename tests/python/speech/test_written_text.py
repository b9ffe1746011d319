"""Transcripts that people wrote, and the subtitles that come of them."""

import pickle
from pathlib import Path

import pysubs2
import pytest
import srt
import webvtt

from tone_parakeet import RATE, save_tone_model, speak
from transduct.speech import Recognizer, Transcript, Word
from transduct.speech._text_files import read_transcript

SAMPLES, SPOKEN = speak([5, "ab", 1, "bé'c", 2, "a1.", 20, "cab", "b", 9])
SRT = """\
1
00:00:07,000 --> 00:00:08,000
<i>ab</i>
<font color="#ff0000">bé'c</font>

2
00:00:09,000 --> 00:00:10,000
{\\an8}a1. cab & b
"""
VTT = """\
WEBVTT - a title
Kind: captions

STYLE
::cue(.loud) { color: red }

NOTE ab was
hard to hear

first
00:07.000 --> 00:08.000 align:start line:0
<v Ann><i.loud>ab</i><00:07.200> <00:07.400>
bé'c

NOTE and so on

second
00:09.000 --> 00:10.000
a1. cab &amp; b
"""


@pytest.fixture(scope="module")
def align(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tone_model(folder)
    recognizer = Recognizer(folder)
    return lambda text, **options: recognizer.align(SAMPLES, text, sampling_rate=RATE, **options)


def said(first, last, text):
    return SPOKEN[first][1], SPOKEN[last][2], text


def srt_cues(result):
    cues = srt.parse(result.render("srt"))
    return [(x.start.total_seconds(), x.end.total_seconds(), x.content) for x in cues]


def vtt_cues(result):
    return [(x.identifier, x.raw_text) for x in webvtt.from_string(result.render("vtt"))]


def test_srt_keeps_its_cues_and_markup(align, tmp_path):
    (tmp_path / "any name").write_text(SRT, "utf-8-sig", newline="\r\n")
    result = pickle.loads(pickle.dumps(align(tmp_path / "any name")))
    assert result.words == align(SRT).words
    assert result.cues == [said(0, 1, "ab\nbé'c"), said(2, 4, "a1. cab & b")]
    first, second = (x.content for x in srt.parse(SRT))
    assert srt_cues(result) == [said(0, 1, first), said(2, 4, second)]
    assert vtt_cues(result) == [(None, "<i>ab</i>\nbé'c"), (None, "a1. cab &amp; b")]


def test_webvtt_keeps_its_cues_and_markup(align):
    result = align(VTT)
    assert srt_cues(result) == [said(0, 1, "<i>ab</i>\nbé'c"), said(2, 4, "a1. cab & b")]
    marked = "<v Ann><i.loud>ab</i>\nbé'c"
    assert vtt_cues(result) == [("first", marked), ("second", "a1. cab &amp; b")]
    assert "STYLE\n::cue(.loud) { color: red }\n\n" in result.render("vtt")
    assert "00:00:00.400 --> 00:00:00.960 align:start line:0\n" in result.render("vtt")


@pytest.mark.parametrize("head", ["", "WEBVTT\n\n", "A title\n\n"])
@pytest.mark.parametrize("times", ["00:00:01,000 --> 00:00:02,000", "0:01.0->0:02 X1:5"])
@pytest.mark.parametrize("between", ["\n\n", "\n \n", "\n\n\n\n"])
def test_text_that_a_parser_could_take_for_structure(head, times, between):
    texts = ["42", "room\n101", r"C:\Now", "from 10:00:00.50 to 11:00:00.50", "1 < 2", "in\n1984"]
    content = head + between.join(f"{i}\n{times}\n{text}" for i, text in enumerate(texts, 1))
    assert [cue.text for cue in read_transcript(content).cues] == texts


def test_subtitles_with_no_words_are_an_empty_transcript():
    for text in ("WEBVTT\n\nNOTE nothing\n", "1\n00:00:01,000 --> 00:00:02,000\n<i></i>\n"):
        with pytest.raises(ValueError, match="the transcript is empty"):
            read_transcript(text)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.replace(" --> ", "\xa0-->\xa0"),
        lambda x: x.replace("-->", "\u2192"),
        lambda x: x.replace("\n00:", "\n\u200f00:"),
        lambda x: x + "\x1a",
    ],
)
@pytest.mark.parametrize("text", [SRT, VTT], ids=["srt", "vtt"])
def test_subtitles_that_went_through_a_word_processor(text, change):
    assert read_transcript(change(text)).words == read_transcript(text).words


@pytest.mark.parametrize("text", [SRT, VTT], ids=["srt", "vtt"])
def test_joined_subtitles(text):
    assert read_transcript(f"{text}\n{text}").words == 2 * read_transcript(text).words


def test_plain_text_is_not_taken_for_subtitles():
    text = "Our plan\n10:30 -> 11:00 coffee\n11:00 -> 12:00 talks"
    assert read_transcript(text).words == text.split()
    with pytest.raises(ValueError, match="plain text and then subtitles"):
        read_transcript(20 * "A line.\n" + SRT)


@pytest.mark.parametrize("kind", ["ass", "ssa", "ttml", "microdvd", "json"])
def test_other_subtitles_are_not_aligned_with_their_markup(kind):
    text = pysubs2.SSAFile.from_string(SRT).to_string(kind, fps=25)
    with pytest.raises(ValueError, match="save it as plain text, SRT or WebVTT"):
        read_transcript(text)


def test_a_files_name_is_not_taken_for_the_text(tmp_path):
    (tmp_path / "talk.txt").write_text("ab")
    with pytest.raises(ValueError, match="for the file, give Path"):
        read_transcript(str(tmp_path / "talk.txt"))
    assert read_transcript("open notes.txt").words == ["open", "notes.txt"]


def test_a_cue_for_each_line(align):
    cues = align("ab\n\nbé'c  a1. cab\nb", cue_per_line=True).cues
    assert cues == [said(0, 0, "ab"), said(1, 3, "bé'c a1. cab"), said(4, 4, "b")]


@pytest.mark.parametrize("cue_per_line", [False, True])
@pytest.mark.parametrize("dash", ["-", "\u2013", ">>"])
def test_a_dash_stays_with_its_words(align, dash, cue_per_line):
    lines = [f"{dash} ab", f"{dash} bé'c a1.", f"{dash} cab b"]
    cues = align("\n".join(lines), cue_per_line=cue_per_line).cues
    assert cues == [said(0, 0, lines[0]), said(1, 2, lines[1]), said(3, 4, lines[2])]


@pytest.mark.parametrize("cue_per_line", [False, True])
@pytest.mark.parametrize("line", ["[Applause]", "éé 11", "\u266a \u266a"])
def test_a_line_that_was_not_said_has_its_own_cue_in_the_pause(align, line, cue_per_line):
    cues = align(f"ab bé'c a1\n{line}\ncab b", cue_per_line=cue_per_line).cues
    pause = SPOKEN[2][2], SPOKEN[3][1], line
    assert cues == [said(0, 2, "ab bé'c a1"), pause, said(3, 4, "cab b")]


def test_words_that_the_caller_changed_get_new_cues(align):
    result = align(SRT)
    del result.words[:3]
    assert result.cues == [said(3, 4, "cab & b")]


def test_punctuation_that_stands_alone_makes_no_cue():
    texts = ["\u00ab", "Oui", "?", "\u00bb", "-", "Non", "!"]
    words = [Word(text, second, second + 0.2, 1.0) for second, text in enumerate(texts)]
    assert Transcript(words, 7).cues == [(1, 1.2, "\u00ab Oui ? \u00bb"), (5, 5.2, "- Non !")]


def test_saving_never_overwrites_the_recording(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"sound")
    with pytest.raises(ValueError, match="is the recording"):
        Transcript([], 1.0, tmp_path / "a.wav").save(tmp_path / "a.wav", "srt")
    assert (tmp_path / "a.wav").read_bytes() == b"sound"


def test_saving_and_drawing(align, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = align("ab bé'c a1. cab b")
    result.save("a.CTM")
    assert Path("a.CTM").read_text("utf-8").startswith("audio 1 0.400 0.160 ab ")
    result.plot("a.png")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"a\.doc is not one of"):
        result.save("a.doc")
    with pytest.raises(FileNotFoundError, match=r"none/a\.srt can't be written"):
        result.save("none/a.srt")
    with pytest.raises(ValueError, match="no result to write: unreadable"):
        Transcript([], 0, error="unreadable").save("a.CTM")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a.CTM", "a.png"]
