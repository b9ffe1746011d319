"""`Decoder.from_model` against NeMo's own greedy decoding. `make test-nemo` runs this."""

import numpy as np
import pytest
import sentencepiece
import torch
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from test_fuse_nemo import MODULES, WIDTH, tiny_model

import transduct

PREDICTORS = {
    "lstm": ("RNNTDecoder", {}, {}),
    "no row for the blank": ("RNNTDecoder", {"blank_as_pad": False}, {}),
    "projected lstm": ("RNNTDecoder", {}, {"rnn_hidden_size": 2 * WIDTH}),
    "stateless": ("StatelessTransducerDecoder", {"context_size": 2}, {}),
}


@pytest.mark.parametrize(
    ("loss", "predictor"),
    [("warprnnt_numba", name) for name in PREDICTORS]
    + [("tdt_pytorch", name) for name in ("lstm", "stateless")],
)
@torch.no_grad()
def test_greedy_tokens_and_frames(loss, predictor):
    name, options, prednet = PREDICTORS[predictor]
    prednet = {"pred_hidden": WIDTH, "pred_rnn_layers": 2, **prednet}
    settings = {"decoder": {"_target_": f"{MODULES}.{name}", "prednet": prednet, **options}}
    if predictor in ("no row for the blank", "projected lstm"):  # Not for NeMo's batched search.
        settings["decoding"] = {"strategy": "greedy", "greedy": {"max_symbols": 3}}
    model = tiny_model(loss, **settings).eval()
    for name, parameter in [*model.decoder.named_parameters(), *model.joint.named_parameters()]:
        if "embed" not in name:  # The blank's row stays zero.
            parameter.normal_(std=0.5)
    encoded, lengths = torch.randn(3, WIDTH, 20), torch.tensor([20, 9, 14])
    (theirs,) = model.decoding.decoding(encoder_output=encoded, encoded_lengths=lengths)

    ours = transduct.Decoder.from_model(model).decode(model.joint.enc(encoded.mT), lengths)
    for (found,), expected in zip(ours, theirs, strict=True):
        assert found.tokens == torch.as_tensor(expected.y_sequence).tolist()
        assert found.frames == torch.as_tensor(expected.timestamp).tolist()
    assert len({token for (found,) in ours for token in found.tokens}) > 1


@torch.no_grad()
def test_a_predictors_hook_is_run():
    model = tiny_model("warprnnt_numba").eval()
    frames = model.joint.enc(torch.randn(1, 6, WIDTH))
    ((plain,),) = transduct.Decoder.from_model(model).decode(frames)
    lstm = model.decoder.prediction["dec_rnn"].lstm
    lstm.register_forward_hook(lambda module, inputs, output: (output[0] + 1, output[1]))
    ((hooked,),) = transduct.Decoder.from_model(model).decode(frames)
    assert hooked.score != pytest.approx(plain.score, abs=1e-2)


@pytest.mark.parametrize("library", ["nemo", "sentencepiece"])
def test_text_hotwords(tmp_path, library):
    size, path = 12, tmp_path / "pieces.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["ab abc cab"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
        )
    if library == "nemo":
        tokenizer = SentencePieceTokenizer(str(path))
    else:  # As it may be set up for training.
        tokenizer = sentencepiece.SentencePieceProcessor(str(path), add_bos=True, add_eos=True)
    frames = np.random.default_rng(0).normal(size=(1, 9, size + 1))
    predictor = transduct.StatelessPredictor(np.zeros((size + 1, size + 1)))

    def decode(hotword):
        options = {"hotwords": [hotword], "tokenizer": tokenizer, "hotword_boost": 5}
        return transduct.Decoder(predictor, np.eye(size + 1), blank=-1, **options).decode(frames)

    assert decode("cab ab") == decode(
        sentencepiece.SentencePieceProcessor(str(path)).encode("cab ab")
    )
    with pytest.raises(ValueError, match="can't spell the hotword 'abd'"):
        decode("abd")
