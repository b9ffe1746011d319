"""The TDT loss of a ReLU joiner in float64, for vocabularies whose logits would not fit memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

_IMPOSSIBLE = -1e9  # A score for no path. Infinity would give autograd NaN.
_NEGLIGIBLE = 1e-18  # An occupancy whose cell's gradient is lost in float64's rounding.
_CELLS_AT_ONCE = 512


def _cost(scores: Tensor, durations: Sequence[int]) -> Tensor:
    """`scores` is `[T, U+1, 2 + D]`: log-probabilities of blank, next label and each duration."""
    frames, columns, _ = scores.shape
    rows = scores.unbind()
    # `arriving[t][u]` is the log-probability of reaching (t, u) by an arc from an earlier frame.
    arriving = [scores.new_full((columns,), _IMPOSSIBLE) for _ in range(frames + 1)]
    arriving[0][0] = 0
    for t, row in enumerate(rows):
        blank, label, *of_durations = row.unbind(1)
        alpha = arriving[t]
        if 0 in durations:  # Labels of no duration form a chain along the row.
            chain = pad((label + of_durations[durations.index(0)])[:-1].cumsum(0), (1, 0))
            alpha = chain + (alpha - chain).logcumsumexp(0)
        for duration, score in zip(durations, of_durations, strict=True):
            end = t + duration
            if duration > 0 and end <= frames:
                arriving[end] = arriving[end].logaddexp(alpha + blank + score)
            if duration > 0 and end < frames:  # A path ends with a blank.
                emitted = pad((alpha + label + score)[:-1], (1, 0), value=_IMPOSSIBLE)
                arriving[end] = arriving[end].logaddexp(emitted)
    return -arriving[frames][-1]


def tdt_backward(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    blank: int,
    durations: Sequence[int],
) -> float:
    """Return one utterance's cost, and run its backward pass.

    The gradients flow back through `encoded`, `predicted`, `weight` and `bias`.
    """
    columns, tokens = len(predicted), len(weight) - len(durations)
    next_labels = pad(labels.long(), (0, 1))

    def scores_of(cells: Tensor) -> Tensor:
        t, u = cells // columns, cells % columns
        logits = linear((encoded[t] + predicted[u]).relu(), weight, bias)
        of_tokens = logits[:, :tokens].log_softmax(1)
        symbols = torch.stack([torch.full_like(u, blank), next_labels[u]], 1)
        return torch.cat([of_tokens.gather(1, symbols), logits[:, tokens:].log_softmax(1)], 1)

    # The scores are made without a graph, and then again with one for the cells that paths visit.
    cells = torch.arange(len(encoded) * columns)
    with torch.no_grad():
        scores = torch.cat([scores_of(part) for part in cells.split(_CELLS_AT_ONCE)])
    scores.requires_grad_()
    cost = _cost(scores.view(len(encoded), columns, -1), list(durations))
    (upstream,) = torch.autograd.grad(cost, scores)
    visited = cells[upstream.abs().amax(1) > _NEGLIGIBLE]
    for part in visited.split(_CELLS_AT_ONCE):
        scores_of(part).backward(upstream[part], retain_graph=True)
    return float(cost.detach())
