# ruff: noqa: RUF001
"""Hotwords as people type them, scripts, and tokens that are not plain text."""

import pytest

from tiny_transducers import BLANK, PIECES, RUSSIAN, tokenizer
from transduct.speech._spelling import Speller

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def speller():
    extended = tokenizer()
    extended.add_tokens(["<hash>"])
    extended.add_tokens(["<|laugh|>"], special_tokens=True)
    return Speller(extended, BLANK)


def favoured(speller, *phrases):
    return {" ".join(word.text for word in speller.read(x)) for x in speller.hotwords(phrases)}


@pytest.mark.parametrize(
    ("phrase", "wanted"),
    [
        ("DIGIUM", {"DIGIUM", "Digium", "digium"}),
        (" new\u00a0 york", {"new york", "New York", "New york"}),
        ("McCoy’s", {"McCoy's"}),
        ("US", {"US"}),
        ("Area 51", {"Area 51"}),
        ("Top 1,000", {"Top 1,000"}),
        ("“Roo”", {"Roo"}),
        ("<hash>", {"<hash>"}),
        (" ", set()),
    ],
)
def test_hotwords_in_any_letter_case(speller, phrase, wanted):
    assert favoured(speller, phrase) == wanted


def test_hotwords_that_the_model_cannot_spell(speller):
    with pytest.warns(UserWarning, match="'Семёнов' as 'Семенов'.*'你好!' not at all"):
        found = favoured(speller, "Семёнов", "AT&T", "Łódź", "你好!")
    assert found == {"Семенов", "ATT", "Att", "att", "Lodz"}
    with pytest.raises(ValueError, match="can't spell any"):
        speller.hotwords(["你好"])


@pytest.mark.parametrize(
    "weight", [" :3.0", ":3", ": 2.5 ", "\t20", "|1,5", ",3.0", ";3", "^2", " (3.0)", "3 :-1e1"]
)
def test_a_weight_is_refused(speller, weight):
    with pytest.raises(ValueError, match="ends in a weight"):
        speller.hotwords(["Room", f"Digium{weight}"])


@pytest.mark.parametrize("phrases", [["Digium 3.0", "Room"], ["Digium 20", "Room 10"]])
def test_a_number_that_may_be_a_weight_gives_a_warning(speller, phrases):
    with pytest.warns(UserWarning, match="not as a weight"):
        assert favoured(speller, *phrases) == set(phrases)


def test_unknown_and_added_tokens_are_not_dropped(speller):
    pieces = "<unk>", "▁a", "<|en|>", "<unk>", "b", "▁"
    with pytest.warns(UserWarning, match="no token for"):
        words = speller.read([*map(PIECES.index, pieces), BLANK + 1, BLANK + 2])
    assert [word.text for word in words] == ["\ufffd", "a\ufffdb", "<hash><|laugh|>"]


@pytest.mark.parametrize("script", ["Latin", "LATIN", "latn", ["latin"]])
def test_a_script_keeps_digits_and_punctuation(speller, script):
    assert [PIECES[x] for x in speller.outside(script)] == [*RUSSIAN, "▁е"]


def test_several_scripts_and_bad_ones(speller):
    assert speller.outside("latin, Cyrillic") == speller.outside(None) == []
    assert {PIECES[x] for x in speller.outside("Cyrillic")} >= {"a", "é", "▁Roo"}
    for name in ("Spanish", "", "L}", "Lu"):
        with pytest.raises(ValueError, match="not one of Unicode's scripts"):
            speller.outside(name)
    with pytest.raises(ValueError, match="no letters of the script Greek"):
        speller.outside(["Latin", "Greek"])
