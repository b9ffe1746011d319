"""The streaming example, whose model is that of icefall's stateless recipes."""

import runpy
from pathlib import Path

import pytest
import torch

import transduct

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/stream_stateless.py"))


def test_it_hears_what_was_said(capsys):
    EXAMPLE["main"]()
    assert f"heard 'hello world' at frames {list(range(0, 33, 3))}" in capsys.readouterr().out


@pytest.mark.parametrize("zero_padding", [False, True])
@torch.no_grad()
def test_the_predictor_is_that_of_pytorch(zero_padding):
    torch.manual_seed(0)
    model = EXAMPLE["Transducer"]()
    frames = torch.randn(1, 9, EXAMPLE["WIDTH"])
    projection = model.decoder_proj.weight, model.decoder_proj.bias
    predictor = transduct.StatelessPredictor(
        model.embedding.weight, model.conv.weight, projection, zero_padding
    )
    output = model.output_linear
    decoder = transduct.Decoder(predictor, output.weight, output.bias, blank=0, max_symbols=2)
    ((found,),) = decoder.decode(frames)

    embedded = model.embedding(torch.tensor([0, 0, *found.tokens]))
    if zero_padding:
        embedded[0] = 0
    predicted = model.decoder_proj(model.conv(embedded.T).T.relu())[:-1]
    best = output((frames[0, found.frames] + predicted).tanh()).softmax(1).max(1)
    assert found.tokens and found.tokens == best.indices.tolist()
    assert found.confidences == pytest.approx(best.values.tolist(), abs=1e-5)
