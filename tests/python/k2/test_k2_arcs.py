"""The functions that give arcs' scores, and those that sum them, against their definitions."""

import math
import random

import pytest
import torch

import k2_reference
from k2_cases import (
    SHAPES,
    assert_close,
    boundary_of,
    case,
    converted,
    defined,
    fill_padding_with_junk,
    random_posteriors,
    results,
    with_begins,
)
from transduct import k2
from variant_reference import TOPOLOGIES, random_shapes

ARCS = {
    "rnnt_loss": k2.get_rnnt_logprobs_joint,
    "rnnt_loss_simple": k2.get_rnnt_logprobs,
    "rnnt_loss_smoothed": k2.get_rnnt_logprobs_smoothed,
    "rnnt_loss_pruned": k2.get_rnnt_logprobs_pruned,
}
BOUNDARY = torch.tensor([[0, 0, 3, 5], [1, 2, 3, 4], [2, 3, 2, 3], [0, 1, 0, 5]])


@pytest.mark.parametrize("rnnt_type", TOPOLOGIES)
@pytest.mark.parametrize("name", ARCS)
def test_arcs_summed_give_the_loss(device, name, rnnt_type):
    class InTwoSteps:
        def loss(reduction, return_grad, delay_penalty, **arguments):
            arcs = ARCS[name](**arguments)
            total, posteriors = k2.mutual_information_recursion(*arcs, arguments["boundary"], True)
            return -total, posteriors

    arguments = with_begins(name, rnnt_type) | {"delay_penalty": 0.0}
    if name == "rnnt_loss_smoothed":
        arguments |= {"lm_only_scale": 0.25, "am_only_scale": 0.125}
    wanted = defined(name, arguments)
    fill_padding_with_junk(arguments)
    assert_close(results(InTwoSteps, "loss", converted(arguments, device)), wanted)


def random_arcs(times, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (4, 3, times), (4, 4, 5)
    return [(3 * torch.randn(x, generator=generator).double()).requires_grad_() for x in shapes]


@pytest.mark.parametrize("boundary", [None, BOUNDARY], ids=["whole", "parts"])
@pytest.mark.parametrize("times", [5, 6])
def test_recursion_of_any_scores(times, boundary):
    arcs = random_arcs(times)
    wanted = k2_reference.mutual_information_recursion(*arcs, boundary)
    gradients = torch.autograd.grad(wanted.sum(), arcs)
    total, posteriors = k2.mutual_information_recursion(*arcs, boundary, return_grad=True)
    got = total, posteriors, torch.autograd.grad(total.sum(), arcs)
    torch.testing.assert_close(got, (wanted, gradients, gradients))


@pytest.mark.parametrize("times", [5, 6])
def test_joint_recursion_splits_the_total(times):
    first, second = random_arcs(times), random_arcs(times, seed=1)
    with torch.no_grad():
        second[0][0, 1, 2] = -math.inf
    sums = [x + y for x, y in zip(first, second, strict=True)]
    total = k2_reference.mutual_information_recursion(*sums, BOUNDARY)
    posteriors = torch.autograd.grad(total.sum(), sums)
    mean = sum((p * x).nansum((1, 2)) for p, x in zip(posteriors, second, strict=True))
    rows = k2.joint_mutual_information_recursion(*zip(first, second, strict=True), BOUNDARY)
    torch.testing.assert_close(rows, torch.stack([total - mean, mean]))
    got = torch.autograd.grad((rows[0] + 2 * rows[1]).sum(), first + second, create_graph=True)
    torch.testing.assert_close(got, (*posteriors, *(2 * x for x in posteriors)))
    with pytest.raises(RuntimeError, match="second derivative"):
        got[2].square().sum().backward()


def test_bad_arcs_are_named():
    px, py = random_arcs(6)
    with pytest.raises(ValueError, match="px has shape"):
        k2.mutual_information_recursion(px[..., 2:], py)
    with pytest.raises(ValueError, match=r"boundary\[0\]"):
        k2.mutual_information_recursion(px, py, BOUNDARY + 1)
    with pytest.raises(ValueError, match="terms"):
        k2.joint_mutual_information_recursion([px], [py, py])
    with pytest.raises(ValueError, match=r"px\[1\]"):
        k2.joint_mutual_information_recursion([px, px[..., 1:]], [py, py])


@pytest.mark.parametrize("rnnt_type", TOPOLOGIES[:2])
def test_ranges_by_the_earlier_rule(rnnt_type):
    rng = random.Random(rnnt_type)
    for seed in range(20):
        shapes = random_shapes(rng)
        arguments = *random_posteriors(shapes, rnnt_type, seed), boundary_of(shapes), 2 + seed % 3
        wanted = k2_reference.get_rnnt_prune_ranges(*arguments, by_visits=True)
        assert k2.get_rnnt_prune_ranges_deprecated(*arguments).equal(wanted)


@pytest.mark.parametrize("name", ["rnnt_loss", "rnnt_loss_pruned"])
def test_log_probabilities_are_not_normalised_again(name):
    arguments = case(name, SHAPES)
    scores = arguments.pop("logits").requires_grad_()
    got = getattr(k2, name)(scores, **arguments, fused_log_softmax=False)
    whole = scores
    if "ranges" in arguments:
        columns = arguments.pop("ranges")[..., None].expand_as(scores)
        whole = scores.new_full((3, 14, 7, 7), k2_reference.NEVER).scatter(2, columns, scores)
    wanted = k2_reference.loss_of_scores(whole, **arguments)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), scores)) for x in (got, wanted)))


def test_a_finite_mask_under_hat():
    logits = torch.full((1, 1, 2, 3), torch.finfo(torch.float32).min)
    logits[..., 0] = 0
    loss = k2.rnnt_loss_pruned(
        logits, torch.tensor([[1]]), torch.tensor([[[0, 1]]]), 0, use_hat_loss=True
    )
    assert loss.item() == pytest.approx(3 * math.log(2))
