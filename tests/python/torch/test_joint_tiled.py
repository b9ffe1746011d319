"""The fused loss from PyTorch's operators, against our kernels, which NumPy's arrays always get."""

import copy
import math
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import simulated_npu
import transduct
from planted_speech import PlantedModel
from same_step import loss_and_gradients
from transduct.torch import fuse, joint_rnnt_align, joint_rnnt_loss, joint_rnnt_occupancy
from variant_reference import (
    assert_joint_close,
    differentiate_joint,
    expected_joint,
    make_joiner,
)

pytestmark = pytest.mark.usefixtures("shortlists_at_any_size")

VARIANTS = [
    {},
    {"topology": "constrained", "fastemit_lambda": 0.5},
    {"hat": True, "delay_penalty": 0.02},
    {"durations": [0, 1, 2], "sigma": 0.05},
    {"clamp": 0.02},
    {"dropout": 0.05},
    {"blank": -1, "durations": [1, 0]},
]


@pytest.fixture(autouse=True)
def from_operators(monkeypatch):
    monkeypatch.setenv("TRANSDUCT_KERNELS", "torch")


def trained_batch(options):
    """A right transcript and a wrong one, for a joiner that is sure of what it hears."""
    generator = torch.Generator().manual_seed(0)
    frames, labels, tokens = 60, 12, 400
    width = tokens + len(options.get("durations", []))
    blank = options["blank"] % tokens
    encoded = torch.randn(2, frames, width, generator=generator)
    predicted = torch.randn(2, labels + 1, width, generator=generator) / 2
    said, targets = torch.randint(1, tokens - 1, (2, 2, labels), generator=generator)
    targets[0] = said[0]
    targets[:, 5] = targets[:, 2]  # A shortlist holds a repeated label once.
    encoded[:, :, blank] += 16
    for b in range(2):
        encoded[b, torch.arange(labels) * 4, said[b]] += 16
    bias = torch.randn(width, generator=generator) / 4
    lengths = torch.tensor([frames, frames - 7]), torch.tensor([labels, labels - 2])
    return encoded, predicted, torch.eye(width), bias, targets, *lengths


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_shortlists_give_what_our_kernels_give(device, variant):
    options = {"blank": 0, "activation": "identity", "seed": 2**63 + 1, **variant}
    batch = trained_batch(options)
    wanted_costs, wanted = transduct.joint_rnnt_loss(*(x.numpy() for x in batch), **options)
    costs, gradients = transduct.joint_rnnt_loss(*(x.to(device) for x in batch), **options)
    assert costs.cpu().numpy() == pytest.approx(wanted_costs, rel=2e-5)
    for ours, theirs in zip(gradients, map(torch.from_numpy, wanted), strict=True):
        assert ours.device.type == device
        assert (ours.cpu() - theirs).norm() <= 2e-5 * theirs.norm()


def test_a_trained_model_needs_few_of_the_products():
    model = PlantedModel("regular")
    arguments = [torch.tensor(x) for x in model.joiner_inputs(model.passage(150, loudness=19))]
    encoded, _, weight, bias = arguments[:4]
    arguments[2] = torch.cat([weight, weight.new_zeros(2000, weight.shape[1])])
    arguments[3] = torch.cat([bias, bias.new_full([2000], -30)])
    encoded.requires_grad_()
    with FlopCounterMode(display=False) as forward:
        loss = joint_rnnt_loss(*arguments, blank=0, activation="identity")
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    product = 2 * encoded.shape[1] * arguments[1].shape[1] * arguments[2].numel()
    assert 0 < forward.get_total_flops() < product / 3
    assert 0 < backward.get_total_flops() < product / 3


def test_only_reduced_rows_go_to_the_host_and_tiles_have_one_shape(device):
    if device != "npu" or "torch_npu" in sys.modules:
        pytest.skip("only the simulated npu keeps counts")
    shapes = []
    for last in (15, 7), (9, 2):  # Each batch takes one tile of 256 cells.
        joiner = make_joiner([(16, 7), last], 24, 30, device=device).leaves()
        integers = [x.cpu() for x in joiner.integers]
        with simulated_npu.counting() as forward:
            loss = joint_rnnt_loss(*joiner.floats, *integers, blank=0, tolerance=0)
        with simulated_npu.counting() as backward:
            loss.backward()
        assert (forward.bytes_to_host, backward.bytes_to_host) == (16 * 256, 0)
        assert forward.largest_result == backward.largest_result == 256 * 30
        shapes.append(forward.shapes | backward.shapes)
    assert shapes[0] == shapes[1]


