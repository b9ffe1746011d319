"""The output layers that `JointRNNTLoss` may be given, and their hooks."""

import copy

import accelerate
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
