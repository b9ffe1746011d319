"""`Decoder.from_model` against NeMo's own greedy decoding. `make test-nemo` runs this."""

import pytest
import torch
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
