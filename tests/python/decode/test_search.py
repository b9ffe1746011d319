"""The searches, against enumeration of all paths, a plain greedy loop and the exact loss."""

import itertools

import numpy as np
import pytest

import transduct
from decoding_reference import (
    ACTIVATIONS,
    PREDICTORS,
    VARIANTS,
    TinyModel,
    assert_emits,
    covered,
)

KINDS = [("lstm", variant) for variant in VARIANTS] + [(kind, "tdt") for kind in PREDICTORS[1:]]


@pytest.mark.parametrize("with_hotwords", [False, True])
@pytest.mark.parametrize(("kind", "variant"), KINDS)
def test_a_wide_beam_equals_enumeration(kind, variant, with_hotwords):
    model = TinyModel(kind, variant)
    frames = model.frames(5 if variant in ("modified", "tdt_without_0") else 3)
    a, b = model.labels
    hotwords = [[a, b], [b, a, b], [a, b, b, a], [b, b], [a, b]] if with_hotwords else []
    paths = model.all_paths(frames, max_symbols=2)
    totals = {text: np.logaddexp.reduce([p[0] for p in some]) for text, some in paths.items()}

    decoder = model.decoder(beam=200, max_symbols=2, hotwords=hotwords, hotword_boost=0.7)
    (found,) = decoder.decode(frames[None])
    assert sorted(tuple(h.tokens) for h in found) == sorted(totals)
    ranks = [totals[tuple(h.tokens)] + 0.7 * covered(h.tokens, hotwords) for h in found]
    assert all(first > second - 1e-4 for first, second in itertools.pairwise(ranks))
    for hypothesis in found:
        assert hypothesis.score == pytest.approx(totals[tuple(hypothesis.tokens)], abs=1e-4)
        assert_emits(hypothesis, max(paths[tuple(hypothesis.tokens)])[1])
        if len(hypothesis.tokens) <= 2:  # No path of these is cut off by max_symbols.
            loss = model.exact_loss(frames, hypothesis.tokens)
            assert hypothesis.score == pytest.approx(-loss, abs=1e-4)


@pytest.mark.parametrize("max_symbols", [1, 3])
@pytest.mark.parametrize(("kind", "variant"), KINDS)
def test_greedy_equals_a_plain_loop(kind, variant, max_symbols):
    model = TinyModel(kind, variant, labels=110, seed=1)
    frames, lengths = model.frames(3, 12), [12, 1, 7]
    found = model.decoder(max_symbols=max_symbols).decode(frames, lengths)
    for (hypothesis,), own, length in zip(found, frames, lengths, strict=True):
        assert_emits(hypothesis, model.greedy(own[:length], max_symbols))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    model = TinyModel(labels=5, activation=activation)
    frames = model.frames(4)
    model.bias[model.blank] -= 3
    expected = model.greedy(frames, 2)
    assert expected
    assert_emits(model.decoder(max_symbols=2).decode(frames[None])[0][0], expected)


