"""In a fused model, a norm whose parameters are frozen acts as in `eval()`."""

import copy
import pickle

import pytest
import torch

from same_step import assert_same_step
from tiny_parakeet import tiny_batch, tiny_model
from transduct.torch import fuse


def step(model):
    return model(**tiny_batch()).loss


def encode(model):
    batch = tiny_batch()
    return model.get_audio_features(batch["input_features"], batch["attention_mask"]).pooler_output


def changes_the_encoder(model, run=step):
    before = copy.deepcopy(model.encoder.state_dict())
    run(model).sum().backward()
    return any(not torch.equal(x, before[name]) for name, x in model.encoder.state_dict().items())


def norm_of(model):
    return model.encoder.layers[0].conv.norm


@pytest.mark.parametrize("run", [step, encode])
def test_for_as_long_as_they_are_frozen(run):
    model = fuse(tiny_model()).train()
    assert changes_the_encoder(model, run)
    model.encoder.requires_grad_(False)
    assert not changes_the_encoder(model, run)
    assert all(module.training for module in model.modules())
    norm_of(model).bias.requires_grad_(True)
    assert changes_the_encoder(model, run)
    norm_of(model).eval()
    assert not changes_the_encoder(model, run)


@pytest.mark.parametrize("how", ["eager", "checkpointed", "reentrant", "compiled"])
def test_the_step_is_that_of_a_norm_in_evaluation_mode(how):
    """The rest of the encoder is trained, so checkpointing runs the norm again in backward."""
    models = fuse(tiny_model()), tiny_model()
    for model in models:
        norm_of(model).requires_grad_(False)
        if how in ("checkpointed", "reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "compiled":
        models[0].encoder.layers[0].conv.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(*models, step)
    assert not changes_the_encoder(models[0])
    norm_of(models[0]).requires_grad_(True)
    torch.compiler.reset()  # PyTorch 2.9 does not compile anew when a parameter is unfrozen.
    assert changes_the_encoder(models[0])


def with_a_new_norm(model):
    model.encoder.layers[0].conv.norm = torch.nn.BatchNorm1d(16)
    return model.train()


def with_a_new_encoder(model):
    model.encoder = tiny_model().encoder
    return model


def with_a_norm_without_parameters(model):
    model.encoder.layers[0].conv.norm = torch.nn.InstanceNorm1d(16, track_running_stats=True)
    return copy.deepcopy(model.train())


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
        with_a_new_norm,
        with_a_new_encoder,
        with_a_norm_without_parameters,
    ],
)
def test_copies_and_new_norms(change):
    model = change(fuse(tiny_model()))
    assert changes_the_encoder(model)
    model.encoder.requires_grad_(False)
    assert not changes_the_encoder(model)


def test_weight_averaging_leaves_its_statistics():
    model = fuse(tiny_model())
    step(model)
    norm = norm_of(model).requires_grad_(False)
    before = norm.running_mean.clone()
    torch.optim.swa_utils.update_bn([torch.randn(2, 16, 5)], norm)
    assert before.any() and torch.equal(norm.running_mean, before)
    norm.reset_parameters()
    assert not norm.running_mean.any()


def test_a_norm_can_still_be_traced_symbolically():
    norm, frames = torch.nn.Sequential(norm_of(fuse(tiny_model()))), torch.randn(2, 16, 5)
    assert torch.equal(torch.fx.symbolic_trace(norm)(frames), norm(frames))


def two_layers(layerdrop):
    model = tiny_model()
    model.encoder.layers.append(copy.deepcopy(model.encoder.layers[0]))
    model.encoder.layerdrop = layerdrop
    return model


def test_the_last_layer_always_runs_and_so_do_all_of_a_frozen_encoder():
    model, calls = fuse(two_layers(1.0)), []
    for index, layer in enumerate(model.encoder.layers):
        layer.register_forward_hook(lambda *_, index=index: calls.append(index))
    for is_trained in (True, False, True):
        model.encoder.requires_grad_(is_trained)
        calls.clear()
        step(model)
        assert calls == ([1] if is_trained else [0, 1])
    assert (model.encoder.layerdrop, type(model.encoder.layers)) == (1.0, torch.nn.ModuleList)


def test_a_step_that_drops_no_layer_has_the_unfused_dropout():
    def seeded(model):
        torch.manual_seed(0)
        return step(model)

    assert_same_step(fuse(two_layers(1e-6)), two_layers(1e-6), seeded)
