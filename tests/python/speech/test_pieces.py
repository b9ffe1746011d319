"""Where a recording is cut, how the pieces' tokens are joined, and where words begin and end."""

import numpy as np
import pytest

from transduct.speech._recognition.loudness import LoudnessMeter
from transduct.speech._recognition.pieces import Piece, plan_pieces, read_pieces
from transduct.speech._recognition.seams import extend_at_seam
from transduct.speech._recognition.survey import Survey
from transduct.speech._words import PlacedWord, Token

RATE = 16000
POWERS = {"voice": 1e-2, "music": 1e-2, "noise": 1e-4, "silence": 1e-8, "zeros": 0}


def survey_of(*parts):
    """Each part is a kind of sound and its number of frames."""
    kinds = [kind for kind, frames in parts for _ in range(frames)]
    voice = np.array(kinds) == "voice"
    return Survey(None, np.array([POWERS[x] for x in kinds], np.float32), voice, voice, voice, 0.08)


@pytest.mark.parametrize("seed", range(20))
def test_each_frame_with_sound_is_kept_once(seed):
    random = np.random.default_rng(seed)
    lengths = np.exp(random.uniform(0, 6.7, 40)).astype(int)
    survey = survey_of(*zip(random.choice(list(POWERS), 40), lengths, strict=True))
    counts = np.zeros(len(survey.powers), int)
    for piece in plan_pieces(survey):
        assert 0 <= piece.start <= piece.kept_start < piece.kept_stop <= piece.stop <= len(counts)
        assert piece.stop - piece.start <= 33 / 0.08
        counts[piece.kept_start : piece.kept_stop] += 1
    assert counts.max() == counts[survey.powers > 1e-5].min() == 1


def test_speech_is_cut_in_its_longest_pause_and_encoded_once():
    speech = [("voice", 110), ("noise", 3), ("voice", 87), ("noise", 6), ("voice", 200)]
    first, second = plan_pieces(survey_of(*speech))
    assert 200 < first.stop == second.start < 206


@pytest.mark.parametrize(("pause", "count"), [("noise", 1), ("zeros", 2)])
def test_a_short_pause_ends_a_piece_only_at_a_splice(pause, count):
    assert len(plan_pieces(survey_of(("voice", 30), (pause, 4), ("voice", 30)))) == count


def test_long_silences_are_not_encoded():
    pieces = plan_pieces(survey_of(("silence", 500), ("voice", 30), ("silence", 500)))
    assert pieces == [Piece(496, 534, 496, 534)]


@pytest.mark.parametrize("block", [7, 10**4])
def test_pieces_get_their_own_samples(block):
    samples = np.arange(995, dtype=np.float32)
    pieces = [Piece(2, 10, 2, 8), Piece(6, 20, 8, 20), Piece(70, 100, 70, 100)]
    found = list(read_pieces(np.split(samples, range(block, 995, block)), pieces, 10))
    assert [x.tolist() for _, x in found] == [
        samples[10 * a : 10 * b].tolist() for a, b, *_ in pieces
    ]
    with pytest.raises(ValueError, match="got shorter"):
        list(read_pieces([samples[:900]], pieces, 10))


def parse(text):
    """Each token is TEXT@FRAME. One with ? is unlikely, and one with - goes on a word."""
    items = [item.split("@") for item in text.split()]
    return [
        Token(hash(x), int(at), 2, 0.2 if "?" in x else 0.9, x, x[0] not in "-.", x != ".")
        for x, at in items
    ]


@pytest.mark.parametrize(
    ("earlier", "later", "wanted"),
    [
        ("a@90 b@99 c@110", "a@90 b@101 c@110", "a b c"),  # Each has b on its own side,
        ("a@90 b@101 c@110", "a@90 b@99 c@110", "a b c"),  # or on the other's.
        ("b@99 .@101", "B@102", "b ."),
        ("b@102", "b@99", "b"),
        ("no@95 no@98 no@101 no@104", "no@96 no@99 no@102 no@105", "no no no no"),
        ("a@80 c@110", "a@80 b@90 c@110", "a b c"),  # One of them misses a word,
        ("a@80 b@105 c@110", "a@80 c@110", "a b c"),
        ("a@80 x?@90 c@110", "a@80 c@110", "a c"),  # or invents one.
        ("a@60 b@95 ca@138", "ay@61 b@95 cat@138", "a b cat"),  # Words at the edges are cut.
        ("a@60 b@105 ca@138", "ay@61 b@105 cat@138", "a b cat"),
        ("wr@98 -ite@100 ca@138", "ay@61 ri@98 -ght@100 cat@138", "wr -ite cat"),
        ("-a@96 -b@98 -c@100 -d@102", "-b@98 -c@100 -d@102 -e@104", "-a -b -c -d -e"),
        ("write@100", "right@99", "right"),
        ("a@90", "a@110", "a a"),
    ],
)
def test_pieces_that_differ_round_a_seam(earlier, later, wanted):
    tokens = parse(earlier)
    extend_at_seam(tokens, parse(later), start=60, seam=100)
    assert [token.text for token in tokens] == wanted.split()


def fitted(samples, times):
    meter, words = LoudnessMeter(RATE, 160), [PlacedWord("a", *x, 1.0) for x in times]
    for block in np.split(samples, [1000, 1001]):
        meter.push(block)
    meter.finish().fit(words, 1000 * len(samples) // RATE)
    return [(word.start, word.end) for word in words]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([(160, 880)], [(200, 800)]),
        ([(200, 640)], [(200, 800)]),
        ([(200, 240)], [(200, 560)]),
        ([(200, 240), (251, 252), (252, 800)], [(200, 251), (251, 252), (252, 800)]),
        ([(880, 960)], [(880, 960)]),
    ],
)
def test_the_edges_of_words_follow_the_sound(given, wanted):
    """The sound lasts from 200 to 800 ms."""
    samples = np.zeros(RATE, np.float32)
    samples[3200:12800] = np.sin(np.arange(9600))
    assert fitted(samples, given) == wanted


def test_a_word_does_not_linger_in_noise():
    """The noise is 30 dB below the sound, which ends at 800 ms."""
    samples = 0.02 * np.random.default_rng(0).standard_normal(2 * RATE, np.float32)
    samples[3200:12800] += np.sin(np.arange(9600))
    assert fitted(samples, [(200, 1200)]) == [(200, 920)]
