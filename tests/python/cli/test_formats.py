"""Each format is read back by a parser that others wrote."""

import html
import json
import random
from pathlib import Path

import pytest
import srt
import webvtt
from lhotse import SupervisionSegment, SupervisionSet
from praatio import textgrid

from transduct.speech import Span, Transcript, Word
from transduct.speech._words import HeardWord, time_words

AWKWARD = [
    *("a<b", "<i>", "</i>", "&", "&amp;", "-->", '"', '""', 'say"so"', "it's", "\u201cb\u201d"),
    *("e\u0301", "\\n", ";;", "12", "NOTE", "WEBVTT", "<blank>", "<unk>", "\u4f60\u597d", "$x$"),
    *("7", "00:00:01,000", "-->", "00:00:02,000"),
]


def read_json(path):
    return [(x["word"], x["start"], x["end"]) for x in json.loads(path.read_bytes())["words"]]


def read_ctm(path):
    whole = SupervisionSegment("all", path.stem.replace(" ", "_"), 0, 10**5, channel=1)
    [found] = SupervisionSet([whole]).with_alignment_from_ctm(path, match_channel=True)
    assert all(0 <= x.score <= 1 for x in found.alignment["word"])
    return [(x.symbol, x.start, round(x.end, 3)) for x in found.alignment["word"]]


def read_textgrid(path):
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=True, reportingMode="error")
    intervals = grid.getTier("words").entries
    assert [x.start for x in intervals] == [0, *(x.end for x in intervals[:-1])]
    assert intervals[-1].end == grid.maxTimestamp
    return [(x.label, x.start, x.end) for x in intervals if x.label]


def read_srt(path):
    cues = srt.parse(path.read_text(encoding="utf-8"))
    return [(x.content, x.start.total_seconds(), x.end.total_seconds()) for x in cues]


def read_vtt(path):
    def seconds(time):
        return round(time.in_seconds() + time.milliseconds / 1000, 3)

    cues = webvtt.read(str(path))  # `text` is without whatever the parser takes for a tag.
    return [(html.unescape(x.text), seconds(x.start_time), seconds(x.end_time)) for x in cues]


WORD_READERS = {"json": read_json, "ctm": read_ctm, "textgrid": read_textgrid}
CUE_READERS = {"srt": read_srt, "vtt": read_vtt}
READERS = WORD_READERS | CUE_READERS


@pytest.mark.parametrize("inputs", [["transcribe", "talk.wav"], ["align", "talk.wav", "talk.txt"]])
@pytest.mark.parametrize("name", READERS)
def test_the_suffix_chooses_the_format(command, talk, inputs, name):
    path = Path(f"talk.{name.upper()}")
    assert command(*inputs, "-o", str(path)) == (0, "", "")
    cues = [("ab bé'c a1.", talk[0][1], talk[2][2]), ("cab b", talk[3][1], talk[4][2])]
    assert READERS[name](path) == (talk if name in WORD_READERS else cues)
    assert command(*inputs, "--format", name).out == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", READERS)
def test_align_keeps_awkward_words(command, talk, name):
    words = ["ab", *AWKWARD, "cab", "b"]
    Path("talk.txt").write_text(" ".join(words), encoding="utf-8")
    assert command("align", "talk.wav", "talk.txt", "--format", name, "-o", "talk.out").status == 0
    assert " ".join(text for text, *_ in READERS[name](Path("talk.out"))).split() == words


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("gap", [0, 1000])
def test_words_stay_text_in_a_line_or_alone(tmp_path, name, gap):
    starts = [3_599_000 + (100 + gap) * index for index in range(len(AWKWARD))]
    words = [
        Word(text, ms / 1000, (ms + 100) / 1000, 0.5)
        for text, ms in zip(AWKWARD, starts, strict=True)
    ]
    path = tmp_path / f"a b.{name}"
    Transcript(words, words[-1].end, Path("x/a b.wav")).save(path)
    found = READERS[name](path)
    assert " ".join(text for text, *_ in found).split() == AWKWARD
    assert (found[0][1], found[-1][2]) == (3599, words[-1].end)


