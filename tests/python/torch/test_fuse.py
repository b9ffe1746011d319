"""`fuse` on transformers' Parakeet, against the same model unfused."""

import copy
import inspect
import pickle
from functools import partial, wraps

import accelerate
import peft
import pytest
import torch
import torchaudio
import transformers
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.module_tracker import ModuleTracker

from same_step import assert_same_step
from tiny_parakeet import tiny_batch, tiny_model
from transduct.torch import fuse

KINDS = ["TDT", "RNNT"]


def pair(kind="TDT", **settings):
    return fuse(tiny_model(kind, **settings)), tiny_model(kind, **settings)


def step_of(kind="TDT", **keywords):
    return lambda model: model(**tiny_batch(kind), **keywords).loss


def is_fused(model, kind="TDT"):
    return model(**tiny_batch(kind)).logits is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduction", [None, "mean", "mean_batch", "mean_volume", "sum", "none"])
def test_same_loss_and_gradients(kind, reduction):
    keywords = {"reduction": reduction, "sigma": 0.05} if reduction else {}
    assert_same_step(*pair(kind), step_of(kind, **keywords))


@pytest.mark.parametrize("activation", ["tanh", "gelu", "silu", "swish", "leaky_relu", "linear"])
def test_activations_and_durations(activation):
    assert_same_step(*pair(hidden_act=activation, durations=[0, 1, 3]), step_of())


def test_options_bound_to_the_loss_function():
    models = pair()
    for model in models:
        model.loss_function = partial(model.loss_function, sigma=0.1, reduction="sum")
    assert_same_step(*models, step_of())


@pytest.mark.parametrize("kind", KINDS)
def test_all_else_stays(kind, tmp_path):
    model, plain, batch = tiny_model(kind).eval(), tiny_model(kind).eval(), tiny_batch(kind)
    assert fuse(model) is model
    assert type(fuse(model)).__mro__[1:].count(type(plain)) == 1
    assert repr(model) == repr(plain)
    names = [list(inspect.signature(x.forward).parameters) for x in (model, plain)]
    assert names[0] == names[1]
    output, wanted = model(**batch), plain(**batch)
    assert list(output) == [name for name in wanted if name != "logits"]
    torch.testing.assert_close(model(**batch, return_dict=False), output.to_tuple())
    del batch["labels"]
    assert torch.equal(model(**batch).logits, wanted.logits)
    del batch["decoder_input_ids"]
    assert torch.equal(model.generate(**batch).sequences, plain.generate(**batch).sequences)

    model.save_pretrained(tmp_path / "fused")
    plain.save_pretrained(tmp_path / "plain")
    files = [{x.name: x.read_bytes() for x in (tmp_path / y).iterdir()} for y in ("fused", "plain")]
    assert files[0] == files[1]
    assert not is_fused(type(plain).from_pretrained(tmp_path / "fused"), kind)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_has_its_own_weights(clone):
    model, plain = pair()
    copied = clone(model)
    torch.nn.init.zeros_(model.joint.head.weight)
    assert is_fused(copied)
    assert_same_step(copied, plain, step_of())


def test_autocast():
    def step(model):
        # oneDNN has no bfloat16 LSTM on some CPUs.
        with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False):
            return step_of()(model)

    assert_same_step(*pair(), step, tolerance=0.05)


def test_checkpointing_the_whole_model():
    def step(model):
        return torch.utils.checkpoint.checkpoint(step_of(), model, use_reentrant=False)

    assert_same_step(*pair(), step)


def test_frozen_encoder_run_beforehand():
    def step(model):
        batch = tiny_batch()
        with torch.no_grad():
            encoded = model.get_audio_features(
                batch.pop("input_features"), batch.pop("attention_mask")
            )
        return model(encoder_outputs=encoded, **batch).loss

    assert_same_step(*pair(), step)


def test_padding_never_counts_as_speech():
    model, batch = fuse(tiny_model()), tiny_batch()
    unmasked = model.get_audio_features(batch["input_features"])
    for keywords in ({"encoder_outputs": unmasked}, {"output_attention_mask": False}):
        with pytest.raises(ValueError, match="no attention_mask"):
            model(**batch, **keywords)


def test_only_a_lone_utterance_may_come_without_a_mask():
    (model, plain), batch = (x.eval() for x in pair()), tiny_batch()
    full = torch.ones_like(batch.pop("attention_mask"))
    unmasked = {"encoder_outputs": model.get_audio_features(batch["input_features"])}
    for keywords in ({}, unmasked):
        with pytest.raises(ValueError, match="several utterances has no attention_mask"):
            model(**batch, **keywords)
    lone = {name: x[:1] for name, x in batch.items()}
    wanted = plain(**lone, attention_mask=full[:1]).loss
    torch.testing.assert_close(model(**lone).loss, wanted)


def test_the_processors_padding_never_counts_as_labels():
    """transformers' RNN-T loss takes only blanks for padding, but its processor pads otherwise."""
    model, plain = (x.eval() for x in pair("RNNT"))
    torch.testing.assert_close(step_of("TDT")(model), step_of("RNNT")(plain))


def test_a_padding_token_before_a_label_is_refused():
    batch = tiny_batch()
    batch["labels"] = batch["labels"].flip(1)
    with pytest.raises(ValueError, match="blank"):
        fuse(tiny_model())(**batch)


