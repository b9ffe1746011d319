"""Loading models, and their encoder's frames beside those of transformers' own network."""

import copy
import gc
import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

from tiny_parakeet import BLANK, PAD, SYMBOLS, letter_tokenizer
from tiny_transducers import build_transducer, model_class, save_processor
from transduct.speech import Processor, Recognizer, add_tokens
from transduct.speech._model import SpeechModel, load_network
from transduct.speech._model.precision import choose_precision, has_onednn_kernels

RATE, CPU = 16000, torch.device("cpu")
KINDS = ["ParakeetTDT", "NemotronAsrStreaming", "Nemotron3_5Asr"]
needs_x86 = pytest.mark.skipif(not has_onednn_kernels(CPU), reason="int8 needs an x86 CPU")


def noise(*lengths):
    generator = np.random.default_rng(0)
    return [0.1 * generator.standard_normal(length, np.float32) for length in lengths]


def save_model(folder, kind):
    """Two blocks, with biases and statistics that are not the neutral ones."""
    encoder = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    encoder |= {"initializer_range": 0.1, "scale_input": False}
    if kind != "ParakeetTDT":
        encoder["sliding_window"] = 3  # Some rows of padding then attend to nothing.
    network = build_transducer(kind, len(SYMBOLS), BLANK, PAD, encoder)
    for name, tensor in network.state_dict().items():
        if name.endswith(("bias", "running_mean", "running_var")):
            tensor += 0.2 * torch.rand_like(tensor)
    network.save_pretrained(folder)
    save_processor(folder, kind, letter_tokenizer())
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def parakeet(folders):
    return folders["ParakeetTDT"]


@torch.no_grad()
def own_frames(network, folder, samples):
    inputs = transformers.AutoProcessor.from_pretrained(folder)(samples, sampling_rate=RATE)
    output = network.eval().get_audio_features(**inputs)
    return output.pooler_output[0, : output.attention_mask.sum()].numpy()


