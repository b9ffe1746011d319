"""`transduct.k2` on values of any spread, against a float64 softmax of every cell's own logits."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import k2_reference
from k2_cases import boundary_of
from transduct import k2
from variant_reference import DTYPES, TOPOLOGIES

SHAPES = [(5, 3), (4, 1)]
SYMBOLS, BOUNDARY = torch.tensor([[1, 2, 3], [2, 1, 1]]), boundary_of(SHAPES)
SCALES = [(0.0, 0.0), (0.25, 0.0), (0.1, 0.1), (0.0, 1.0), (1.0, 0.0), (0.75, 0.5)]
seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def log_softmax(logits):
    """A row that is all -inf stays so."""
    is_masked = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_masked, 0).log_softmax(-1).masked_fill(is_masked, -math.inf)


def defined_scores(lm, am, lm_scale, am_scale):
    """`[B, T, S+1, C]`. A symbol that either half masks stays masked at every scale."""
    joint = log_softmax(am[:, :, None] + lm[:, None])
    rows = lm.masked_fill((lm == -math.inf).all(-1, keepdim=True), 0).log_softmax(-1)
    rows = rows.clamp(min=torch.finfo(rows.dtype).min)
    log_unigram = rows.flatten(0, 1).logsumexp(0)  # Up to a constant.
    mixed = (1 - lm_scale - am_scale) * joint + lm_scale * log_softmax(lm)[:, None]
    mixed = mixed + am_scale * log_softmax(am + log_unigram)[:, :, None]
    return mixed.masked_fill(joint == -math.inf, -math.inf)


def defined_arcs(scores):
    """`(px, py)` of the modified type."""
    labels = SYMBOLS[:, None, :, None].expand(-1, scores.shape[1], -1, 1)
    return scores[:, :, :-1].gather(3, labels)[..., 0].mT, scores[..., 0].mT


def defined_loss(lm, am, scales, **options):
    scores = defined_scores(lm, am, *scales).clamp(min=k2_reference.NEVER)
    return k2_reference.loss_of_scores(scores, SYMBOLS, 0, BOUNDARY, **options)


def halves(dtype, seed, spread, offset=0.0, masked=0.0):
    """Each row favours a few symbols by multiples of `spread`, so that many logits nearly tie."""
    generator = torch.Generator().manual_seed(seed)
    for rows in (4, 5):
        levels = torch.randint(-2, 1, (2, rows, 6), generator=generator).double()
        half = levels * spread + offset + torch.randn(levels.shape, generator=generator)
        half = half.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        is_masked = torch.rand(levels.shape, generator=generator) < masked
        yield half.masked_fill(is_masked, -math.inf).to(dtype)


def with_gradients(function, *floats):
    """The results, and the gradients of a weighted sum of their finite entries."""
    leaves = [x.detach().requires_grad_() for x in floats]
    results = function(*leaves)
    weights = [torch.arange(x.numel()).view(x.shape) % 3 / 2 - 0.75 for x in results]
    total = sum((x.where(x.isfinite(), 0) * w).sum() for x, w in zip(results, weights, strict=True))
    return [x.detach() for x in results], torch.autograd.grad(total, leaves)


def assert_right(ours, defined, *floats):
    got = with_gradients(ours, *floats)
    wanted = with_gradients(defined, *(x.double() for x in floats))
    tolerance = 1e-9 if floats[0].dtype == torch.float64 else 2e-5
    for x, exact in zip((*got[0], *got[1]), (*wanted[0], *wanted[1]), strict=True):
        rounding = tolerance + torch.finfo(x.dtype).eps
        torch.testing.assert_close(x.double(), exact, rtol=rounding, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_halves_that_are_800_nats_apart(device, dtype):
    am, lm = (torch.zeros(1, rows, 5, dtype=dtype, device=device) for rows in (4, 3))
    am[..., 1] = lm[..., 2] = 800
    loss = k2.rnnt_loss_simple(lm, am, torch.tensor([[1, 2]]), 0)
    # Ten paths, each of four blanks at e^-800 / 2 and two labels at 1/2.
    assert loss.item() == pytest.approx(4 * 800 + 6 * math.log(2) - math.log(10), rel=1e-6)


@pytest.mark.parametrize("gap", [1e3, 1e9, 1e20, 1e38])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_small_loss_keeps_its_precision_at_any_gap(device, dtype, gap):
    am, lm = (torch.zeros(1, rows, 5, dtype=dtype, device=device) for rows in (4, 3))
    am[..., 0] = lm[..., 1] = gap
    loss = k2.rnnt_loss_simple(lm, am, torch.tensor([[1, 1]]), 0)
    assert loss.item() == pytest.approx(6 * math.log(2) - math.log(10), rel=1e-6)


SPREADS = st.sampled_from([0.0, 20.0, 45.0, 110.0, 240.0, 400.0, 800.0, 1e4, 1e5])
VALUES = {
    "dtype": st.sampled_from(DTYPES),
    "seed": st.integers(0, 999),
    "spread": SPREADS,
    "offset": st.sampled_from([0.0, 300.0, -1e4]),
    "masked": st.sampled_from([0.0, 0.0, 0.1, 0.7]),
}


@seeded
@given(values=st.fixed_dictionaries(VALUES), scales=st.sampled_from(SCALES))
def test_arcs(values, scales):
    assert_right(
        lambda lm, am: k2.get_rnnt_logprobs_smoothed(lm, am, SYMBOLS, 0, *scales, None, "modified"),
        lambda lm, am: defined_arcs(defined_scores(lm, am, *scales)),
        *halves(**values),
    )


@seeded
@given(values=st.fixed_dictionaries(VALUES))
def test_arcs_of_a_whole_joiner(values):
    lm, am = halves(**values)
    logits = (am[:, :, None].double() + lm[:, None]) / 2
    ranges = torch.arange(4).expand(2, 5, 4)
    for ours in (
        lambda x: k2.get_rnnt_logprobs_joint(x, SYMBOLS, 0, None, "modified"),
        lambda x: k2.get_rnnt_logprobs_pruned(x, SYMBOLS, ranges, 0, None, "modified"),
    ):
        assert_right(ours, lambda x: defined_arcs(log_softmax(x)), logits.to(am.dtype))


@seeded
@given(
    values=st.fixed_dictionaries(VALUES),
    scales=st.sampled_from(SCALES),
    rnnt_type=st.sampled_from(TOPOLOGIES),
)
def test_losses_posteriors_and_ranges(values, scales, rnnt_type):
    def ours(lm, am, **more):
        return k2.rnnt_loss_smoothed(lm, am, SYMBOLS, 0, *scales, BOUNDARY, **options, **more)

    options = {"rnnt_type": rnnt_type, "reduction": "none"}
    lm, am = halves(**values)
    assert_right(lambda *x: [ours(*x)], lambda *x: [defined_loss(*x, scales, **options)], lm, am)
    _, arcs = ours(lm, am, return_grad=True)
    exact = lm.double().requires_grad_(), am.double()
    _, wanted = defined_loss(*exact, scales, return_grad=True, **options)
    torch.testing.assert_close(arcs, wanted, check_dtype=False, rtol=0, atol=2e-5)
    # Runs that hold the same share of the paths tie, so the ranges are judged on our posteriors.
    arcs = [(x * 2**16).round() for x in arcs]
    ranges = k2.get_rnnt_prune_ranges(*arcs, BOUNDARY, 2)
    assert ranges.equal(k2_reference.get_rnnt_prune_ranges(*arcs, BOUNDARY, 2))


@pytest.fixture(scope="module")
def exported_arcs():
    """A graph, which can't choose by the values and so takes another route than an eager call."""

    class Arcs(torch.nn.Module):
        def forward(self, lm, am, *scales):
            return k2.get_rnnt_logprobs_smoothed(lm, am, SYMBOLS, 0, *scales, None, "modified")

    examples = *halves(torch.float32, 0, 0.0), torch.tensor(0.5), torch.tensor(0.5)
    return torch.export.export(Arcs(), examples).module()


