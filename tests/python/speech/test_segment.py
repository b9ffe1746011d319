"""`segment`, as a call and as a command, on the tone model."""

import json
import os
import random
from pathlib import Path

import pytest
import soundfile
from test_check import model, read  # noqa: F401
from test_model import KINDS, save_model

from tone_parakeet import RATE, speak
from transduct import speech
from transduct._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def segment(model):  # noqa: F811
    return lambda *arguments, **options: speech.segment(*arguments, model=model, **options).lines


@pytest.fixture
def command(model):  # noqa: F811
    return lambda *arguments: main(["segment", *arguments, "--model", model])


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [
        [draw.choice("ab") + "".join(draw.choices("abcé", k=3)) for _ in range(draw.randint(3, 6))]
        for _ in range(count)
    ]


def record(said, pause=6, between=0, name="talk.wav"):
    """Gives each word with its start and end."""
    script = [x for words in said for x in (pause, *(y for w in words for y in (w, between)))]
    samples, words = speak([*script, pause])
    soundfile.write(name, samples, RATE)
    return words


def text_of(said):
    return "\n".join(map(" ".join, said))


def assert_true_to(lines, words, text, seconds=20):
    """Gives how many words the lines without a problem have."""
    assert " ".join(line["text"] for line in lines).split() == text.split()
    assert all(0 < line["duration"] <= seconds for line in lines)
    clean = [line for line in lines if line["problem"] is None]
    for line in clean:
        start, end = line["offset"] + 0.015, line["offset"] + line["duration"] - 0.015
        held = [word for word in words if word[1] < end and start < word[2]]
        assert [word[0] for word in held] == [x for x in line["text"].split() if x.isalpha()]
        assert start - 0.03 <= held[0][1]
        assert held[-1][2] <= end + 0.03
    return sum(len(line["text"].split()) for line in clean)


@pytest.mark.parametrize("seconds", [20, 4])
def test_a_right_text_is_cut_between_sentences(segment, seconds):
    said = sentences(30)
    words = record(said)
    lines = segment("talk.wav", text_of(said), max_seconds=seconds)
    assert assert_true_to(lines, words, text_of(said), seconds) == len(words)
    assert {x["text"].split()[0] for x in lines} <= {sentence[0] for sentence in said}
    assert len(lines) <= 2 * words[-1][2] / seconds


def test_speech_without_pauses_is_cut_between_words(segment):
    said = sentences(10)
    words = record(said, pause=0)
    lines = segment("talk.wav", text_of(said), max_seconds=3)
    assert assert_true_to(lines, words, text_of(said), 3) == len(words)


@pytest.mark.parametrize("pause", [2, 6, 40])
def test_unwritten_speech_is_in_no_line(segment, pause):
    said = sentences(17)
    words = record(said, pause)
    text = text_of(x for i, x in enumerate(said) if i % 4)
    assert assert_true_to(segment("talk.wav", text), words, text) >= 0.9 * len(text.split())


def test_text_that_was_not_said_has_a_line_of_its_own(segment):
    said, other = sentences(8), sentences(3, seed=1)
    words = record(said)
    text = text_of([other[0], *said[:4], other[1], *said[4:], other[2]])
    lines = segment("talk.wav", text)
    assert assert_true_to(lines, words, text) == len(words)
    assert [x["text"].split() for x in lines if x["problem"]] == other


def test_words_that_unwritten_speech_also_has_stay_in_their_own_sentence(segment):
    said = sentences(3)
    said[1:1] = [[*said[1][:2], "bééé"], ["accc", *said[0][-2:]]]
    words = record(said)
    text = text_of([said[0], *said[3:]])
    assert assert_true_to(segment("talk.wav", text), words, text) == len(text.split())


def test_a_wrong_word_costs_only_its_phrase(segment):
    said = sentences(8)
    words = record(said)
    said[3][1], right = "éééé", said[3][1]
    lines = segment("talk.wav", text_of(said))
    assert assert_true_to(lines, words, text_of(said)) == len(words) - len(said[3])
    assert f"'éééé' where '{right}' is said" in lines[1]["problem"]


def test_another_recordings_text_gives_no_line_without_a_problem(segment):
    words = record(sentences(20))
    text = text_of(sentences(20, seed=1))
    assert assert_true_to(segment("talk.wav", text), words, text) == 0


def test_a_phrase_that_matches_by_chance_has_a_problem(segment):
    said, other = sentences(20), sentences(20, seed=1)
    said[10] = said[10][:2]
    words = record(said)
    text = text_of([*said[:9], other[9], said[10], other[11], *said[12:]])
    lines = segment("talk.wav", text)
    assert assert_true_to(lines, words, text) >= sum(map(len, said[:8] + said[13:]))
    problems = {x["text"]: x["problem"] for x in lines}
    assert problems[" ".join(said[10])] == "the text round it does not match the speech"
    text = text_of([*other[:5], said[5], *other[6:]])
    assert assert_true_to(segment("talk.wav", text), words, text) == 0