@pytest.mark.parametrize("name", ["json", "textgrid", "srt", "vtt"])
def test_a_result_with_no_words(tmp_path, name):
    path = tmp_path / f"a.{name}"
    Transcript([], 1.5).save(path)
    assert READERS[name](path) == []


def cue_lines(text, word_ms=200):
    """A bar in the text is a pause."""
    words, now = [], 0
    for item in text.split():
        if item != "|":
            words.append(Word(item, now / 1000, (now + word_ms) / 1000, 1.0))
        now += 700 if item == "|" else word_ms
    return [cue.text.splitlines() for cue in Transcript(words, now / 1000).cues]


def test_cues_break_at_pauses_and_sentences():
    assert cue_lines('Ask Dr. J. Doe, e.g. today. "Why?" Well | why not') == [
        ["Ask Dr. J. Doe, e.g. today."],
        ['"Why?"'],
        ["Well"],
        ["why not"],
    ]


@pytest.mark.parametrize("ending", ["\u3002", "\uff1f", "\uff01", "\u3002\u300d"])
def test_a_japanese_sentence_ends_its_cue(ending):
    assert cue_lines(f"はい{ending} いいえ") == [[f"はい{ending}"], ["いいえ"]]


def test_lines_break_at_a_comma_near_the_middle():
    assert cue_lines("When the tone sounds, say your name and then hang up") == [
        ["When the tone sounds,", "say your name and then hang up"]
    ]


@pytest.mark.parametrize("word_ms", [50, 900])
def test_speech_with_no_break_stays_readable(word_ms):
    choose = random.Random(0)
    words = [choose.randint(1, 14) * "x" + choose.choice(["", "", ","]) for _ in range(3000)]
    words[100] = 50 * "y"
    cues = cue_lines(" ".join(words), word_ms)
    assert [word for cue in cues for line in cue for word in line.split()] == words
    assert all(len(line) <= 42 or line == words[100] for cue in cues for line in cue)
    assert all(len(cue) <= 2 and len(" ".join(cue).split()) * word_ms <= 7000 for cue in cues)
    assert len(cues) < len(words) / 3


@pytest.mark.parametrize("seed", range(40))
def test_times_are_in_order_and_within_the_recording(seed):
    """Many tokens share a frame, some words have none, and durations pass the end."""
    choose = random.Random(seed)
    count = choose.randint(1, 200)
    length = count + choose.choice([0, 5, 500, 50_000])
    frames = sorted(choose.choices(range(length // 80 + 1), k=2 * count))
    words = [
        choose.choice(["&", HeardWord("a", start, last, choose.randint(1, 4), 0.5)])
        for start, last in zip(frames[::2], frames[1::2], strict=True)
    ]
    timed = time_words(words, 80.0, length)
    times = [0, *(time for word in timed for time in (word.start, word.end)), length]
    assert times == sorted(times)
    assert len(timed) == len(words)
    assert all(word.start < word.end for word in timed)


def test_a_cue_for_each_line_and_then_new_times_for_those_subtitles(command, talk):
    Path("talk.txt").write_text("ab\nbé'c a1. cab b\n", encoding="utf-8")
    assert command("align", "talk.wav", "talk.txt", "--cue-per-line", "-o", "a.srt").status == 0
    cues = [("ab", *talk[0][1:]), ("bé'c a1. cab b", talk[1][1], talk[4][2])]
    assert read_srt(Path("a.srt")) == cues
    assert command("align", "talk.wav", "a.srt", "--dtype", "float32", "-o", "a.vtt") == (0, "", "")
    assert read_vtt(Path("a.vtt")) == cues


def test_json_has_the_speech_that_a_result_lacks():
    result = Transcript([], 9, missed=[Span(1, 2)], unwritten=[Span(3.5, 4)])
    assert json.loads(result.render("json")) == {
        "words": [],
        "missed": [{"start": 1, "end": 2}],
        "unwritten": [{"start": 3.5, "end": 4}],
    }
