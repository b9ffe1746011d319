"""What k2's RNN-T functions are defined to give, in fp64 on the CPU, under their signatures."""

import math

import torch
from torch.nn import functional

from variant_reference import NEVER, log_probabilities, total


def loss_of_scores(
    scores,
    symbols,
    termination_symbol,
    boundary=None,
    rnnt_type="regular",
    delay_penalty=0.0,
    reduction="mean",
    return_grad=False,
):
    """Of [B, T, S+1, C] log-probabilities. The posteriors are laid out as px and py are."""
    count, frames, width, _ = scores.shape
    regular = rnnt_type == "regular"
    px = torch.zeros(count, width - 1, frames + regular, dtype=torch.float64)
    py = torch.zeros(count, width, frames, dtype=torch.float64)
    bounds = [[0, 0, width - 1, frames]] * count if boundary is None else boundary.tolist()
    costs = []
    for b, (s_begin, t_begin, s_end, t_end) in enumerate(bounds):
        cells = scores[b, t_begin:t_end, s_begin : s_end + 1]
        stay = cells[..., termination_symbol]
        emit = cells[:, range(s_end - s_begin), symbols[b, s_begin:s_end].tolist()]
        if rnnt_type == "constrained":
            emit = emit + stay[:, 1:]
        t = torch.arange(t_begin, t_end).double()[:, None]
        emit = emit + max(delay_penalty, 0) * ((t_end - 1) / 2 - t)
        arcs = (int(not regular), 1, functional.pad(emit, (0, 1), value=NEVER)), (1, 0, stay + 0)
        costs.append(-total(arcs))
        if return_grad:
            emits, stays = torch.autograd.grad(
                -costs[-1], [arc[2] for arc in arcs], retain_graph=True
            )
            px[b, s_begin:s_end, t_begin:t_end] = emits.T[:-1]
            py[b, s_begin : s_end + 1, t_begin:t_end] = stays.T
    loss = {"none": torch.clone, "mean": torch.mean, "sum": torch.sum}[reduction](
        torch.stack(costs)
    )
    return (loss, (px, py)) if return_grad else loss


def rnnt_loss(logits, *arguments, **options):
    return loss_of_scores(log_probabilities(logits), *arguments, **options)


def rnnt_loss_simple(lm, am, *arguments, **options):
    return rnnt_loss(am[:, :, None] + lm[:, None], *arguments, **options)


def rnnt_loss_smoothed(
    lm, am, symbols, termination_symbol, lm_only_scale=0.1, am_only_scale=0.1, **options
):
    """Mixes the scores of both models, of the LM alone, and of the AM with the batch's unigram."""
    scores = (1 - lm_only_scale - am_only_scale) * log_probabilities(am[:, :, None] + lm[:, None])
    scores = scores + lm_only_scale * log_probabilities(lm)[:, None]
    if am_only_scale:
        unigram = lm.softmax(-1).mean((0, 1))
        scores = scores + am_only_scale * log_probabilities(am + unigram.log())[:, :, None]
    return loss_of_scores(scores, symbols, termination_symbol, **options)


def rnnt_loss_pruned(logits, symbols, ranges, termination_symbol, use_hat_loss=False, **options):
    """The loss of a full lattice in which the cells outside `ranges` have no arcs."""
    count, frames, _, size = logits.shape
    full = logits.new_full((count, frames, symbols.shape[1] + 1, size), -math.inf)
    full = full.scatter(2, ranges.long()[..., None].expand_as(logits), logits)
    scores = log_probabilities(full, termination_symbol, hat=use_hat_loss)
    return loss_of_scores(scores, symbols, termination_symbol, **options)


def mutual_information_recursion(px, py, boundary=None):
    """Cell by cell. A label arc takes a frame if px has no more frames than py."""
    count, width, frames = py.shape
    step = int(px.shape[2] == frames)
    bounds = [[0, 0, width - 1, frames]] * count if boundary is None else boundary.tolist()
    totals = []
    for b, (s_begin, t_begin, s_end, t_end) in enumerate(bounds):
        reached = {(s_begin, t_begin): px.new_zeros(())}
        for s in range(s_begin, s_end + 1):
            for t in range(t_begin, t_end + 1):
                arcs = ((s - 1, t - step), px[b]), ((s, t - 1), py[b])
                ways = [reached[cell] + scores[cell] for cell, scores in arcs if cell in reached]
                if ways:
                    reached[s, t] = torch.stack(ways).clamp(min=NEVER).logsumexp(0)
        totals.append(reached[s_end, t_end])
    return torch.stack(totals)


def get_rnnt_prune_ranges(px_grad, py_grad, boundary, s_range, by_visits=False):
    """Each frame's band is the one that keeps most, then moved so that a path runs through all."""
    _, width, frames = py_grad.shape
    regular = px_grad.shape[2] != frames
    ends = boundary[:, 2:].tolist()
    if regular:
        s_range = max(s_range, *(math.ceil(s_end / t_end) + 1 for s_end, t_end in ends))
    s_range = min(s_range, width)
    climb = s_range - 1 if regular else 1
    ranges = []
    for emits, stays, (s_end, t_end) in zip(
        px_grad.mT.tolist(), py_grad.mT.tolist(), ends, strict=True
    ):
        starts = [max(s_end + 1 - s_range, 0)] * frames
        for t in range(t_end - 1):
            entering = [0, *emits[t]]
            kept = [
                sum(stays[t][s : s + s_range]) - entering[s] for s in range(width - s_range + 1)
            ]
            if by_visits:
                kept = [
                    sum(stays[t][s : s + s_range] + emits[t][s : s + s_range])
                    for s in range(len(kept))
                ]
            starts[t] = kept.index(max(kept))
        for t in reversed(range(frames - 1)):
            starts[t] = min(starts[t : t + 2])
        for t in reversed(range(frames - 1)):
            starts[t] = max(starts[t], starts[t + 1] - climb)
        starts = [min(start, t * climb) for t, start in enumerate(starts)]
        ranges.append([list(range(start, start + s_range)) for start in starts])
    return torch.tensor(ranges)


def do_rnnt_pruning(am, lm, ranges):
    pruned = torch.stack([states[bands] for states, bands in zip(lm, ranges, strict=True)])
    return am[:, :, None].expand(-1, -1, ranges.shape[2], -1), pruned
