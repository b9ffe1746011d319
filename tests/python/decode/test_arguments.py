"""Input as users have it, bad input, limits, threads and Ctrl-C."""

import dataclasses
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import transduct
from decoding_reference import TinyModel
from transduct._decode.hotwords import hotword_tokens


@pytest.fixture
def model():
    return TinyModel(labels=5)


def test_dtypes_strides_and_frameworks(model, device):
    decoder = model.decoder(beam=2, max_symbols=2)
    rounded = torch.tensor(model.frames(2, 6)).bfloat16()
    frames = rounded.float().numpy()
    expected = decoder.decode(frames, [6, 4])
    padded = frames.copy()
    padded[1, 4:] = np.nan
    for given in (
        padded,
        frames.astype(">f8"),
        np.asfortranarray(frames),
        frames[:, ::-1].copy()[:, ::-1],
        frames.tolist(),
        rounded.to(device).requires_grad_(),
    ):
        assert decoder.decode(given, torch.tensor([6, 4], device=device)) == expected


def test_the_weights_are_copied(model):
    decoder, frames = model.decoder(), model.frames(1, 5)
    expected = decoder.decode(frames)
    model.weight[:] = model.network.embedding[:] = np.nan
    assert decoder.decode(frames) == expected


def test_a_bias_of_minus_infinity_rules_a_token_out(model):
    frames = model.frames(1, 9)
    model.bias[model.blank] -= 3
    token = model.decoder().decode(frames)[0][0].tokens[0]
    model.bias[token] = -np.inf
    assert all(token not in h.tokens for h in model.decoder(beam=9).decode(frames)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beam": 0}, ValueError, "beam is 0, but must be from 1 to 4096"),
        ({"beam": 4097}, ValueError, "beam is 4097"),
        ({"beam": 2.0}, TypeError, "beam must be an integer"),
        ({"max_symbols": 0}, ValueError, "max_symbols is 0"),
        ({"max_symbols": 1001}, ValueError, "from 1 to 1000"),
        ({"restart_after": -1}, ValueError, "restart_after is -1, but must be from 0 to 4096"),
        ({"restart_after": 1.5}, TypeError, "restart_after must be an integer"),
        ({"blank": 6}, ValueError, "blank is 6, outside the vocabulary of 6"),
        ({"topology": "constrained"}, ValueError, "decode a constrained model as modified"),
        ({"durations": [0]}, ValueError, "at least 1"),
        ({"durations": [1, 1]}, ValueError, "durations repeats 1"),
        ({"durations": [1025]}, ValueError, "the decoder's limit is 1024"),
        ({"durations": [1], "hat": True}, ValueError, "durations can't combine with hat"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"weight_dtype": np.float16}, ValueError, "weight_dtype is 'float16'"),
        ({"hotword_boost": np.nan}, ValueError, "hotword_boost is"),
        ({"hotwords": "word"}, TypeError, "list of phrases"),
        ({"hotwords": [1, 2]}, TypeError, r"hotwords\[0\] must be a sequence"),
        ({"hotwords": [b"\1\2"]}, TypeError, r"hotwords\[0\] is bytes"),
        ({"hotwords": ["word"]}, TypeError, "'word' is text, so it needs a tokenizer"),
        ({"hotwords": [[1], []]}, ValueError, r"hotwords\[1\] has 0 tokens"),
        ({"hotwords": [[1] * 65]}, ValueError, "from 1 to 64"),
        ({"hotwords": [[1]] * 100_001}, ValueError, "the limit is 100000"),
        ({"hotwords": [[4]]}, ValueError, r"hotwords\[0\] holds the token 4"),
        ({"hotwords": [[6]]}, ValueError, "holds the token 6"),
    ],
)
def test_bad_options_are_named(model, options, error, message):
    with pytest.raises(error, match=message):
        model.decoder(**options)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("lstm", {"embedding": np.ones((5, 6))}, "embedding has 5 rows, but there are 6 tokens"),
        ("lstm", {"embedding": np.ones((6, 7))}, r"layers\[0\].input.weight has shape \[84, 6\]"),
        ("lstm", {"embedding": np.full((6, 6), np.inf)}, "embedding holds NaN or infinity"),
        ("lstm", {"layers": []}, "no layers"),
        ("lstm", {"projection": None}, "needs a projection"),
        ("lstm", {"projection": (np.ones((19, 5)), np.ones(3))}, "projection.bias has shape"),
        ("lstm", {"projection": (np.ones((19, 5)), [-np.inf] * 19)}, "projection.bias holds NaN"),
        ("lstm", {"output_norm": (np.ones(19), [-np.inf] * 19)}, "output_norm.bias holds NaN"),
        ("stateless", {"convolution": np.ones((4, 4, 2))}, "does not split"),
        ("stateless", {"convolution": np.ones((4, 3, 0))}, "convolution.weight is empty"),
    ],
)
def test_bad_weights_are_named(kind, change, message):
    model = TinyModel(kind, labels=5)
    model.predictor = dataclasses.replace(model.network, **change)
    with pytest.raises(ValueError, match=message):
        model.decoder()


