"""Options that change from step to step, in eager mode and under `torch.compile`."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from transduct import _core
from transduct.torch import JointRNNTLoss, RNNTLoss, _schema, multiblank_loss, rnnt_loss, tdt_loss
from variant_reference import (
    assert_close,
    assert_joint_close,
    expected,
    expected_joint,
    make_batch,
    make_joiner,
)

SHAPES = [(9, 4), (7, 2)]
RESERVED = (0, 1, 2, -2, -1)
BATCH = make_batch(SHAPES, 8, RESERVED)
JOINER = make_joiner(SHAPES, symbols=8, reserved=RESERVED)
LOSSES = {
    "plain": (rnnt_loss, {}),
    "tdt": (tdt_loss, {"durations": [0, 1]}),
    "multiblank": (multiblank_loss, {"big_blank_durations": [2, 3]}),
}
FORMS = {"float": float, "float64": np.float64, "float32": np.float32, "tensor": torch.tensor}
STEPS = 10  # PyTorch gives up at the ninth compilation.


def schedule(step, has_durations):
    """Exact in float32. It starts at zero, as a warm-up does."""
    values = {"delay_penalty": step / 64, "fastemit_lambda": step / 32}
    return {**values, "sigma": step / 128} if has_durations else values


def compile_counted(function, backend="aot_eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def check_plain(loss, **options):
    logits = BATCH.logits.clone().requires_grad_()
    costs = loss(logits, *BATCH.integers)
    costs.sum().backward()
    assert_close(costs, logits.grad, expected(BATCH, blank=2, **options))


def check_fused(criterion, **options):
    joiner, layer = JOINER.leaves(), criterion.output_layer
    layer.zero_grad()
    costs = criterion(joiner.encoder, joiner.predictor, *joiner.integers)
    costs.sum().backward()
    gradients = joiner.encoder.grad, joiner.predictor.grad, layer.weight.grad, layer.bias.grad
    assert_joint_close(costs, gradients, expected_joint(JOINER, blank=2, **options))


def make_fused(**options):
    layer = torch.nn.Linear(*JOINER.weight.shape[::-1])
    layer.load_state_dict({"weight": JOINER.weight, "bias": JOINER.bias})
    return JointRNNTLoss(layer, blank=2, reduction="none", **options)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, "float") for kind in LOSSES),
        ("plain", "float32"),
        ("tdt", "tensor"),
        ("multiblank", "float64"),
    ],
)
def test_arguments_compile_at_most_twice(kind, form):
    function, fixed = LOSSES[kind]

    def loss(logits, *integers, values):
        return function(logits, *integers, blank=2, reduction="none", **fixed, **values)

    compiled, counter = compile_counted(loss)
    for step in range(STEPS):
        values = schedule(step, bool(fixed))
        given = {name: FORMS[form](value) for name, value in values.items()}
        check_plain(partial(compiled, values=given), **fixed, **values)
    check_plain(partial(loss, values=given), **fixed, **values)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("kind", "form", "backend"),
    [
        ("plain", "float", "aot_eager"),
        ("plain", "tensor", "aot_eager"),
        ("fused", "float64", "aot_eager"),
        ("fused", "tensor", "aot_eager"),
        ("fused", "float", "inductor"),
    ],
)
def test_attributes_compile_at_most_twice(kind, form, backend):
    if kind == "plain":
        criterion, check, fixed = RNNTLoss(2, reduction="none"), check_plain, {}
    else:
        fixed = {"durations": [0, 1]}
        criterion, check = make_fused(**fixed), check_fused
    compiled, counter = compile_counted(criterion, backend)
    for step in range(STEPS):
        values = schedule(step, bool(fixed))
        for name, value in values.items():
            setattr(criterion, name, FORMS[form](value))
        check(compiled, **fixed, **values)
    assert counter.frame_count <= 2


def test_backward_uses_the_value_that_forward_saw():
    weight = torch.tensor(0.5)
    criterion = RNNTLoss(2, reduction="none", fastemit_lambda=weight)

    def loss(*inputs):
        costs = criterion(*inputs)
        weight.add_(1)
        return costs

    check_plain(loss, fastemit_lambda=0.5)
    check_plain(loss, fastemit_lambda=1.5)


@pytest.mark.parametrize(
    "value", [torch.ones(2), torch.tensor(0.1, requires_grad=True), torch.tensor(1j), "0.1", None]
)
def test_what_is_no_scalar_is_named(value):
    with pytest.raises(TypeError, match="delay_penalty must be a number"):
        rnnt_loss(BATCH.logits, *BATCH.integers, blank=2, delay_penalty=value)


def test_a_bad_value_in_a_compiled_step_is_named_and_the_next_step_is_right():
    criterion = RNNTLoss(2, reduction="none", fastemit_lambda=torch.tensor(torch.nan))
    compiled, _ = compile_counted(criterion)
    with pytest.raises(ValueError, match="fastemit_lambda"):
        check_plain(compiled)
    criterion.fastemit_lambda = torch.tensor(0.5)
    check_plain(compiled, fastemit_lambda=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"delay_penalty": 0.3},
        {"fastemit_lambda": 0.3},
        {"topology": "modified"},
        {"hat": True},
        {"clamp": 0.1},
    ],
)
def test_a_setting_counts_from_the_next_call_and_shows(options):
    [(name, value)] = options.items()
    modules = RNNTLoss(2, reduction="none"), make_fused()
    for criterion, check in zip(modules, (check_plain, check_fused), strict=True):
        check(criterion)
        setattr(criterion, name, value)
        check(criterion, **options)
        assert f"{name}={value!r}" in repr(criterion)


def test_a_bad_setting_is_named_by_the_call():
    criterion = make_fused()
    criterion.activation = "mish"
    with pytest.raises(ValueError, match="activation is 'mish'"):
        check_fused(criterion)
    criterion.activation = "relu"
    check_fused(criterion, activation="relu")


def test_fused_tdt_has_one_workspace_size_whichever_way_omega_falls():
    """Inductor checks each result against the size that was traced."""
    criterion = make_fused(durations=[0, 1], omega=0.5)
    sizes = set()

    def record(saved):
        sizes.update(saved.shape if saved.dtype == torch.uint8 else ())
        return saved

    for criterion.omega in (0, 1):
        with torch.autograd.graph.saved_tensors_hooks(record, lambda saved: saved):
            criterion(JOINER.encoder, JOINER.predictor, *JOINER.integers)
    assert len(sizes) == 1


def test_a_compiled_graph_names_the_workspaces_version(monkeypatch):
    """PyTorch keys its disk cache by the graph, so other sizes must make another graph."""
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    torch.compile(rnnt_loss, backend=record, fullgraph=True)(BATCH.logits, *BATCH.integers, 2)
    assert str(_schema._workspace_version()) in graphs[0]

    class LargerWorkspaces:
        @staticmethod
        def workspace_formula(options, _float64, formula=_core.RnntCall.workspace_formula):
            return formula(options, True)

    monkeypatch.setattr(_core, "RnntCall", LargerWorkspaces)
    assert str(_schema._workspace_version()) not in graphs[0]
