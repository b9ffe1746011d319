import gc
import weakref

import numpy as np
import pytest

from decoding_reference import VARIANTS, TinyModel


@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"beam": 3, "hotwords": [[0, 1], [1, 1, 0]]}])
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_cut_gives_what_decode_gives(variant, options):
    model = TinyModel(variant=variant, labels=6, seed=2)
    model.bias[model.blanks] -= 2
    frames = model.frames(150)
    decoder = model.decoder(max_symbols=2, **options)
    (expected,) = decoder.decode(frames[None])
    for cuts in ([], range(150), np.sort(model.rng.integers(0, 151, 30))):
        stream, final = decoder.stream(), 0
        for piece in np.split(frames.copy(), cuts):
            partial = stream.push(piece)
            piece[:] = np.nan  # The stream may not read it again.
            assert final <= partial.final <= len(partial.tokens)
            assert len(partial.tokens) - partial.final <= 40
            final = partial.final
            for hypothesis in expected:
                assert partial.tokens[:final] == hypothesis.tokens[:final]
                assert partial.frames[:final] == hypothesis.frames[:final]
        assert stream.frames == 150 and final > 0
        assert stream.finish() == expected


@pytest.mark.parametrize("beam", [1, 3])
def test_an_empty_utterance_gives_an_empty_hypothesis(beam):
    model = TinyModel(variant="tdt")
    decoder = model.decoder(beam=beam)
    (found,) = decoder.stream().finish()
    assert (found.tokens, found.frames, found.score) == ([], [], 0)
    assert decoder.decode(model.frames(2, 0)) == [[found], [found]]
    assert decoder.decode(model.frames(1, 3), [0]) == [[found]]
    assert decoder.decode(model.frames(0, 3), []) == []


@pytest.mark.parametrize("beam", [1, 3])
def test_a_push_that_fails_loses_nothing(beam):
    model = TinyModel("callback", "tdt", labels=5)
    model.bias[model.blank] -= 3
    frames = model.frames(20)
    calls_left = [np.inf]

    def predictor(tokens, states):
        calls_left[0] -= 1
        if calls_left[0] < 0:
            raise KeyboardInterrupt
        return model.callback(tokens, states)

    model.predictor = predictor
    decoder = model.decoder(beam=beam, max_symbols=2)
    stream = decoder.stream()
    stream.push(frames[:6])
    with pytest.raises(ValueError, match="frames holds NaN or infinity in frame 2"):
        stream.push(np.concatenate([frames[6:8], frames[:1] * np.nan]))
    with pytest.raises(ValueError, match=r"frames has shape \[1, 20, 19\]"):
        stream.push(frames[None])
    calls_left[0] = 3
    with pytest.raises(KeyboardInterrupt):
        stream.push(frames[6:])
    calls_left[0] = np.inf
    assert stream.frames == 6
    stream.push(frames[6:])
    assert stream.finish() == stream.finish() == decoder.decode(frames[None])[0]
    with pytest.raises(ValueError, match="has finished"):
        stream.push(frames)


def test_a_stream_refuses_a_call_inside_another():
    model = TinyModel()
    model.predictor = lambda tokens, states: stream.finish()
    stream = model.decoder().stream()
    with pytest.raises(RuntimeError, match="in use"):
        stream.push(model.frames(2))


@pytest.mark.parametrize("beam", [1, 4])
def test_states_follow_the_hypotheses_not_the_frames(beam):
    class State:
        pass

    model, alive = TinyModel(labels=5), weakref.WeakSet()

    def predictor(tokens, states):
        states = [State() for _ in tokens]
        alive.update(states)
        return model.network.embedding[tokens, :1].repeat(model.hidden, 1), states

    model.predictor = predictor
    model.bias[model.blank] -= 3
    stream = model.decoder(beam=beam, max_symbols=2).stream()
    for _ in range(20):
        partial = stream.push(model.frames(30))
        assert len(alive) <= 10 * beam
    assert len(partial.tokens) > 100
    del stream
    gc.collect()
    assert not alive
