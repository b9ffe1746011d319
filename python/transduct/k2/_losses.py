"""The losses of a joiner's logits, whole or pruned.

The package's docstring explains B, S, C, `boundary` and `return_grad`. The functions of
`_logprobs.py` that take logits share the checks that are here.
"""

from torch import Tensor

from transduct.k2._checks import (
    Boundary,
    between,
    check_boundary,
    check_ranges,
    check_symbols,
    check_tensor,
    labels_of,
)
from transduct.k2._lattice import Result, lattice_loss


def check_whole(logits: Tensor, symbols: Tensor, boundary: Tensor | None) -> Boundary:
    """Check the shapes for a whole joiner's logits, and return the boundary."""
    check_tensor(logits, "logits", "[B, T, S+1, C]", (None,) * 4)
    batch, frames = logits.shape[:2]
    labels = labels_of(logits, "logits", 2)
    check_tensor(symbols, "symbols", "[B, S]", (batch, labels), integers=True)
    return check_boundary(boundary, batch, labels, frames, logits.device)


def check_pruned(
    logits: Tensor, symbols: Tensor, ranges: Tensor, boundary: Tensor | None
) -> tuple[Boundary, Tensor]:
    """Check pruned logits' shapes. Returns the boundary, and the ranges on the logits' device."""
    check_tensor(logits, "logits", "[B, T, s_range, C]", (None,) * 4)
    batch, frames, width, _ = logits.shape
    check_tensor(symbols, "symbols", "[B, S]", (batch, None), integers=True)
    check_tensor(ranges, "ranges", "[B, T, s_range]", (batch, frames, width), integers=True)
    if width == 0:
        raise ValueError("ranges has no columns")
    bounds = check_boundary(boundary, batch, symbols.shape[1], frames, logits.device)
    used = between(bounds.first_frame, bounds.end_frame, frames)
    return bounds, check_ranges(ranges.to(logits.device), symbols.shape[1], used)


def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float | Tensor = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
    fused_log_softmax: bool = True,
) -> Result:
    """The loss of `[B, T, S+1, C]` logits for `[B, S]` symbols.

    Args:
        fused_log_softmax: If false, `logits` are log-probabilities.
    """
    bounds = check_whole(logits, symbols, boundary)
    symbols, blank = check_symbols(symbols, termination_symbol, logits.shape[3], bounds)
    return lattice_loss(
        logits,
        symbols,
        blank,
        bounds,
        rnnt_type,
        delay_penalty,
        reduction,
        return_grad,
        normalise=fused_log_softmax,
    )


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float | Tensor = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
    use_hat_loss: bool = False,
    fused_log_softmax: bool = True,
) -> Result:
    """The loss over the paths that stay within `ranges`.

    Args:
        logits: `[B, T, s_range, C]`: the joiner's output at the columns that `ranges` names.
        symbols: `[B, S]`.
        ranges: `[B, T, s_range]`, from `get_rnnt_prune_ranges`.
        use_hat_loss: P(blank) is the sigmoid of its logit; the labels share the rest by softmax.
        fused_log_softmax: If false, `logits` are log-probabilities.
    """
    bounds, ranges = check_pruned(logits, symbols, ranges, boundary)
    classes = logits.shape[3]
    symbols, blank = check_symbols(symbols, termination_symbol, classes, bounds, use_hat_loss)
    return lattice_loss(
        logits,
        symbols,
        blank,
        bounds,
        rnnt_type,
        delay_penalty,
        reduction,
        return_grad,
        starts=ranges.amin(2),
        normalise=fused_log_softmax,
        hat=use_hat_loss,
    )
