"""The output layers that `JointRNNTLoss` may be given, and their hooks."""

import copy
import gc
import pickle

import accelerate
import peft
import pytest
import torch
from torch.nn.utils import prune

from transduct.torch import JointRNNTLoss, rnnt_loss
from variant_reference import make_joiner

JOINER = make_joiner([(9, 4), (7, 2)], hidden=6, symbols=5)
# Not negative, so that a clamp at zero leaves them as they are.
ENCODED, PREDICTED = JOINER.encoder.abs().requires_grad_(), JOINER.predictor.requires_grad_()


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(6, 5)


def fused(layer):
    return JointRNNTLoss(blank=0)(ENCODED, PREDICTED, *JOINER.integers, output_layer=layer)


def unfused(layer):
    logits = layer((ENCODED[:, :, None] + PREDICTED[:, None]).tanh())
    return rnnt_loss(logits, *JOINER.integers, blank=0)


def with_gradients(loss, layer):
    return loss, torch.autograd.grad(loss, [ENCODED, PREDICTED, *layer.parameters()])


HARMLESS = {
    "weight_norm": torch.nn.utils.weight_norm,
    "spectral_norm": torch.nn.utils.spectral_norm,
    "parametrised spectral_norm": torch.nn.utils.parametrizations.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "watcher": lambda layer: layer.register_forward_hook(lambda *_: None),
    "copier": lambda layer: layer.register_forward_hook(lambda _, __, out: out.double().float()),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_hooks_prepare_the_weight_once_at_each_step(layer, name, is_compiled):
    """Spectral norm's estimate moves at each call, so the twin also counts the calls."""
    twin = copy.deepcopy(layer)
    for each in (layer, twin):
        torch.manual_seed(1)
        HARMLESS[name](each)
    torch.compiler.reset()
    criterion = JointRNNTLoss(blank=0)
    if is_compiled:
        criterion = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        loss = criterion(ENCODED, PREDICTED, *JOINER.integers, output_layer=layer)
        torch.testing.assert_close(with_gradients(loss, layer), with_gradients(unfused(twin), twin))
        for parameter in (*layer.parameters(), *twin.parameters()):
            parameter.data.mul_(2).add_(0.1)


def test_offloaded_layer(layer):
    wanted = unfused(layer)
    accelerate.cpu_offload(layer, execution_device=torch.device("cpu"))
    for _ in range(2):
        assert layer.weight.is_meta
        results = [
            (x, torch.autograd.grad(x, ENCODED, retain_graph=True)) for x in (fused(layer), wanted)
        ]
        torch.testing.assert_close(*results)


def test_hook_may_copy_the_input_under_no_grad(layer):
    wanted = unfused(layer)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
    with torch.no_grad():
        torch.testing.assert_close(fused(layer), wanted)


def test_backward_hook_that_watches_runs(layer):
    wanted, seen = with_gradients(unfused(layer), layer), []
    layer.register_full_backward_hook(lambda _, __, upstream: seen.append(upstream[0].tolist()))
    torch.testing.assert_close(with_gradients(fused(layer), layer), wanted)
    assert seen == [[0.5, 0.5]]


def scale_in_place(gradient):
    gradient.data.copy_(gradient / 10)


def on_each(change):
    return lambda _, gradients, *others: tuple(change(x) for x in gradients)


def on_the_input(change):
    return lambda _, inputs: inputs[0].register_hook(change) and None


def on_the_output(change):
    return lambda _, __, output: output.register_hook(change) and None


GRADIENT_HOOKS = {
    "scale": lambda x: x.register_full_backward_hook(on_each(lambda g: g / 10)),
    "clamp that these values pass": lambda x: x.register_full_backward_pre_hook(
        on_each(lambda g: g.clamp(-9, 9))
    ),
    "in place": lambda x: x.register_full_backward_hook(on_each(lambda g: g.mul_(0.1))),
    "through data": lambda x: x.register_full_backward_hook(lambda _, g, __: scale_in_place(g[0])),
    "not full": lambda x: x.register_backward_hook(on_each(lambda g: g if g is None else g / 10)),
    "on the input": lambda x: x.register_forward_pre_hook(on_the_input(lambda g: g / 10)),
    "on the output": lambda x: x.register_forward_hook(on_the_output(lambda g: g.clamp(-9, 9))),
    "after a cast": lambda x: (
        x.register_forward_hook(lambda _, __, output: output.double()),
        x.register_forward_hook(on_the_output(lambda g: g / 10)),
    ),
}


@pytest.mark.parametrize("name", GRADIENT_HOOKS)
@pytest.mark.parametrize("encoded", [ENCODED, ENCODED.detach()], ids=["trained", "frozen"])
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_hook_that_changes_a_gradient_is_refused(layer, name, encoded):
    GRADIENT_HOOKS[name](layer)
    loss = JointRNNTLoss(blank=0)(encoded, PREDICTED, *JOINER.integers, output_layer=layer)
    with pytest.raises(RuntimeError, match=r"hook on output_layer changes a gradient.*rnnt_loss"):
        torch.autograd.grad(loss, PREDICTED)


@pytest.mark.parametrize("name", ["scale", "on the input", "on the output"])
def test_hook_that_changes_a_gradient_is_refused_in_compiled_code(layer, name):
    GRADIENT_HOOKS[name](layer)
    torch.compiler.reset()
    criterion = torch.compile(JointRNNTLoss(layer, blank=0), backend="aot_eager")
    with pytest.raises(RuntimeError, match="hook on output_layer changes"):
        torch.autograd.grad(criterion(ENCODED + 0, PREDICTED, *JOINER.integers), PREDICTED)


def test_the_callers_own_hook_on_the_costs_applies(layer):
    wanted = with_gradients(unfused(layer) / 4, layer)[1]
    HARMLESS["watcher"](layer)
    costs = JointRNNTLoss(layer, blank=0, reduction="none")(ENCODED, PREDICTED, *JOINER.integers)
    costs.register_hook(lambda gradient: gradient / 4)
    torch.testing.assert_close(with_gradients(costs.mean(), layer)[1], wanted)


def test_a_watched_layer_under_torch_func_and_batched_gradients(layer):
    def costs(encoded):
        criterion = JointRNNTLoss(blank=0, reduction="none")
        return criterion(encoded, PREDICTED, *JOINER.integers, output_layer=layer)

    wanted = torch.func.jacrev(costs)(ENCODED)
    HARMLESS["watcher"](layer)
    torch.testing.assert_close(torch.func.jacrev(costs)(ENCODED), wanted)
    (batched,) = torch.autograd.grad(costs(ENCODED), ENCODED, torch.eye(2), is_grads_batched=True)
    torch.testing.assert_close(batched, wanted)


def test_hooks_for_all_modules(layer):
    modules, wanted, seen = torch.nn.modules.module, with_gradients(unfused(layer), layer), []
    with modules.register_module_forward_hook(lambda module, *_: seen.append(module)):
        torch.testing.assert_close(with_gradients(fused(layer), layer), wanted)
    assert layer in seen
    hook = modules.register_module_forward_hook(lambda x, _, out: out / 2 if x is layer else None)
    with hook, pytest.raises(RuntimeError, match="changes its output"):
        fused(layer)
    hook = modules.register_module_forward_pre_hook(lambda x, y: y[0] / 2 if x is layer else None)
    with hook, pytest.raises(RuntimeError, match="changes its input"):
        fused(layer)
    scale = on_each(lambda g: g / 10)
    hook = modules.register_module_full_backward_pre_hook(
        lambda x, g: scale(x, g) if x is layer else None
    )
    with hook, pytest.raises(RuntimeError, match="changes a gradient"):
        with_gradients(fused(layer), layer)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_hook_that_casts_the_output_does_not_round_the_costs(layer):
    wanted = fused(layer)
    layer.register_forward_hook(lambda _, __, output: output.bfloat16())
    torch.testing.assert_close(fused(layer), wanted, rtol=0, atol=0)


CHANGES = {
    "through data": lambda x: (x.data.mul_(0.5), x)[1],
    "gradient reversal": Reverse.apply,
    "scale": lambda x: 2 * x,
    "clamp that these values pass": lambda x: x.clamp(min=0),
    "in place": lambda x: x.relu_(),
    "detach": lambda x: x.detach(),
    "rounding": lambda x: x.long().float(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("side", ["input", "output"])
def test_hook_that_changes_a_tensor_is_refused(layer, side, change):
    if side == "input":
        hook = layer.register_forward_pre_hook(lambda _, inputs: CHANGES[change](inputs[0]))
    else:
        hook = layer.register_forward_hook(lambda _, __, output: CHANGES[change](output))
    with pytest.raises(RuntimeError, match=f"hook on output_layer changes its {side}.*rnnt_loss"):
        JointRNNTLoss(layer, blank=0)(ENCODED + 0, PREDICTED, *JOINER.integers)
    hook.remove()
    torch.testing.assert_close(fused(layer), unfused(layer))


@pytest.mark.parametrize("mode", ["inference", "compiled"])
def test_hook_that_writes_is_refused_where_writes_are_not_counted(layer, mode):
    def halve(_, __, output):
        output /= 2

    layer.register_forward_hook(halve)
    torch.compiler.reset()
    loss = (
        torch.compile(fused, backend="eager") if mode == "compiled" else torch.inference_mode(fused)
    )
    with pytest.raises(RuntimeError, match="hook on output_layer changes its output"):
        loss(layer)


def test_hook_that_needs_logits_is_refused(layer):
    layer.register_forward_hook(lambda _, __, logits: logits[:, :, :, 1:])
    with pytest.raises(RuntimeError, match=r"hook on output_layer failed on the costs.*rnnt_loss"):
        fused(layer)


def test_bad_input_is_not_blamed_on_a_hook(layer):
    HARMLESS["prune"](layer)
    with pytest.raises(ValueError, match="blank"):
        JointRNNTLoss(layer, blank=9)(ENCODED, PREDICTED, *JOINER.integers)


def test_replaced_layer_is_the_one_trained(layer):
    criterion, new = JointRNNTLoss(layer, blank=0), torch.nn.Linear(6, 8)
    wanted = with_gradients(unfused(new), new)
    given = criterion(ENCODED, PREDICTED, *JOINER.integers, output_layer=new)
    torch.testing.assert_close(with_gradients(given, new), wanted)
    criterion.output_layer = new
    assigned = criterion(ENCODED, PREDICTED, *JOINER.integers)
    torch.testing.assert_close(with_gradients(assigned, new), wanted)
    assert not criterion.state_dict()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.joiner = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(6, 5))
        self.criterion = JointRNNTLoss(self.joiner[1], blank=0)

    def forward(self):
        return self.criterion(ENCODED, PREDICTED, *JOINER.integers)


COPIES = {
    "original": lambda x: x,
    "deep": copy.deepcopy,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
}


@pytest.mark.parametrize("clone", COPIES)
@pytest.mark.parametrize("replaced", ["joiner", "joiner.1"])
@pytest.mark.parametrize("was_called", [False, True])
def test_a_layer_that_the_model_has_replaced_is_refused(clone, replaced, was_called):
    model = COPIES[clone](Model())
    if was_called:
        torch.testing.assert_close(model(), unfused(model.joiner[1]))
    model.set_submodule(replaced, copy.deepcopy(model.get_submodule(replaced)))
    with pytest.raises(RuntimeError, match=r"has been replaced.*output_layer="):
        model()
    model.criterion.output_layer = model.joiner[1]
    torch.testing.assert_close(model(), unfused(model.joiner[1]))


WRAPPERS = {
    "kept elsewhere": lambda model: setattr(model.joiner, "1", torch.nn.Linear(6, 5)),
    "in a sequence": lambda model: setattr(model.joiner, "1", torch.nn.Sequential(model.joiner[1])),
    "lora": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"])),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_replaced_layer_that_is_still_held_is_refused_until_it_is_put_back(name):
    model = Model()
    wanted, old = model(), model.joiner[1]
    WRAPPERS[name](model)
    with pytest.raises(RuntimeError, match="has been replaced"):
        model()
    model.joiner[1] = old
    assert model() == wanted


@pytest.mark.parametrize("name", ["joiner", "joiner.1"])
def test_compiling_a_layer_does_not_replace_it(name):
    model = Model()
    wanted = model()
    model.set_submodule(name, torch.compile(model.get_submodule(name), backend="eager"))
    assert model() == wanted


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_layer_with_two_names_is_watched_under_both(layer, name):
    model = torch.nn.ModuleDict({"first": layer, "second": layer})
    criterion = JointRNNTLoss(layer, blank=0)
    model[name] = torch.nn.Linear(6, 5)
    with pytest.raises(RuntimeError, match="has been replaced"):
        criterion(ENCODED, PREDICTED, *JOINER.integers)


def test_assigning_a_child_does_not_visit_its_siblings(layer):
    visits = []

    class Counted(torch.nn.Identity):
        def __hash__(self):  # Any listing of the children hashes each, to skip repeats.
            visits.append(self)
            return id(self)

    criterion = JointRNNTLoss(layer, blank=0)
    torch.nn.ModuleList(Counted() for _ in range(100))
    assert len(visits) <= 100 and criterion.output_layer is layer


def test_a_criterion_made_in_compiled_code(layer):
    def loss():
        return JointRNNTLoss(layer, blank=0)(ENCODED, PREDICTED, *JOINER.integers)

    torch.compiler.reset()
    assert torch.compile(loss, backend="eager")() == loss()


def test_a_layer_that_the_model_has_deleted_is_refused_in_compiled_code():
    model = Model()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(compiled(), model())
    del model.joiner
    gc.collect()
    with pytest.raises(RuntimeError, match="has been replaced"):
        compiled()


@pytest.mark.parametrize("clone", ["deep", "pickled"])
def test_a_copy_of_the_criterion_alone_keeps_its_layer(clone):
    model = Model()
    copied = COPIES[clone](model.criterion)
    assert copied(ENCODED, PREDICTED, *JOINER.integers) == model()


def test_a_refused_assignment_keeps_the_layer(layer):
    criterion = JointRNNTLoss(layer, blank=0)
    with pytest.raises(TypeError, match="another forward"):
        criterion.output_layer = torch.nn.Tanh()
    assert criterion.output_layer is layer


def test_a_layer_is_needed():
    with pytest.raises(TypeError, match="needs an output_layer"):
        fused(None)


def test_layer_with_its_own_forward_is_refused():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match=r"Scaled has another forward.*joint_rnnt_loss"):
        JointRNNTLoss(Scaled(6, 5), blank=0)
    with pytest.raises(TypeError, match="Scaled has another forward"):
        fused(Scaled(6, 5))


def test_durations_may_be_an_iterator():
    module = JointRNNTLoss(torch.nn.Linear(6, 7), blank=0, durations=iter([0, 1]))
    inputs = ENCODED, PREDICTED, *JOINER.integers
    assert module(*inputs) == module(*inputs) < torch.inf
