"""The speech model's encoder on the simulated npu. test_simulated_devices.py runs this."""

import numpy as np
import pytest
import torch

import simulated_npu
from tiny_parakeet import save_tiny_model
from transduct.speech._model import SpeechModel


@pytest.mark.parametrize("device", ["npu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 1e-4), ("bfloat16", 0.1)])
def test_auto_takes_the_accelerator(device, dtype, tolerance, tmp_path, monkeypatch):
    # The npu's list holds the operators that we call. These are called by transformers' encoder.
    operators = simulated_npu._OPERATORS | {"sin", "cos", "glu", "_safe_softmax"}
    monkeypatch.setattr(simulated_npu, "_OPERATORS", operators)
    save_tiny_model(tmp_path)
    generator = np.random.default_rng(0)
    utterances = [generator.standard_normal(length, np.float32) for length in (9000, 10000, 16000)]
    model = SpeechModel(tmp_path, dtype=dtype)
    assert model.device.type == next(model.network.encoder.parameters()).device.type == device
    assert model.transducer.weight.device == torch.device("cpu")
    wanted = SpeechModel(tmp_path, "cpu").encode(utterances)
    for frames, reference in zip(model.encode(utterances), wanted, strict=True):
        assert np.linalg.norm(frames - reference) <= tolerance * np.linalg.norm(reference)