def test_arguments_by_position():
    model, batch = fuse(tiny_model()).eval(), tiny_batch()
    *inputs, labels = batch.values()
    assert model(*inputs, None, None, None, labels).loss == model(**batch).loss
    assert torch.equal(model(*inputs).logits, tiny_model().eval()(*inputs).logits)


def halving(kind):
    return lambda module, inputs, output: output / 2 if isinstance(module, kind) else None


@pytest.mark.parametrize("kind", [torch.nn.Linear, torch.nn.ReLU])
def test_a_hook_for_all_modules_that_changes_the_joiner_is_refused(kind):
    model = fuse(tiny_model())
    with (
        register_module_forward_hook(halving(kind)),
        pytest.raises(Exception, match=r"hook.*chang"),
    ):
        step_of()(model)


def test_hooks_for_all_modules_that_leave_the_joiner_alone_run():
    with register_module_forward_hook(halving(torch.nn.Embedding)), ModuleTracker():
        assert_same_step(*pair(), step_of())


def test_a_backward_hook_for_all_modules_is_refused():
    model = tiny_model()
    hook = torch.nn.modules.module.register_module_full_backward_pre_hook(lambda *_: None)
    with hook, pytest.raises(TypeError, match="backward hook is registered for all modules"):
        fuse(model)


def test_compile():
    model, plain = pair()
    model.encoder.forward = torch.compiler.disable(model.encoder.forward)  # To save time.
    model.compile(backend="aot_eager")
    assert_same_step(model, plain, step_of())


@pytest.mark.parametrize("name", ["joint", "joint.head"])
def test_a_compiled_part_of_the_joiner(name):
    model, plain = tiny_model().eval(), tiny_model().eval()
    model.set_submodule(name, torch.compile(model.get_submodule(name), backend="eager"))
    torch.testing.assert_close(step_of()(fuse(model)), step_of()(plain))


def test_after_accelerate_has_added_its_hooks():
    model = accelerate.cpu_offload(tiny_model().eval(), torch.device("cpu"))
    plain = tiny_model().eval()
    assert is_fused(fuse(model))
    torch.testing.assert_close(step_of()(model), step_of()(plain))


def with_lora(model, **settings):
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("saved", [None, ["head"], ["joint"]])
def test_lora(fuse_first, saved):
    settings = {"target_modules": ["q_proj", "decoder_projector"], "modules_to_save": saved}
    if fuse_first:
        model = with_lora(fuse(tiny_model()), **settings)
    else:
        model = fuse(with_lora(tiny_model(), **settings))
    assert_same_step(model, with_lora(tiny_model(), **settings), step_of())
    assert is_fused(model)


def test_an_adapter_on_the_output_layer_is_refused():
    with pytest.raises(TypeError, match="exclude_modules"):
        fuse(with_lora(tiny_model(), target_modules="all-linear"))
    adapted_later = with_lora(fuse(tiny_model()), target_modules=["head"])
    with pytest.raises(TypeError, match="exclude_modules"):
        step_of()(adapted_later)
    advised = {"exclude_modules": ["head"], "modules_to_save": ["head"]}
    models = [with_lora(x, target_modules="all-linear", **advised) for x in pair()]
    assert_same_step(*models, step_of())


@pytest.mark.parametrize("name", ["joint", "joint.head"])
def test_a_hook_on_a_wrapper_of_peft_is_refused(name):
    saved = [name.rpartition(".")[2]]
    model = with_lora(fuse(tiny_model()), target_modules=["q_proj"], modules_to_save=saved)
    model.get_base_model().get_submodule(name).register_forward_hook(lambda *x: 2 * x[-1])
    with pytest.raises(TypeError, match="ModulesToSaveWrapper has hooks"):
        step_of()(model)


def double_the_loss(model):
    own = model.loss_function
    model.loss_function = wraps(own)(lambda **keywords: 2 * own(**keywords))


class OwnForward(transformers.ParakeetForTDT):
    def forward(self, **batch):
        return super().forward(**batch).logits.mean()


def changed(change):
    model = tiny_model()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.nn.Linear(2, 2), "Linear is not a transducer"),
        (lambda: "nvidia/parakeet-tdt-0.6b-v3", "str is not a transducer"),
        (lambda: tiny_model(hidden_act="mish"), "activation is Mish"),
        (lambda: tiny_model(hidden_act="gelu_new"), "activation is NewGELU"),
        (lambda: OwnForward(tiny_model().config), "a forward of its own"),
        (lambda: changed(lambda x: setattr(x, "loss_function", print)), "loss_function"),
        (lambda: changed(lambda x: setattr(x, "forward", partial(x.forward))), "replaced"),
        (lambda: changed(double_the_loss), "loss_function"),
        (lambda: changed(lambda x: setattr(x.joint, "forward", torch.add)), "replaced"),
        (lambda: changed(lambda x: setattr(x.config, "durations", [0, 1])), "2 durations"),
        (lambda: changed(lambda x: x.joint.register_forward_hook(print)), "has hooks"),
    ],
)
def test_refusals(make, reason):
    model = make()
    own_class = type(model)
    with pytest.raises(TypeError, match=f"{reason}.*JointRNNTLoss"):
        fuse(model)
    assert type(model) is own_class


def test_torchaudio_is_refused():
    parts = torchaudio.models.rnnt
    model = parts.RNNT(torch.nn.Identity(), parts._Predictor(5, 4, 4, 1, 4), parts._Joiner(4, 5))
    with pytest.raises(TypeError, match=r"returns logits.*JointRNNTLoss"):
        fuse(model)
