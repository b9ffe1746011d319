"""`Decoder.align`: exact on short recordings, and robust on long ones."""

import math
import random
import signal
import warnings

import numpy as np
import pytest
import torch

import planted_speech
from decoding_reference import PREDICTORS, VARIANTS, TinyModel, assert_emits
from planted_speech import UNSAID, Passage, PlantedModel
from transduct.torch import joint_rnnt_align

KINDS = [("lstm", variant) for variant in VARIANTS] + [(kind, "tdt") for kind in PREDICTORS[1:]]
each_variant = pytest.mark.parametrize("variant", planted_speech.VARIANTS)
pytestmark = pytest.mark.filterwarnings("ignore:much of the transcript")


@pytest.mark.parametrize(("kind", "variant"), KINDS)
def test_equals_the_best_of_all_paths(kind, variant):
    model = TinyModel(kind, variant)
    frames = model.frames(5 if variant in ("modified", "tdt_without_0") else 3)
    decoder = model.decoder(beam=3, hotwords=[model.labels], max_symbols=1)  # None of them applies.
    for text, paths in model.all_paths(frames, max_symbols=3).items():
        if len(text) <= 3:
            found, (score, emitted) = decoder.align(frames, text), max(paths)
            assert found.score == pytest.approx(score, abs=1e-4) and found.final == len(text)
            assert_emits(found, emitted)


def assert_is_fused_best_path(found, inputs, **options):
    wanted = joint_rnnt_align(*map(torch.as_tensor, inputs), tolerance=0, **options)
    assert found.score == pytest.approx(wanted.score.item(), rel=1e-5)
    assert found.frames == wanted.frames[0].tolist()
    assert found.durations == wanted.durations[0].tolist()
    np.testing.assert_allclose(found.confidences, wanted.confidences[0], atol=1e-4)


@pytest.mark.parametrize("labels", [4, 500])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "big_blanks"])
def test_an_untrained_model_gets_the_exact_path(variant, labels):
    model = TinyModel("stateless", variant, labels=labels, seed=labels)
    frames, tokens = model.frames(200), model.rng.choice(model.labels, 70).tolist()
    predicted = np.array([model.predict(tuple(tokens[:u])) for u in range(len(tokens) + 1)])
    inputs = frames[None], predicted[None], model.weight, model.bias, [tokens], [200], [70]
    found = model.decoder().align(frames, tokens)
    assert_is_fused_best_path(found, inputs, blank=model.blank, **model.options)


@each_variant
def test_a_band_gets_the_exact_path(variant):
    model = PlantedModel(variant)
    # The quiet passage is not decoded, so it has no anchors.
    passage = model.passage(300) + model.passage(60, loudness=9) + model.passage(300)
    assert len(passage.frames) * len(passage.tokens) > 2**20
    found = model.decoder().align(passage.frames, passage.tokens)
    options = {"blank": 0, "activation": "identity", **model.options}
    assert_is_fused_best_path(found, model.joiner_inputs(passage), **options)


def check(model, passage, most_wrong=0):
    found = model.decoder().align(passage.frames, passage.tokens)
    frames, truth, confidences = map(np.array, (found.frames, passage.truth, found.confidences))
    said = truth != UNSAID
    assert found.tokens == passage.tokens and math.isfinite(found.score)
    assert (np.diff(frames) >= 0).all() and frames[0] >= 0 and frames[-1] < len(passage.frames)
    assert (frames != truth)[said].sum() <= most_wrong
    return confidences[said], confidences[~said]


@each_variant
@pytest.mark.parametrize("place", [0, 1, 2], ids=["start", "middle", "end"])
@pytest.mark.parametrize("fault", ["unwritten", "unsaid", "replaced", "silence"])
@pytest.mark.parametrize("length", [30, 400], ids=["short", "long"])
def test_a_mismatch_spoils_only_its_own_stretch(variant, place, fault, length):
    model = PlantedModel(variant, seed=place)
    speech, text = model.passage(length).unwritten(), model.passage(length).unsaid()
    stretch = {"unwritten": speech, "unsaid": text, "replaced": speech + text}
    parts = [model.passage(length), model.passage(length)]
    parts.insert(place, stretch.get(fault) or model.silence(8 * length))
    said, unsaid = check(model, parts[0] + parts[1] + parts[2], 0 if fault == "silence" else 4)
    assert np.median(said) > 0.9 and (unsaid > 0.1).sum() <= len(unsaid) // 10