def test_dropout_has_the_mask_of_our_kernels(monkeypatch):
    joiner, results = make_joiner([(40, 9), (25, 4)], 70, 30), []
    for setting in "torch", "":
        monkeypatch.setenv("TRANSDUCT_KERNELS", setting)
        torch.manual_seed(3)
        results.append(differentiate_joint(joint_rnnt_loss, joiner, blank=0, dropout=0.4))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_several_tiles_and_an_upstream_that_is_not_finite(device):
    """The last tile's padding repeats a cell, which must add nothing, even to an infinite sum."""
    joiner = make_joiner([(50, 12), (37, 6)], 24, 2100, device=device)
    upstream = torch.tensor([-0.5, 3.0])
    options = {"blank": 0, "scratch_limit": 2**21, "activation": "silu"}
    got = differentiate_joint(joint_rnnt_loss, joiner, upstream=upstream, **options)
    assert_joint_close(*got, expected_joint(joiner, "silu", upstream=upstream, blank=0))
    upstream[1] = math.inf
    again = differentiate_joint(joint_rnnt_loss, joiner, upstream=upstream, **options)
    assert torch.equal(again[1][0][0].cpu(), got[1][0][0].cpu())
    assert not again[1][2].cpu().isfinite().any()


def test_autocast_rounds_the_factors_as_our_kernels_do(monkeypatch):
    joiner, results = make_joiner([(20, 5), (9, 2)], 40, 30), []
    for setting in "torch", "":
        monkeypatch.setenv("TRANSDUCT_KERNELS", setting)
        with torch.autocast("cpu", torch.float16):  # Backward is inside too, and must not mind.
            results.append(differentiate_joint(joint_rnnt_loss, joiner, blank=0, activation="relu"))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("function", [joint_rnnt_loss, joint_rnnt_align, joint_rnnt_occupancy])
def test_compiling_breaks_the_graph_and_a_full_one_is_refused(function):
    def call(*arguments):
        return function(arguments[0] * 2, *arguments[1:], blank=0)

    joiner = make_joiner([(9, 3), (4, 1)]).leaves()
    arguments = *joiner.floats, *joiner.integers
    torch.compiler.reset()
    with pytest.raises(Exception, match="lattice on the host"):
        torch.compile(call, fullgraph=True, backend="eager")(*arguments)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(call, backend="eager")(*arguments), call(*arguments))


def test_a_changed_weight_batched_gradients_and_a_second_derivative_are_refused():
    joiner = make_joiner([(9, 3), (4, 1)]).leaves()
    loss = joint_rnnt_loss(*joiner.floats, *joiner.integers, blank=0)
    (gradient,) = torch.autograd.grad(loss, joiner.encoder, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.square().sum().backward()
    with pytest.raises(RuntimeError, match="is_grads_batched"):
        torch.autograd.grad(loss, joiner.encoder, torch.ones(2), True, is_grads_batched=True)
    joiner.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", ["TDT", "RNNT"])
def test_a_fused_model_trains_as_on_our_kernels(device, kind, monkeypatch):
    """The encoder and the predictor stay on the CPU, since they are not ours to test."""
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, f"ParakeetFor{kind}"):
        pytest.skip(f"transformers {transformers.__version__} has no ParakeetFor{kind}")
    from tiny_parakeet import tiny_batch, tiny_model

    on_kernels, batch = fuse(tiny_model(kind)), tiny_batch(kind)
    moved = copy.deepcopy(on_kernels)
    moved.joint.head.to(device)
    moved.joint.head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    loss, gradients = loss_and_gradients(moved, lambda model: model(**batch).loss)
    monkeypatch.delenv("TRANSDUCT_KERNELS")
    wanted_loss, wanted = loss_and_gradients(on_kernels, lambda model: model(**batch).loss)
    assert loss.item() == pytest.approx(wanted_loss.item(), rel=2e-5)
    assert gradients.keys() == wanted.keys()
    largest = max(x.norm() for x in wanted.values())
    assert all((gradients[name].cpu() - x).norm() <= 2e-5 * largest for name, x in wanted.items())
