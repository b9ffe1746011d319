"""The arcs' log-probabilities `(px, py)`, as `mutual_information_recursion` takes them.

As in k2 they cover the padding too, and `boundary` only closes the label arcs at `end_frame`.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from transduct._loss.options import TOPOLOGIES
from transduct._runtime.arguments import choice
from transduct.k2._checks import Boundary, between, check_boundary, check_symbols
from transduct.k2._losses import check_pruned, check_whole
from transduct.k2._operators import read_any
from transduct.k2._scores import smoothed_scores
from transduct.k2._simple import check_halves


def _symbols_with_padding(
    symbols: Tensor, termination_symbol: int, classes: int, bounds: Boundary
) -> tuple[Tensor, int]:
    """As `check_symbols`, but padding that is a valid symbol keeps its value, as in k2."""
    checked, blank = check_symbols(symbols, termination_symbol, classes, bounds)
    symbols = symbols.to(checked)
    return symbols.where((symbols >= 0) & (symbols < classes), checked), blank


def _finite_outside(scores: Tensor, rows: Tensor) -> Tensor:
    """Zero each row of padding whose softmax is NaN, which would spread to the gradients.

    `rows` marks the rows that are not padding.
    """
    has_softmax = scores.detach().amax(-1).isfinite()
    return scores.where((rows | has_softmax)[..., None], 0)


def _scores_at(
    logits: Tensor, columns: Tensor, symbols: Tensor, blank: int, bounds: Boundary
) -> Tensor:
    """`[B, T, width, 2]`: the log-probabilities of blank and of the next label.

    `columns` is `[B, T, width]`: the label position of each row of `logits`.
    """
    in_time = between(bounds.first_frame, bounds.end_frame, logits.shape[1])
    in_text = (columns >= bounds.first_label[:, None, None]) & (
        columns <= bounds.end_label[:, None, None]
    )
    inside, largest = in_time[..., None] & in_text, logits.detach().amax(3)
    has_no_arcs = inside & (largest == -math.inf)
    # A row that has no softmax would put NaN in the gradients.
    is_replaced = ~largest.isfinite() & (~inside | has_no_arcs)
    if read_any(is_replaced) is not False:  # None, in a traced graph, means perhaps.
        logits = logits.masked_fill(is_replaced[..., None], 0)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = pad(symbols, (0, 1), value=blank)[:, None].expand(-1, logits.shape[1], -1)
    labels = labels.gather(2, columns)
    pairs = torch.stack([torch.full_like(labels, blank), labels], 3)
    return logits.log_softmax(3).gather(3, pairs).masked_fill(has_no_arcs[..., None], -math.inf)


def _as_px_and_py(scores: Tensor, bounds: Boundary, rnnt_type: str) -> tuple[Tensor, Tensor]:
    """From `[B, T, S+1, 2]` scores of blank and label to k2's label arcs and blank arcs."""
    topology = TOPOLOGIES[choice(rnnt_type, "rnnt_type", TOPOLOGIES)]
    px, py = scores[:, :, :-1, 1].mT, scores[..., 0].mT
    if topology == "regular":
        times = torch.arange(scores.shape[1] + 1, device=scores.device)
        px = pad(px, (0, 1), value=-math.inf)
        px = px.masked_fill(times == bounds.end_frame[:, None, None], -math.inf)
    elif topology == "constrained":
        px = px + py[:, 1:]
    return px.contiguous(), py.contiguous()


def get_rnnt_logprobs_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float | Tensor = 0.1,
    am_only_scale: float | Tensor = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """The arcs of `rnnt_loss_smoothed`."""
    bounds, dtype = check_halves(lm, am, symbols, boundary)
    symbols, blank = _symbols_with_padding(symbols, termination_symbol, am.shape[2], bounds)
    am = _finite_outside(am, between(bounds.first_frame, bounds.end_frame, am.shape[1]))
    lm = _finite_outside(lm, between(bounds.first_label, bounds.end_label + 1, lm.shape[1]))
    # No boundary is passed on, so that the padding gets scores too.
    whole = check_boundary(None, am.shape[0], symbols.shape[1], am.shape[1], am.device)
    scores = smoothed_scores(
        lm.to(dtype), am.to(dtype), symbols, blank, whole, lm_only_scale, am_only_scale
    )
    return _as_px_and_py(scores.to(dtype).to(am.device), bounds, rnnt_type)


def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The arcs of `rnnt_loss_simple`. As in k2, `rnnt_type` comes before `boundary` only here."""
    return get_rnnt_logprobs_smoothed(
        lm, am, symbols, termination_symbol, 0.0, 0.0, boundary, rnnt_type
    )


def get_rnnt_logprobs_joint(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """The arcs of `rnnt_loss`."""
    bounds = check_whole(logits, symbols, boundary)
    symbols, blank = _symbols_with_padding(symbols, termination_symbol, logits.shape[3], bounds)
    columns = torch.arange(logits.shape[2], device=logits.device).expand(logits.shape[:3])
    return _as_px_and_py(_scores_at(logits, columns, symbols, blank, bounds), bounds, rnnt_type)


def get_rnnt_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """The arcs of `rnnt_loss_pruned`. Those of the cells outside `ranges` are -inf."""
    bounds, ranges = check_pruned(logits, symbols, ranges, boundary)
    symbols, blank = _symbols_with_padding(symbols, termination_symbol, logits.shape[3], bounds)
    columns = ranges.long().clamp(0, symbols.shape[1])  # A padding frame's may be anything.
    kept = _scores_at(logits, columns, symbols, blank, bounds)
    closed = kept.new_full((*logits.shape[:2], symbols.shape[1] + 1, 2), -math.inf)
    scores = closed.scatter(2, columns[..., None].expand_as(kept), kept)
    return _as_px_and_py(scores, bounds, rnnt_type)