def test_repeated_passages_each_find_their_own_copy():
    model, rng = PlantedModel(), random.Random(0)
    parts = rng.choices([model.passage(40) for _ in range(3)], k=300)
    check(model, sum(parts[1:], parts[0]))
    parts[100:104] = [model.passage(40).unwritten(), *(x.unwritten() for x in parts[100:104])]
    check(model, sum(parts[1:], parts[0]), most_wrong=80)  # Equal neighbours may change places.


@pytest.mark.parametrize("fault", ["unwritten", "unsaid"])
def test_more_repeats_than_are_tried_after_a_long_mismatch(fault):
    model, rng = PlantedModel(), random.Random(1)
    parts = rng.choices([model.passage(12) for _ in range(2)], k=400)
    check(model, sum(parts, getattr(model.passage(4000), fault)()), most_wrong=2)


@each_variant
@pytest.mark.parametrize("length", [4, 300], ids=["heading", "chapter"])
def test_an_unfinished_sentence_stays_before_a_long_pause(variant, length):
    model = PlantedModel(variant)
    first = model.passage(length)
    # After this token blanks are unlikely, so the likeliest path puts it off until the pause ends.
    model.taken_away[first.tokens[-1]] -= 11 * model.codes[planted_speech.BLANK]
    passage = first + model.silence(400) + model.passage(length)
    found = model.decoder().align(passage.frames, passage.tokens)
    assert abs(np.array(found.frames) - passage.truth).max() <= 5


def test_a_long_pause_that_drags_nothing_keeps_the_exact_path():
    model = PlantedModel()
    passage = model.passage(30) + model.silence(300) + model.passage(30) + model.silence(100)
    found = model.decoder().align(passage.frames, passage.tokens)
    options = {"blank": 0, "activation": "identity", **model.options}
    assert_is_fused_best_path(found, model.joiner_inputs(passage), **options)


def test_a_few_words_in_a_long_recording_and_the_reverse():
    model = PlantedModel()
    before, words, after = model.passage(3000), model.passage(12), model.passage(2000)
    check(model, before.unwritten() + words + after.unwritten())
    check(model, before.unsaid() + words + after.unsaid(), most_wrong=2)


def test_words_that_are_spelt_otherwise_stay_between_their_neighbours():
    model = PlantedModel()
    passage = model.passage(900)
    for u in range(880, 0, -20):
        passage.tokens[u : u + 3], passage.truth[u : u + 3] = [7], [UNSAID]
    check(model, passage)


def test_the_band_widens_where_nothing_was_decoded():
    model = PlantedModel("regular")
    # Too quiet to decode even with the blank's penalty, and off the lattice's diagonal.
    quiet = model.passage(1500, loudness=9)
    passage = model.silence(700) + quiet
    found = model.decoder().align(passage.frames, passage.tokens)
    assert (np.array(found.frames) == passage.truth).mean() > 0.95


def test_with_no_anchors_the_band_follows_the_speech():
    model = PlantedModel()
    passage = model.passage(700) + model.silence(6000) + model.passage(1500)
    for u in range(0, 2200, 2):  # Every other token is another, as if in other letters.
        passage.tokens[u], passage.truth[u] = 399 - passage.tokens[u] % 2, UNSAID
    check(model, passage, most_wrong=40)


@each_variant
def test_only_a_wrong_transcript_warns(variant):
    model = PlantedModel(variant)
    right, other = model.passage(1500), model.passage(1500)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(model, right)
        faint, _ = check(model, model.passage(1, loudness=11))
        assert faint[0] < 0.1
    with pytest.warns(UserWarning, match="2 of its 2 tokens"):
        check(model, model.passage(2).unwritten() + model.passage(2).unsaid())
    with pytest.warns(UserWarning, match=r"does not seem to match.* of its 1500 tokens"):
        _, confidences = check(model, right.unwritten() + other.unsaid())
    assert np.median(confidences) < 0.01


