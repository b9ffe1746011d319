"""What `align` reports when the model heard a right transcript's words in another form."""

import numpy as np
import pytest

from transduct.speech._recognition.comparison import compare
from transduct.speech._recognition.rematching import rematch
from transduct.speech._recognition.survey import Survey
from transduct.speech._words import HeardWord

VOICE = np.ones(60, np.bool_)
SURVEY = Survey(None, None, VOICE, VOICE, VOICE, 0.08)


def words_of(text):
    """Each word is TEXT@START-END in frames, with ? before an unlikely one, or else bare text."""
    found = []
    for item in text.split():
        word, _, times = item.partition("@")
        if times:
            start, end = map(int, times.split("-"))
            confidence = 0.01 if word[0] == "?" else 1.0
            word = HeardWord(word.lstrip("?"), start, end - 1, 1, confidence)
        found.append(word)
    return found


def aligned(written, heard):
    rematched = rematch(SURVEY, words_of(written), words_of(heard), {0})
    return rematched, compare(SURVEY, rematched, words_of(heard), [])


@pytest.mark.parametrize(
    ("written", "heard"),
    [
        ("by@0-3 # or@12-15", "by@0-3 pound@3-10 or@12-15"),
        ("mail@0-5 ?box@5-9 is@9-12", "mailbox@0-9 is@9-12"),
        ("filename@0-9 is@9-12", "file@0-4 name@4-9 is@9-12"),
        ("go@0-3 ?seventy@17-19", "go@0-3 seven@8-15 D@16-19"),
        ("that's@0-4 not@5-9", "that@0-1 is@2-4 not@5-9"),
        ("go@0-3 on@6-9", "go@0-3 ,@3-5 on@6-9"),
    ],
)
def test_a_right_transcript_gets_no_report(written, heard):
    assert aligned(written, heard)[1] == ([], [])


@pytest.mark.parametrize(
    ("word", "heard"),
    [("thirteen", "13."), ("eleventh", "Eleven."), ("DAHDI", "Daddy"), ("the", "The")],
)
def test_a_word_after_an_unsaid_line_keeps_its_speech(word, heard):
    written = f"go@0-3 ?press@8-9 ?the@8-9 ?pound@8-9 ?key.@9-10 ?{word}@10-18 on@22-25"
    assert aligned(written, f"go@0-3 {heard}@10-18 on@22-25")[1] == ([], [1, 2, 3, 4])


def test_words_that_the_path_put_in_a_pause_go_to_their_sound():
    written = "go@0-3 ?Call@8-10 ?forwarding@10-12 on@35-38"
    rematched, differences = aligned(written, "go@0-3 Call@18-22 forwarding.@22-30 on@35-38")
    assert [(x.start, x.end) for x in rematched[1:3]] == [(18, 22), (22, 30)]
    assert differences == ([], [])


def test_one_word_that_the_transcript_lacks_is_reported():
    assert aligned("sorry@0-5 that@9-12", "sorry@0-5 but@7-9 that@9-12")[1] == ([(7, 9)], [])


def test_a_word_does_not_take_the_speech_of_an_unwritten_neighbour():
    written, heard = "go@0-3 ?billion@30-38 on@45-48", "go@0-3 Billions@10-18 later@30-38 on@45-48"
    assert aligned(written, heard)[1] == ([(30, 38)], [])


def test_a_likely_word_amid_unsaid_ones_is_unsaid():
    written = "go@0-3 ?press@8-9 the@8-9 ?key.@9-10 on@22-25"
    assert aligned(written, "go@0-3 on@22-25")[1] == ([], [1, 2, 3])


def test_a_number_before_an_unsaid_line_goes_to_its_figures():
    written = "key.@0-5 ?five@5-6 ?users@6-7 ?will@6-7 ?join@7-8 You@20-25"
    assert aligned(written, "key.@0-5 5.@10-16 You@20-25")[1] == ([], [2, 3, 4])
