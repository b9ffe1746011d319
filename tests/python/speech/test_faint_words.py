"""Words at the edge of the voice, with the tokens, levels and voice of real recordings."""

import numpy as np
import pytest

from transduct.speech._recognition.hallucinations import is_credible
from transduct.speech._recognition.pieces import Piece
from transduct.speech._recognition.retries import gap_attempts, wordless
from transduct.speech._recognition.survey import Survey
from transduct.speech._words import HeardWord, Token


def survey_of(frames, levels=None):
    """A frame is speech (#), voice within a pause (+), possibly voice (?), or none (.).

    A level of 8 is 20 dB below full scale, and each step is 10 dB.
    """
    kinds = np.array(list(frames))
    powers = 10.0 ** (np.array(list(levels or "8" * len(frames)), int) - 10)
    return Survey(None, powers, np.isin(kinds, ["#", "+"]), kinds == "#", kinds != ".", 0.08)


def tokens_of(text):
    """Each token is TEXT@FRAME, and one that begins with _ begins a word."""
    items = (item.split("@") for item in text.split())
    return [Token(0, int(at), 2, 0.9, x, x[0] == "_", x != ".") for x, at in items]


@pytest.mark.parametrize(
    ("frames", "heard", "wanted"),
    [
        ("########..##++++#########", "_a@1 _b@5 .@8 _c@15 _d@19 _e@22", [(9, 15)]),
        ("#####.......#++...#######", "_d@1 .@7 _You@16 _have@21", [(11, 16)]),
        ("######.....+##+........", "_a@1 .@5", [(10, 16)]),
        (".......###.##++.....#####", "_P@5 apa@7 .@15 _c@20", []),  # The voice is a syllable.
    ],
)
def test_a_word_too_faint_to_be_a_phrase_gets_an_attempt(frames, heard, wanted):
    piece = Piece(0, len(frames), 0, len(frames))
    attempts = gap_attempts(survey_of(frames), piece, tokens_of(heard))
    assert [x[:2] for x in attempts] == wanted


def test_a_token_just_before_its_voice_counts_for_it():
    survey = survey_of("...........####......", "333333333688873333333")
    assert wordless(survey, tokens_of("_Q@8"), 0, 21) == []
    assert is_credible(survey, HeardWord("Q", 8, 8, 2, 0.3), 0.3, None)


@pytest.mark.parametrize(
    ("frames", "confidence", "wanted"),
    [("..????..", 0.55, True), ("........", 0.55, False), ("..????..", 0.24, False)],
)
def test_a_plausible_word_stays_where_there_may_be_voice(frames, confidence, wanted):
    word = HeardWord("más", 2, 2, 3, confidence)
    assert is_credible(survey_of(frames), word, confidence, None) == wanted


@pytest.mark.parametrize(
    ("levels", "confidence", "wanted"),
    [
        ("87777776554444", 0.75, False),
        ("87777776554444", 0.9, True),
        ("87777778874444", 0.75, True),
    ],
)
def test_a_doubtful_word_in_the_fade_of_the_last_is_dropped(levels, confidence, wanted):
    before, word = HeardWord("himself", 0, 4, 1, 1.0), HeardWord("and", 8, 8, 2, confidence)
    assert is_credible(survey_of("##########....", levels), word, confidence, before) == wanted


@pytest.mark.parametrize(("levels", "wanted"), [("8" * 20, False), ("33333888833333333333", True)])
def test_a_moment_of_voice_amid_music_supports_no_doubtful_word(levels, wanted):
    survey = survey_of(".....###............", levels)
    assert is_credible(survey, HeardWord("Mm.", 5, 6, 1, 0.38), 0.69, None) == wanted