@seeded
@given(values=st.fixed_dictionaries(VALUES), scales=st.sampled_from(SCALES))
def test_arcs_in_a_graph(exported_arcs, values, scales):
    scales = torch.tensor(scales)
    assert_right(
        lambda lm, am: exported_arcs(lm, am, *scales),
        lambda lm, am: defined_arcs(defined_scores(lm, am, *scales.tolist())),
        *(x.float() for x in halves(**values)),
    )


def test_a_finite_mask_does_not_count_where_its_half_has_no_share():
    lm, am = halves(torch.float32, 0, 0.0)
    masked = am.index_fill(2, torch.tensor(1), torch.finfo(am.dtype).min)
    losses = [k2.rnnt_loss_smoothed(lm, x, SYMBOLS, 0, 1.0, 0.0) for x in (am, masked)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spread", [0.0, 800.0])
def test_padding_without_a_softmax_counts_as_zeros(junk, spread):
    results = []
    for padding in (junk, 0.0):
        lm, am = halves(torch.float32, 0, spread)
        lm[1, 2:] = am[1, 4:] = padding
        (loss,), (of_lm, of_am) = with_gradients(
            lambda *x: [k2.rnnt_loss_smoothed(*x, SYMBOLS, 0, boundary=BOUNDARY)], lm, am
        )
        assert of_lm.isfinite().all()
        results.append((loss, of_lm[:, :2], of_am))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("gap", [470.0, 940.0, 960.0, 1010.0])
def test_gaps_round_the_limit_of_the_product(gap):
    lm, am = halves(torch.float64, 0, 1.0)
    am[..., 1] += gap
    lm[..., 2] += gap
    assert_right(
        lambda *x: k2.get_rnnt_logprobs_smoothed(*x, SYMBOLS, 0, 0.2, 0.1, rnnt_type="modified"),
        lambda *x: defined_arcs(defined_scores(*x, 0.2, 0.1)),
        lm,
        am,
    )


def test_cells_that_fill_many_tiles():
    lm, am = (x.repeat(1, 1, 5000) for x in halves(torch.float64, 0, 800.0))
    assert_right(
        lambda *x: k2.get_rnnt_logprobs(*x, SYMBOLS, 0, "modified"),
        lambda *x: defined_arcs(defined_scores(*x, 0.0, 0.0)),
        lm,
        am,
    )


@pytest.mark.parametrize("gap", [100.0, 800.0])
def test_one_cell_underflows_in_a_graph(exported_arcs, gap):
    lm, am = halves(torch.float32, 0, 0.0)
    lm[0, 1, 2] = am[0, 3, 4] = gap
    scales = torch.tensor([0.25, 0.0])
    assert_right(
        lambda lm, am: exported_arcs(lm, am, *scales),
        lambda lm, am: defined_arcs(defined_scores(lm, am, *scales.tolist())),
        lm,
        am,
    )


class Smoothed(torch.nn.Module):
    def forward(self, lm, am):
        return k2.rnnt_loss_smoothed(lm, am, SYMBOLS, 0, 0.25, 0.125, BOUNDARY)


def by_backward(function):
    def step(*floats):
        leaves = [x.detach().requires_grad_() for x in floats]
        loss = function(*leaves)
        return torch.autograd.grad(loss, leaves), loss

    return step


def by_func(function):
    return torch.func.grad_and_value(function, (0, 1))


def by_vmap(function):
    """Beside a member that does not underflow."""

    def step(*floats):
        stacked = map(torch.stack, zip(halves(floats[0].dtype, 0, 0.0), floats, strict=True))
        gradients, losses = torch.func.vmap(by_func(function))(*stacked)
        return tuple(x[1] for x in gradients), losses[1]

    return step


WRAPPERS = {
    "eager": by_backward,
    "compile": lambda f: by_backward(torch.compile(f, fullgraph=True, backend="aot_eager")),
    "export": lambda f: by_backward(
        torch.export.export(f, tuple(halves(torch.float32, 0, 0.0))).module()
    ),
    "func": by_func,
    "compiled func": lambda f: torch.compile(by_func(f), fullgraph=True, backend="aot_eager"),
    "vmap": by_vmap,
}


@pytest.mark.parametrize(
    ("wrapper", "autocast"),
    [("export", False), *((name, True) for name in WRAPPERS if name != "export")],
)
def test_wrapped(wrapper, autocast):
    """Under autocast too, which must not reach the products of the backward pass."""
    torch.compiler.reset()
    ours = WRAPPERS[wrapper](Smoothed())
    defined = by_backward(lambda *x: defined_loss(*x, (0.25, 0.125)))
    for seed, (spread, masked) in enumerate(
        [(0, 0), (800, 0), (1e5, 0), (400, 0.02), (45, 0), (110, 0.02)]
    ):
        lm, am = halves(torch.float32, seed, spread, masked=masked)
        wanted = defined(lm.double(), am.double())
        assert wanted[1].isfinite()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            got = ours(lm, am)
        torch.testing.assert_close(got, wanted, check_dtype=False, rtol=2e-5, atol=2e-5)


def test_compiled_under_autocast_on_a_device_without_kernels(monkeypatch):
    """Such a device breaks the graph at the lattice, but the products before it are compiled."""
    monkeypatch.setattr("transduct.k2._derivatives.has_kernels", lambda device: False)
    torch.compiler.reset()
    lm, am = halves(torch.float32, 0, 0.0)
    wanted = by_backward(Smoothed())(lm, am)
    # As in icefall, the model turns autocast off round the loss, which covers only its forward.
    model = torch.autocast("cpu", enabled=False)(Smoothed().forward)
    with torch.autocast("cpu", torch.bfloat16):
        got = by_backward(torch.compile(model, backend="aot_eager"))(lm, am)
    torch.testing.assert_close(got, wanted, rtol=2e-5, atol=2e-5)


def test_an_empty_batch_compiles():
    lm, am = (x[:0] for x in halves(torch.float32, 0, 0.0))
    compiled = torch.compile(k2.rnnt_loss_smoothed, fullgraph=True, backend="eager")
    assert compiled(lm, am, SYMBOLS[:0], 0, reduction="sum") == 0


def test_nan_is_not_hidden_by_underflow():
    lm, am = halves(torch.float32, 0, 0.0)
    lm[..., 0] = -800
    am[0, 2, 4] = math.nan
    losses = k2.rnnt_loss_smoothed(lm, am, SYMBOLS, 0, boundary=BOUNDARY, reduction="none")
    assert losses.isnan().tolist() == [True, False]


def test_the_second_derivative_of_the_arcs_is_right_or_refused():
    def ours(am):
        return k2.get_rnnt_logprobs(lm, am, SYMBOLS, 0, "modified")[1].sum()

    def defined(am):
        return defined_scores(lm, am, 0.0, 0.0)[..., 0].sum()

    def by_jacrev(function):
        return torch.func.jacrev(torch.func.jacrev(function))(am)

    def by_autograd(function):
        return torch.autograd.functional.hessian(function, am)

    def by_hessian(function):
        return torch.func.hessian(function)(am)

    for hessian in (by_jacrev, by_autograd, by_hessian):
        for dtype in (torch.float32, torch.float64):
            lm, am = halves(dtype, 0, 3.0)
            torch.testing.assert_close(hessian(ours), hessian(defined))
        lm, am = halves(torch.float64, 0, 800.0)
        with pytest.raises(RuntimeError, match="second derivative"):
            hessian(ours)