def test_a_line_with_damaged_audio_has_a_problem(segment):
    said = sentences(6)
    words = record(said)
    samples = soundfile.read("talk.wav")[0]
    samples[round(words[1][2] * RATE)] = float("nan")
    soundfile.write("talk.wav", samples, RATE, "FLOAT")
    first, *others = segment("talk.wav", text_of(said), max_seconds=4)
    assert "the audio is damaged" in first["problem"]
    assert {x["problem"] for x in others} == {None}


def test_text_without_spaces_gives_no_overlong_line(segment):
    word = "a" + "bcéa" * 20
    record([[word]])
    [line] = segment("talk.wav", word, max_seconds=3)
    assert line["duration"] <= 3
    assert "lasts over 3 s" in line["problem"]


def test_a_word_longer_than_the_limit_has_a_problem(segment):
    said = sentences(2)
    words = record(said)
    lines = segment("talk.wav", text_of(said), max_seconds=0.2)
    assert assert_true_to(lines, words, text_of(said), 0.2) == 0


def test_marks_stay_with_their_words(segment):
    record([["ab", "ba"], ["abc", "bac"]], pause=12)
    lines = segment("talk.wav", "- ab ba !\n- « abc bac »", max_seconds=1.2)
    assert [(x["text"], x["problem"]) for x in lines] == [
        ("- ab ba !", None),
        ("- « abc bac »", None),
    ]


def test_the_command_takes_several_pairs_and_lhotse_reads_the_result(command, capfd):
    import lhotse

    first, second = sentences(6), sentences(2, seed=1)
    record(first, name="a.wav")
    record(second, name="b.wav")
    Path("a.txt").write_text(text_of(first), encoding="utf-8-sig")
    Path("b.srt").write_text(f"1\n00:00:09,000 --> 00:00:10,000\n{text_of(second)}\n", "utf-8")
    assert command("a.wav", "a.txt", "b.wav", "b.srt", "-o", "m.jsonl", "--max-seconds", "5") == 0
    lines = read("m.jsonl")
    assert f"{len(lines)} lines, 0 with a problem" in capfd.readouterr().err
    recordings = lhotse.RecordingSet.from_recordings(
        lhotse.Recording.from_file(name, name) for name in ("a.wav", "b.wav")
    )
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(
            str(i), x["audio_filepath"], x["offset"], x["duration"], text=x["text"]
        )
        for i, x in enumerate(lines)
    )
    lhotse.validate_recordings_and_supervisions(recordings, supervisions, read_data=True)
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions).trim_to_supervisions().to_eager()
    assert [x.load_audio().shape[1] for x in cuts] == [round(RATE * x["duration"]) for x in lines]
    written = " ".join(cut.supervisions[0].text for cut in cuts)
    assert written.split() == text_of(first + second).split()


def test_check_passes_what_segment_passed(segment, model):  # noqa: F811
    said = sentences(9)
    record(said)
    Path("talk.txt").write_text(text_of(said[:4] + said[5:]), encoding="utf-8")
    os.mkdir("out")
    segment("talk.wav", "talk.txt", "out/m.jsonl", max_seconds=20)
    report = speech.check("out/m.jsonl", model=model)
    assert (report.problems, report.word_error) == (0, 0)


def test_a_bad_recording_costs_only_its_own_lines(command, capfd):
    record([["ab", "ba"]])
    Path("junk.wav").write_text("This is no audio.")
    Path("talk.txt").write_text("ab ba")
    assert command("junk.wav", "talk.txt", "talk.wav", "talk.txt") == 2
    out, err = capfd.readouterr()
    assert json.loads(out)["audio_filepath"] == os.path.abspath("talk.wav")
    assert "junk.wav" in err
    assert command("junk.wav", "talk.txt", "-o", "m.jsonl") == 2
    assert not os.path.exists("m.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("talk.wav", "odd"),
        ("talk.txt talk.wav", "stands where a recording should"),
        ("none.wav talk.txt", "none.wav: No such file"),
        ("talk.wav none.txt", "none.txt: No such file"),
        ("talk.wav talk.txt -o talk.txt", "would overwrite the input"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(arguments, message, capfd):
    record([["ab"]])
    Path("talk.txt").write_text("ab")
    assert main(["segment", *arguments.split(), "--model", "no/model"]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_each_class_that_hears_nonsense_loses_no_word(kind, tmp_path):
    name = save_model(tmp_path / "model", kind)
    words = record(sentences(2))
    lines = speech.segment("talk.wav", "ab cd.\nef", "m.jsonl", model=name, max_seconds=2).lines
    assert " ".join(line["text"] for line in lines) == "ab cd. ef"
    assert all(0 < line["duration"] <= 2 and line["offset"] < words[-1][2] + 1 for line in lines)
    checked = speech.check("m.jsonl", model=name).lines
    assert [line["text"] for line in checked] == [line["text"] for line in lines]
    assert all(0 <= line["score"] <= 1 for line in checked)