@pytest.mark.parametrize("beam", [1, 2, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_score_is_above_the_exact_one(variant, beam):
    model = TinyModel("stateless", variant, labels=4, seed=beam)
    frames = model.frames(8, 8)
    decoder = model.decoder(beam=beam, max_symbols=2)
    for length, found in enumerate(decoder.decode(frames, range(1, 9)), 1):
        assert 1 <= len(found) <= beam
        for hypothesis in found:
            loss = model.exact_loss(frames[length - 1, :length], hypothesis.tokens)
            assert hypothesis.score <= -loss + 1e-4
            assert np.isfinite(hypothesis.score) or (variant, beam) == ("tdt_without_0", 1)


@pytest.mark.parametrize("variant", ["regular", "modified", "hat"])
def test_the_greedy_score_is_that_of_its_path(variant):
    model = TinyModel(variant=variant, seed=3)
    frames = model.frames(4)
    ((found,),) = model.decoder(max_symbols=1).decode(frames[None])
    paths = model.all_paths(frames, 1)[tuple(found.tokens)]
    (score,) = [score for score, emitted in paths if [e[1] for e in emitted] == found.frames]
    assert found.score == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
def test_frames_that_no_path_can_span_still_give_text(beam):
    model = TinyModel(durations=[0, 2])
    ((found,),) = model.decoder(beam=beam).decode(model.frames(1, 7))
    assert found.score == -np.inf


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("variant", ["regular", "tdt"])
def test_results_depend_on_neither_batch_nor_threads(variant, beam, dtype):
    model = TinyModel(variant=variant, labels=1500, hidden=100)
    frames, lengths = model.frames(37, 6), [b % 7 for b in range(37)]
    decoder = model.decoder(beam=beam, max_symbols=2, weight_dtype=dtype)
    threads = transduct.get_num_threads()
    try:
        transduct.set_num_threads(3)
        together = decoder.decode(frames, lengths)
        transduct.set_num_threads(1)
        alone = [decoder.decode(x[None, :n])[0] for x, n in zip(frames, lengths, strict=True)]
    finally:
        transduct.set_num_threads(threads)
    assert together == alone


def test_bfloat16_is_float32_on_rounded_weights():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    model = TinyModel("callback", labels=60)
    frames = model.frames(1, 5)
    found = model.decoder(beam=3, max_symbols=2, weight_dtype=ml_dtypes.bfloat16).decode(frames)
    assert found != model.decoder(beam=3, max_symbols=2).decode(frames)
    model.weight = model.weight.astype(np.float32).astype(ml_dtypes.bfloat16)
    assert found == model.decoder(beam=3, max_symbols=2).decode(frames)


def scripted(*frames, **options):
    """Decodes frames that give their tokens' probabilities, whatever came before. Blank is 0."""
    logits = np.full((1, len(frames), 9), -30.0)
    for row, probabilities in zip(logits[0], frames, strict=True):
        row[list(probabilities)] = np.log(list(probabilities.values()))
    predictor = transduct.StatelessPredictor(np.zeros((9, 9)))
    options |= {"blank": 0, "activation": "identity", "topology": "modified"}
    return transduct.Decoder(predictor, np.eye(9), **options).decode(logits)[0][0]


@pytest.mark.parametrize("beam", [1, 2])
def test_a_hotword_wins_a_close_call_and_its_score_has_no_boost(beam):
    found = scripted({1: 0.7, 2: 0.3}, {3: 1}, beam=beam, hotwords=[[2, 3]])
    assert found.tokens == [2, 3] and found.score == pytest.approx(np.log(0.3))


@pytest.mark.parametrize("beam", [1, 2])
def test_phrases_that_are_not_completed_leave_no_trace(beam):
    hotwords = [[2, 5, 8], [3, 5, 8], [4, 5, 8]]
    frames = {1: 0.4, 2: 0.2, 3: 0.2, 4: 0.2}, {5: 1}, {6: 1}
    assert scripted(*frames, beam=beam, hotwords=hotwords).tokens == [1, 5, 6]
    assert scripted(*frames[:2], beam=beam, hotwords=hotwords).tokens == [1, 5]


def test_old_near_ties_do_not_fill_the_beam():
    ties, filler = [{1: 0.501, 2: 0.499}] * 2, [{3: 1}] * 60
    ending = {0: 0.45, 4: 0.4, 5: 0.15}, {0: 0.5, 4: 0.4, 5: 0.1}  # 4 has two paths.
    assert scripted(*ties, *filler, *ending, beam=4).tokens[-2:] == [3, 4]


def test_the_longest_hotword_earns_its_whole_boost():
    frames = [{1: 0.99, 2: 0.01}] + [{3: 1}] * 63
    phrase = [2] + [3] * 63
    assert scripted(*frames, beam=2, hotwords=[phrase], hotword_boost=0.073).tokens == phrase
    assert scripted(*frames, beam=2, hotwords=[phrase], hotword_boost=0.071).tokens[0] == 1