def error(found, wanted):
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("auto", 1e-5),
        (torch.bfloat16, 0.03),
        ("float16", 0.005),
        pytest.param("int8", 0.05, marks=needs_x86),
    ],
)
def test_frames_are_those_of_transformers_whatever_the_neighbours(folders, kind, dtype, tolerance):
    network = model_class(kind).from_pretrained(folders[kind])
    model = SpeechModel(folders[kind], "cpu", dtype)
    utterances = noise(1280, 10240, 10400, 20000, 9000, 45000, 0, 1, 200)
    model.encode(noise(15000))  # The positions that this leaves must be cut, and extended.
    together = model.encode(utterances)
    for samples, frames in zip(utterances, together, strict=True):
        assert error(model.encode([samples])[0], frames) <= tolerance / 10
        assert 1 <= len(frames) <= max(-(-len(samples) // model.frame_samples), 1) + 1
        if len(samples) >= model.frame_samples:
            assert error(frames, own_frames(network, folders[kind], samples)) <= tolerance
    assert model.encode([]) == []
    assert torch.equal(model.network.joint.head.weight, network.joint.head.weight)
    assert torch.equal(model.network.decoder.lstm.weight_hh_l0, network.decoder.lstm.weight_hh_l0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:much of the transcript")
def test_each_class_aligns(folders, kind):
    transcript = Recognizer(folders[kind]).align(noise(2 * RATE)[0], "ab cd", sampling_rate=RATE)
    assert [word.text for word in transcript.words] == ["ab", "cd"]
    assert transcript.words[-1].end <= 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_callers_modes_change_nothing(parakeet, dtype):
    model, utterances = SpeechModel(parakeet, "cpu", dtype), noise(RATE)
    with torch.inference_mode(), torch.autocast("cpu"):
        (inside,) = model.encode(utterances)
    assert gc.isenabled()
    assert np.array_equal(inside, model.encode(utterances)[0])
    assert np.array_equal(inside, SpeechModel(parakeet, "cpu", dtype).encode(utterances)[0])


def test_a_batch_is_bounded(parakeet):
    model, shapes = SpeechModel(parakeet, "cpu"), []
    subsampling = model.network.encoder.subsampling
    subsampling.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    model.encode(noise(*range(5 * RATE - 20, 5 * RATE)))
    assert shapes == [(5, 512)] * 4


@pytest.mark.parametrize("saved", [{"max_shard_size": "50KB"}, {}], ids=["shards", "whole"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_trainable_network_is_float32(parakeet, tmp_path, saved, dtype):
    wanted = transformers.ParakeetForTDT.from_pretrained(parakeet, dtype=dtype)
    wanted.save_pretrained(tmp_path, **saved)
    Processor(parakeet).save_pretrained(tmp_path)
    network = load_network(tmp_path)
    torch.testing.assert_close(network.state_dict(), wanted.float().state_dict(), rtol=0, atol=0)
    assert all(x.requires_grad for x in network.parameters())


@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        ([], {"bias": "all"}),
        ([], {"init_lora_weights": "pissa"}),  # It changes the base's weights as it loads.
        ([], {"use_dora": True, "modules_to_save": ["norm_out", "feed_forward2"]}),
        (["é", "<hash>"], {"modules_to_save": ["embedding", "head"]}),
        (["é"], {}),
    ],
)
def test_an_adapter(parakeet, tmp_path, tokens, settings):
    network, processor = load_network(parakeet), Processor(parakeet)
    add_tokens(network, processor, tokens)
    targets = ["q_proj", "relative_k_proj", "encoder_projector", "decoder_projector"]
    adapted = peft.get_peft_model(network, peft.LoraConfig(target_modules=targets, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    if tokens:
        processor.save_pretrained(tmp_path)

    seed = torch.get_rng_state()
    model, (samples,) = SpeechModel(tmp_path, "cpu"), noise(RATE)
    assert error(model.encode([samples])[0], own_frames(adapted, parakeet, samples)) < 1e-4
    assert len(model.processor.tokenizer) == model.config.vocab_size == len(SYMBOLS) + len(tokens)
    found = load_network(tmp_path).state_dict()
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(found, copy.deepcopy(adapted).merge_and_unload().state_dict())
    assert torch.equal(model.transducer.weight, found["joint.head.weight"])


def test_an_adapter_beside_its_base(parakeet, tmp_path):
    network = load_network(parakeet)
    network.save_pretrained(tmp_path)
    Processor(parakeet).save_pretrained(tmp_path)
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(network, settings)
    adapted.save_pretrained(tmp_path)
    (samples,) = noise(RATE)
    (frames,) = SpeechModel(tmp_path, "cpu").encode([samples])
    assert error(frames, own_frames(adapted, parakeet, samples)) < 1e-4


def test_an_adapter_that_does_not_fit_is_refused(parakeet, tmp_path):
    network = load_network(parakeet)
    add_tokens(network, Processor(parakeet), ["é"])
    settings = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["head"])
    peft.get_peft_model(network, settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="save the processor in the adapter's folder"):
        load_network(tmp_path)
    file = tmp_path / "adapter_config.json"
    moved = {"base_model_name_or_path": str(tmp_path / "gone")}
    file.write_text(json.dumps(json.loads(file.read_text()) | moved))
    with pytest.raises(ValueError, match=r"its base model .*gone can't be found"):
        load_network(tmp_path)


def test_refusals(parakeet):
    for dtype in ("int4", torch.float64, None):
        with pytest.raises(ValueError, match="dtype must be one of auto, float32"):
            SpeechModel(parakeet, "cpu", dtype)
    with pytest.raises(ValueError, match="int8 needs an x86 CPU"):
        SpeechModel(parakeet, "meta", "int8")
    model = SpeechModel(parakeet, "cpu", "float16")
    model.network.encoder.input_scale = 1e6
    with pytest.raises(ValueError, match="float16 is too narrow"):
        model.encode(noise(RATE))


def test_suppressed_tokens_are_never_emitted(parakeet):
    model = SpeechModel(parakeet, "cpu")
    frames = 100 * np.random.default_rng(0).standard_normal((1, 50, 12), np.float32)
    emitted = set(model.decoder().decode(frames)[0][0].tokens)
    others = set(model.decoder(suppressed=emitted).decode(frames)[0][0].tokens)
    assert emitted
    assert not emitted & others


@needs_x86
@pytest.mark.parametrize("limit", ["AVX512_CORE_VNNI", "avx512_core"])
def test_auto_takes_no_emulated_bfloat16(monkeypatch, limit):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    precision = choose_precision("auto", CPU, transformers.ParakeetEncoderConfig())
    assert precision == ("int8", torch.float32)


@needs_x86
def test_int8_does_not_saturate_without_vnni_and_bears_outliers():
    program = """
import torch
from transduct.speech._model.linear import Int8Linear
torch.manual_seed(0)
weight, rows = torch.randn(256, 1024), torch.randn(40, 1024)
rows[:, 5] = 40
rows[0] = 0
rows[1] = weight[0]
rows[2] = torch.eye(32)[0].repeat(32)  # Rotated, each is as large as int8 allows.
wanted = rows @ weight.T
errors = (Int8Linear(weight, None, torch.empty(0))(rows) - wanted).norm(dim=1)
assert (errors <= 0.03 * wanted.norm(dim=1) + 1e-6).all(), errors / wanted.norm(dim=1)
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)
