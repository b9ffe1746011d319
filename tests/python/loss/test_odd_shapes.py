"""Shapes and strides that have paths of their own for speed must give the usual results."""

import numpy as np
import pytest
import torch

import transduct
from transduct._arrays.frameworks import Framework
from transduct._loss.joint import INPUT_NAMES, JointRun
from transduct._loss.keywords import check_options
from transduct.torch import joint_rnnt_align, rnnt_loss, tdt_loss

DURATIONS = [0, 1, 3]


def defined_tdt_cost(logits, labels):
    """The sum over paths of one utterance, cell by cell. Blank is 0."""
    tokens, durations = (x.log_softmax(2) for x in logits.tensor_split([-len(DURATIONS)], 2))
    frames, entering = len(logits), {(0, 0): [logits.new_zeros(())]}
    for t, u in np.ndindex(*logits.shape[:2]):
        if (t, u) not in entering:
            continue
        here = torch.stack(entering[t, u]).logsumexp(0)
        for duration, score in zip(DURATIONS, here + durations[t, u], strict=True):
            if duration > 0:
                entering.setdefault((t + duration, u), []).append(score + tokens[t, u, 0])
            if u < len(labels) and t + duration < frames:
                step = score + tokens[t, u, labels[u]]
                entering.setdefault((t + duration, u + 1), []).append(step)
    return -torch.stack(entering[frames, len(labels)]).logsumexp(0)


@pytest.mark.parametrize("symbols", [9, 19, 30, 51, 52])
def test_tdt_with_few_labels_or_few_frames(symbols):
    torch.manual_seed(symbols)
    frames, labels = [140, 70, 1, 2, 9], [0, 1, 20, 20, 2]
    logits = torch.randn(5, 140, 21, symbols, requires_grad=True)
    targets = torch.randint(1, symbols - len(DURATIONS), (5, 20))
    integers = targets, torch.tensor(frames), torch.tensor(labels)
    costs = tdt_loss(logits, *integers, blank=0, durations=DURATIONS, reduction="none")
    wanted = torch.stack(
        [
            defined_tdt_cost(logits[b, :t, : u + 1].double(), targets[b, :u])
            for b, (t, u) in enumerate(zip(frames, labels, strict=True))
        ]
    )
    torch.testing.assert_close(costs, wanted.float(), rtol=1e-6, atol=0)
    ours, defined = (torch.autograd.grad(x.sum(), logits)[0] for x in (costs, wanted))
    torch.testing.assert_close(ours, defined, rtol=0, atol=2e-6)


@pytest.mark.parametrize("symbols", [12, 24, 32, 48])
def test_short_rows_keep_the_small_terms_after_a_large_one(symbols):
    logits = torch.linspace(-19, -10, 200).view(-1, 1, 1, 1).repeat(1, 1, 1, symbols)
    logits[..., :2] = torch.tensor([0, -0.5])
    ones = torch.ones(200, dtype=torch.int64)
    costs = rnnt_loss(logits, ones.new_zeros(200, 0), ones, ones - 1, blank=0, reduction="none")
    wanted = -logits.double().log_softmax(3)[:, 0, 0, 0]
    torch.testing.assert_close(costs.double(), wanted, rtol=8e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("symbols", "hidden"), [(1100, 37), (70, 64), (15, 5)])
def test_transposed_inputs_change_no_bit(symbols, hidden, dtype):
    torch.manual_seed(0)
    floats = [torch.randn(x).to(dtype) for x in [(2, 9, hidden), (2, 4, hidden), (symbols, hidden)]]
    integers = torch.randint(1, symbols, (2, 3)), [9, 5], [3, 2]
    results = [
        transduct.joint_rnnt_loss(*given, None, *integers, blank=0)
        for given in (floats, [x.mT.contiguous().mT for x in floats])
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def trained_batch(shapes, symbols, hidden):
    """Inputs that favour one path of each utterance, as a trained model's do."""
    random = np.random.default_rng(0)
    frames, labels = np.array(shapes).T
    weight = random.normal(size=(symbols, hidden)) / hidden**0.5
    targets = random.integers(1, symbols, (len(shapes), labels.max()))
    encoded = random.normal(size=(len(shapes), frames.max(), hidden)) / 8 + 14 * weight[0]
    for b, (t, u) in enumerate(shapes):
        encoded[b, np.linspace(0, t - 1, u).astype(int)] += 14 * weight[targets[b, :u]]
    predicted = random.normal(size=(len(shapes), labels.max() + 1, hidden)) / 8
    floats = [x.astype(np.float32) for x in (encoded, predicted, weight, np.zeros(symbols))]
    return [*floats, targets, frames, labels]


@pytest.mark.parametrize(
    ("shape", "symbols", "hidden", "is_shortened"),
    [
        ((200, 18), 600, 256, True),
        ((200, 18), 64, 32, False),
        ((200, 1), 600, 256, False),
        ((10, 4), 600, 256, False),
    ],
)
def test_a_shortlist_is_used_where_it_saves_time(shape, symbols, hidden, is_shortened):
    batch, arrays = trained_batch([shape], symbols, hidden), Framework()
    inputs = dict(zip(INPUT_NAMES, batch[:4], strict=True))
    options = check_options(0, activation="identity")
    run = JointRun(arrays, inputs, arrays.integer_views(*batch[4:], None), options)
    assert (run.statistics().exact_cells < shape[0] * (shape[1] + 1)) == is_shortened


@pytest.mark.parametrize("windowed", [False, True])
def test_utterances_with_and_without_a_shortlist_share_a_batch(windowed):
    shapes = [(10, 3), (120, 30), (100, 0), (90, 25), (120, 28)]
    batch = trained_batch(shapes, 600, 256)
    batch[4][3] = batch[4][3, ::-1]  # A wrong transcript takes more rounds than the others.
    windows = np.broadcast_to([[0, 119]] * 20 + [[1, 119]] * 10, (5, 30, 2)) if windowed else None

    def results(chosen, **more):
        own = [x if i in (2, 3) else x[chosen] for i, x in enumerate(batch)]
        more |= {"blank": 0, "activation": "identity"}
        more["windows"] = torch.tensor(windows[chosen]) if windowed else None
        own = [torch.tensor(x) for x in own]
        costs, gradients = transduct.joint_rnnt_loss(*own, **more)
        return [costs, *gradients[:2], *joint_rnnt_align(*own, **more)]

    together = results(slice(None))
    torch.testing.assert_close(together, results(slice(None), tolerance=0), rtol=1e-5, atol=1e-5)
    for b in range(len(shapes)):
        wanted = [x[b : b + 1] for x in together]
        torch.testing.assert_close(results(slice(b, b + 1)), wanted, rtol=0, atol=0)
