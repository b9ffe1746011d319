"""transformers' two Nemotron classes, built small with random weights."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torchaudio

import transduct
from same_decoding import assert_decodes_as_generate
from same_step import assert_same_step, loss_and_gradients
from tiny_parakeet import BLANK, PAD, SYMBOLS, tiny_batch
from tiny_transducers import random_transducer
from transduct.torch import fuse


@pytest.fixture(params=["NemotronAsrStreaming", "Nemotron3_5Asr"])
def model(request):
    return random_transducer(request.param, len(SYMBOLS), BLANK, PAD, layerdrop=0.0)


def audio_of(model):
    """With values other than the defaults for the arguments that only these models have."""
    batch, has_prompts = tiny_batch(), hasattr(model, "prompt_projector")
    audio = {name: batch[name] for name in ("input_features", "attention_mask")}
    prompts = {"prompt_ids": torch.tensor([3, 1, 2])} if has_prompts else {}
    return audio | prompts | {"num_lookahead_tokens": 1}


def step(model, padded_as="RNNT"):
    """The fused loss, or else torchaudio's on the model's own logits."""
    inputs = tiny_batch(padded_as) | audio_of(model)
    if hasattr(model, "accepts_loss_kwargs"):
        return model(**inputs).loss
    labels = inputs.pop("labels").int()
    frames = model.encoder._get_subsampling_output_length(inputs["attention_mask"].sum(1))
    counts = torch.tensor([4, 1, 3], dtype=torch.int32)
    logits = model(**inputs).logits
    total = torchaudio.functional.rnnt_loss(logits, labels, frames, counts, BLANK, reduction="sum")
    return total / counts.sum()


@pytest.mark.parametrize("padded_as", ["RNNT", "TDT"])
def test_loss_and_gradients(model, padded_as):
    assert_same_step(fuse(copy.deepcopy(model)), model, partial(step, padded_as=padded_as))


def test_all_else_stays(model):
    fused = pickle.loads(pickle.dumps(fuse(copy.deepcopy(model.eval()))))
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    inputs = tiny_batch("RNNT") | audio_of(model)
    output = fused(**inputs, use_cache=True)
    del inputs["labels"]
    wanted = model(**inputs, use_cache=True)
    assert type(output) is type(wanted)
    assert set(output) == set(wanted) - {"logits"} | {"loss"}
    assert torch.equal(fused(**inputs).logits, model(**inputs).logits)


def test_a_bound_reduction_counts_and_another_loss_is_refused(model):
    mean, _ = loss_and_gradients(fuse(model), step)
    model.loss_function = partial(model.loss_function, reduction="sum")
    torch.testing.assert_close(loss_and_gradients(model, step)[0], 8 * mean)
    model.loss_function = print
    with pytest.raises(TypeError, match="loss_function"):
        step(model)


@torch.no_grad()
def test_it_decodes_as_generate(model):
    model.eval().joint.head.bias[BLANK] += 2
    assert_decodes_as_generate(transduct.Decoder.from_model(model), model, **audio_of(model))
