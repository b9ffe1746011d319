"""What counts as a word error."""

import random

import jiwer
import pytest

from transduct.speech._word_error import count_errors, differences, normalize, word_error


def test_case_and_punctuation_go():
    assert normalize("“Don\u2019t,” said Jean-Luc… ПРИВЕТ, мир!") == "dont said jean luc привет мир"
    assert normalize("cafe\u0301 soft\u00adware 你好 हिन्दी") == "café software 你 好 हिन्दी"


def test_plain_words_count_as_in_jiwer():
    draw = random.Random(0)
    texts, hypotheses = (
        [" ".join(draw.choices("abcd", k=draw.randint(least, 9))) for _ in range(200)]
        for least in (1, 0)
    )
    assert word_error(texts, hypotheses) == pytest.approx(jiwer.wer(texts, hypotheses))


@pytest.mark.parametrize(
    ("digits", "words"),
    [
        ("Room 101 and 2", "room one hundred and one and two"),
        ("Room 101", "room one oh one"),
        ("100 or 1,500", "a hundred or one thousand five hundred"),
        ("in 1984, the 21st", "in nineteen eighty-four the twenty first"),
        ("dial 1234 now", "dial 1 2 3 4 now"),
        ("dial 8500", "dial eight five zero zero"),
        ("it costs $1.50 now", "it costs one dollar and fifty cents now"),
        ("$25 is 3.5%", "twenty five dollars is three point five percent"),
        ("at 10:30 or 11:00", "at ten thirty or eleven"),
        ("press # or *", "press pound or star"),
        ("125 Leute", "hundertfünfundzwanzig Leute"),
        ("le 1er, 97 ou 2 000", "le premier, quatre-vingt-dix-sept ou deux mille"),
        ("premi 23", "premi ventitre"),
        ("21 años", "veintiún años"),
        ("около 25, 2-й", "около двадцати пяти, второй"),
        ("1905 год", "тысяча девятьсот пятый год"),
        ("42 talo", "neljäkymmentäkaksi talo"),
        ("33 lata", "trzydzieści trzy lata"),
        ("12", "δώδεκα"),
    ],
)
def test_the_spelling_of_a_number_is_no_error(digits, words):
    assert count_errors(digits, words)[0] == count_errors(words, digits)[0] == 0
    assert count_errors(digits, words, spell_numbers=False)[0] > 0


@pytest.mark.parametrize(
    ("text", "hypothesis", "errors"),
    [
        ("press 5", "press six", 1),
        ("60 days", "sixteen days", 1),
        ("20 days", "twenty five days", 1),
        ("press 1 now", "press now", 1),
        ("press 1", "please press one now", 2),
        ("5% more", "six percent more", 2),
        ("it costs $5", "it costs $5 and no more", 3),
        ("at 10:30 sharp", "at 10:30 or later sharp", 2),
        ("the U.S. army", "the U.S. and its army", 2),
        ("2.5 mg", "25 mg", 1),
        ("2.5 mg", "twenty five mg", 1),
        ("2.5 mg", "2,5 mg", 0),
        ("ёж", "еж", 1),
        ("", "a b", 2),
    ],
)
def test_other_words_and_numbers_are_errors(text, hypothesis, errors):
    assert count_errors(text, hypothesis)[0] == errors


@pytest.mark.parametrize(
    ("text", "hypothesis", "expected"),
    [
        ("cambiar a que", "cambiar a qué carpeta", [("", "carpeta", 14)]),
        ("re-enregistrer le", "Pour réenregistrer le", [("", "pour", 0)]),
        ("e mail la ete", "email été", [("la", "", 6)]),
        ("a cote", "à côté", []),
        ("a cote", "à cotes", [("cote", "cotes", 2)]),
    ],
)
def test_a_missing_word_is_told_apart_from_accents_beside_it(text, hypothesis, expected):
    found = differences(text, hypothesis, trims=True)
    words = [(*(" ".join(x.key for x in side) for side in d[:2]), d.position) for d in found]
    assert words == expected