def test_one_token_again_and_again_gets_a_path_with_its_true_score():
    model = PlantedModel("regular")
    passage = Passage(model.passage(400).frames, [7] * 400, [])
    found = model.decoder().align(passage.frames, passage.tokens)
    encoded, predicted, weight, bias, *_ = model.joiner_inputs(passage)
    # The path's blanks, one for each frame, and then its labels.
    blank_frames = np.arange(len(passage.frames))
    frames = [*blank_frames, *found.frames]
    columns = [*np.searchsorted(found.frames, blank_frames, "right"), *range(400)]
    logits = torch.tensor((encoded[0, frames] + predicted[0, columns]) @ weight.T + bias)
    scores = logits.double().log_softmax(1)
    own = scores[:-400, 0].sum() + scores[-400:, 7].sum()
    assert found.score == pytest.approx(own.item(), rel=1e-6)
    options = {"blank": 0, "activation": "identity", "tolerance": 0}
    best = joint_rnnt_align(*map(torch.as_tensor, model.joiner_inputs(passage)), **options)
    assert found.score == pytest.approx(best.score.item(), rel=1e-3)


def test_a_transcript_that_is_mostly_wrong_gets_the_exact_path():
    model = PlantedModel("regular")
    passage = model.passage(500)
    for u in range(500):
        if u % 6 != 0:
            passage.tokens[u] = int(model.rng.integers(1, planted_speech.TOKENS))
    found = model.decoder().align(passage.frames, passage.tokens)
    assert_is_fused_best_path(found, model.joiner_inputs(passage), blank=0, activation="identity")


@pytest.mark.parametrize("variant", ["regular", "tdt"])
@pytest.mark.parametrize("is_said", [True, False])
def test_a_repeated_phrase_leaves_the_spoken_tokens_in_place(variant, is_said):
    model = PlantedModel(variant)
    phrase = model.passage(3)
    loop = sum([phrase] * 50 + [model.silence(900)] + [phrase] * 150, phrase)
    middle = loop if is_said else loop.unsaid() + model.silence(500)
    check(model, model.passage(300) + middle + model.passage(300), 0 if is_said else 4)


def test_input_as_users_have_it():
    model = PlantedModel()
    passage, decoder = model.passage(20), model.decoder()
    frames, tokens = torch.tensor(passage.frames).bfloat16(), passage.tokens
    wanted = decoder.align(frames.float().numpy(), tokens)
    assert wanted.frames == passage.truth
    for encoded in (frames, frames.double().requires_grad_(), frames.T.contiguous().T):
        for labels in (torch.tensor(tokens).int(), np.array(tokens, np.uint16), iter(tokens)):
            assert decoder.align(encoded, labels) == wanted


def test_nothing_to_align():
    model = PlantedModel("regular")
    decoder, silence = model.decoder(), model.silence(5000).frames
    found = decoder.align(silence, [])
    assert found.tokens == [] and found.score == pytest.approx(0, abs=1)
    assert decoder.align(silence[:0], []).score == 0
    assert decoder.align(silence[:1], [3, 4, 5]).frames == [0, 0, 0]


def test_bad_input_is_named():
    model = PlantedModel("modified")
    frames, decoder = model.silence(600).frames, model.decoder()
    not_finite = frames.copy()
    not_finite[555, 3] = np.nan
    for arguments, message in [
        ((frames[None], [1]), r"encoder_out has shape .* must be \[T, H\]"),
        ((frames[:, 1:], [1]), "encoder_out has shape"),
        ((not_finite, [1]), "NaN or infinity in frame 555"),
        ((frames, [1, 0]), r"tokens\[1\] is 0, which is a blank"),
        ((frames, [400]), r"tokens\[0\] is 400, but there are 400 tokens"),
        ((frames, [-1]), r"tokens\[0\] is -1"),
        ((frames[:2], [1, 2, 3]), "has 2 frames, but 3 tokens need at least 3"),
        ((frames[:0], [1]), "has 0 frames"),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.align(*arguments)
    for tokens in ("words", [[1, 2]], [1.5]):
        with pytest.raises(TypeError, match="tokens must be"):
            decoder.align(frames, tokens)
    model.bias[5] = -np.inf
    with pytest.raises(ValueError, match="no path"):
        model.decoder().align(frames, [4, 5])


def test_ctrl_c_stops_it_and_leaves_the_decoder_usable():
    model = PlantedModel()
    decoder, short = model.decoder(), model.passage(20)
    long = Passage(np.tile(short.frames, (5000, 1)), model.passage(100_000).tokens, [])
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            decoder.align(long.frames, long.tokens)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert decoder.align(short.frames, short.tokens).frames == short.truth