@pytest.mark.parametrize(
    ("frames", "lengths", "error", "message"),
    [
        (np.ones((3, 19)), None, ValueError, r"must be \[B, T, H\]"),
        (np.ones((1, 3, 18)), None, ValueError, r"must be \[any, any, 19\]"),
        (np.ones((1, 3, 19), int), None, TypeError, "encoder_out"),
        (np.ones((2, 3, 19)), [3], ValueError, "lengths has 1 entries"),
        (np.ones((2, 3, 19)), [], ValueError, "lengths has 0 entries"),
        (np.ones((2, 3, 19)), [3, 4], ValueError, r"lengths\[1\] is 4"),
        (np.ones((2, 3, 19)), [-1, 3], ValueError, r"lengths\[0\] is -1"),
        (np.full((2, 3, 19), np.nan), [0, 1], ValueError, r"encoder_out\[1\] holds NaN .* frame 0"),
        (np.full((1, 3, 19), 3e38), None, ValueError, "logits are not finite"),
    ],
)
def test_bad_frames_are_named(model, frames, lengths, error, message):
    with pytest.raises(error, match=message):
        model.decoder(activation="relu").decode(frames, lengths)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.ones((1, 18)), [0]), r"must be \[1, 19\]"),
        ((np.ones((1, 19)), []), "0 states for 1 tokens"),
        ((np.full((1, 19), np.nan), [0]), "outputs hold NaN"),
    ],
)
def test_bad_results_of_a_callback_are_named(model, result, message):
    model.predictor = lambda tokens, states: result
    with pytest.raises(ValueError, match=message):
        model.decoder().decode(model.frames(1, 2))


@pytest.mark.parametrize("unknown", [None, "<unk>"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_text_hotwords(model, wrapped, unknown):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {"a": 0, "b": 1, "ab": 2, "<unk>": 3}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("a", "b")], unk_token=unknown)
    )
    if wrapped:
        transformers = pytest.importorskip("transformers")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, unk_token=unknown
        )
    frames, options = model.frames(1, 9), {"beam": 3, "hotword_boost": 5, "tokenizer": tokenizer}
    found = model.decoder(hotwords=[" bbab\r\n", [0, 0]], **options).decode(frames)
    assert found == model.decoder(hotwords=[[1, 1, 2], [0, 0]], **options).decode(frames)
    assert found != model.decoder(**options).decode(frames)
    for hotword in ("abc", " "):
        with pytest.raises(ValueError, match=f"can't spell the hotword '{hotword}'"):
            model.decoder(hotwords=["a", hotword], **options)


def test_a_tokenizers_padding_is_no_part_of_a_hotword(model):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "<pad>": 2}, []))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.enable_padding(pad_id=2, pad_token="<pad>", length=8)
    frames, options = model.frames(1, 9), {"beam": 3, "hotword_boost": 5}
    found = model.decoder(hotwords=["ab"], tokenizer=tokenizer, **options).decode(frames)
    assert found == model.decoder(hotwords=[[0, 1]], **options).decode(frames)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hotword_is_not_cut_at_digits_that_are_added_tokens(wrapped):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "1": 1, "a": 2}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_tokens(["1", "extra"])
    if wrapped:
        transformers = pytest.importorskip("transformers")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    assert hotword_tokens(["1a", "a1a", "extra"], tokenizer) == [[0, 1, 2], [0, 2, 1, 2], [3]]


def test_a_function_as_tokenizer(model):
    with pytest.raises(ValueError, match="can't spell the hotword 'abc'"):
        model.decoder(hotwords=["ab", "abc"], tokenizer=lambda text: map("ab".index, text))


@pytest.mark.parametrize("kind", ["lstm", "callback"])
def test_threads_share_a_decoder(kind):
    model = TinyModel(kind, "tdt", labels=1500, hidden=100)
    decoder, batches = model.decoder(beam=2, max_symbols=2), list(model.frames(8, 2, 5))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decoder.decode, batches)) == [decoder.decode(x) for x in batches]


def test_ctrl_c_stops_a_long_call(model):
    model.bias[model.blank] = -50
    decoder, frame = model.decoder(beam=64, max_symbols=1000), model.frames(1, 1)
    expected = model.decoder().decode(frame)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            decoder.decode(np.broadcast_to(frame, (1, 100_000, model.hidden)))  # Hours of work.
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert time.monotonic() - start < 30
    assert model.decoder().decode(frame) == expected
    assert isinstance(decoder.stream().finish()[0], transduct.Hypothesis)
