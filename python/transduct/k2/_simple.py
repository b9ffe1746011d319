"""k2's simple and smoothed losses, whose joiner is only the sum `am[b, t] + lm[b, s]`.

`_scores.py` computes two log-probabilities for each cell, without forming the logits. Our ordinary
loss takes those as the vocabulary (blank, label).
"""

import torch
from torch import Tensor

from transduct.k2._checks import Boundary, check_boundary, check_symbols, check_tensor, labels_of
from transduct.k2._lattice import Result, lattice_loss
from transduct.k2._scores import smoothed_scores


def check_halves(
    lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None
) -> tuple[Boundary, torch.dtype]:
    """Check the shapes of `lm`, `am` and `symbols`. Returns the boundary and the results' dtype."""
    check_tensor(am, "am", "[B, T, C]", (None,) * 3)
    batch, frames, classes = am.shape
    check_tensor(lm, "lm", "[B, S+1, C]", (batch, None, classes))
    check_tensor(symbols, "symbols", "[B, S]", (batch, labels_of(lm, "lm", 1)), integers=True)
    if lm.device != am.device:
        raise ValueError(f"lm is on {lm.device}, but am is on {am.device}")
    bounds = check_boundary(boundary, batch, symbols.shape[1], frames, am.device)
    return bounds, torch.float64 if torch.float64 in (lm.dtype, am.dtype) else torch.float32


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float | Tensor = 0.1,
    am_only_scale: float | Tensor = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float | Tensor = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Result:
    """`rnnt_loss_simple`, with each arc's log-probability mixed with those of the two halves alone.

    Args:
        lm_only_scale: The share of `log_softmax(lm)`.
        am_only_scale: The share of `log_softmax(am + log(unigram))`. The unigram is the mean of
            `softmax(lm)` over the whole batch, padding included. At 0 the term is left out.
    """
    bounds, dtype = check_halves(lm, am, symbols, boundary)
    symbols, blank = check_symbols(symbols, termination_symbol, am.shape[2], bounds)
    scores = smoothed_scores(
        lm.to(dtype), am.to(dtype), symbols, blank, bounds, lm_only_scale, am_only_scale
    )
    return lattice_loss(
        scores,
        scores.new_ones(symbols.shape, dtype=torch.int64),  # Every label is 1, and blank is 0.
        0,
        bounds.to(scores.device),
        rnnt_type,
        delay_penalty,
        reduction,
        return_grad,
        normalise=False,
        dtype=dtype,
        device=am.device,
    )


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float | Tensor = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Result:
    """The loss of the logits `am[b, t] + lm[b, s]`, for `[B, S+1, C]` lm and `[B, T, C]` am."""
    return rnnt_loss_smoothed(
        lm,
        am,
        symbols,
        termination_symbol,
        0.0,
        0.0,
        boundary,
        rnnt_type,
        delay_penalty,
        reduction,
        return_grad,
    )
