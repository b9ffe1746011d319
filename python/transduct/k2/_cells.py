"""The fallback of `_scores.py`, for lattice cells whose softmax denominator underflows there.

A cell's logits are `am[b, t] + lm[b, s]`, and the caller marks the *chosen* cells. If many are
chosen, a float64 matrix product gives those denominators that float64 can hold. Every remaining
cell gets a softmax of its own logits, which is right for any values but as slow as a whole joiner.
Those logits are formed a tile of cells at a time, and again for the gradient, so they take little
memory. The work depends on the values, so it is a custom operator, which a compiled graph can call.
"""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from transduct.k2._operators import define, with_derivative

# A denominator below this is not trusted, since terms that matter may have underflowed.
LEAST_SUM = {torch.float32: 1e-25, torch.float64: 1e-200}
_LOGITS_IN_A_TILE = 2**18
_SHARE_FOR_A_PRODUCT = 1 / 16  # The share of chosen cells above which the product is used.
# Both factors of the product are raised by so many nats, which uses the upper half of float64's
# range too. float64 underflows at exp(-708), so a term with such a factor is below
# exp(_RAISE - 708). A sum is trusted if it is 50 nats above that.
_RAISE = 300
_LEAST_RAISED_SUM = math.exp(_RAISE - 708 + 50)


def _log_softmax(logits: Tensor) -> Tensor:
    """`log_softmax` in float64, with -inf in place of NaN, as for a row that is all -inf."""
    return logits.double().log_softmax(-1).nan_to_num_(-math.inf, neginf=-math.inf)


def _raised(logits: Tensor) -> Tensor:
    """The rows in float64, each shifted so that its largest is `_RAISE`, and with -inf for NaN."""
    below = logits.double() - logits.amax(-1, keepdim=True)
    return below.add_(_RAISE).nan_to_num_(-math.inf, neginf=-math.inf)


def _are_many(chosen: Tensor) -> bool:
    """Whether the product, which serves every cell, is quicker than tiles of the chosen ones."""
    return bool(chosen.sum() > _SHARE_FOR_A_PRODUCT * chosen.numel())


class _Product:
    """The denominators of all cells. `cells` marks the chosen ones that float64 can hold."""

    def __init__(self, lm: Tensor, am: Tensor, chosen: Tensor) -> None:
        self.lm_scores, self.am_scores = _raised(lm), _raised(am)
        self.lm_terms, self.am_terms = self.lm_scores.exp(), self.am_scores.exp()
        self.sums = self.am_terms @ self.lm_terms.mT
        self.cells = chosen & (self.sums >= _LEAST_RAISED_SUM)


def _tiles(lm: Tensor, am: Tensor, chosen: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each tile: its cells' utterances, frames and columns, and their `[N, C]` log-softmax."""
    for cells in chosen.nonzero().split(max(_LOGITS_IN_A_TILE // am.shape[2], 1)):
        b, t, s = cells.unbind(1)
        # The modulo serves an `lm` of one row, which all columns share.
        yield b, t, s, _log_softmax(am[b, t].double() + lm[b, s % lm.shape[1]])


def _in_each_frame(symbols: Tensor, am: Tensor) -> Tensor:
    return symbols[:, None].expand(-1, am.shape[1], -1)


def _by_row(values: Tensor, lm: Tensor) -> Tensor:
    """`[B, S+1]` values of the columns, grouped by the row of `lm` that serves each column."""
    return values.reshape(lm.shape[0], lm.shape[1], -1)


def _trace_scores(lm: Tensor, am: Tensor, pairs: Tensor, chosen: Tensor) -> Tensor:
    return am.new_empty((2, *chosen.shape), dtype=torch.float64)


def _scores(lm: Tensor, am: Tensor, pairs: Tensor, chosen: Tensor) -> Tensor:
    scores = _trace_scores(lm, am, pairs, chosen).zero_()
    if _are_many(chosen):
        product = _Product(lm, am, chosen)
        normalisers = product.sums.log()
        for arc, symbols in enumerate(pairs.unbind(2)):
            by_frame = product.am_scores.gather(2, _in_each_frame(symbols, am))
            by_column = product.lm_scores.gather(2, _by_row(symbols, lm)).flatten(1)[:, None]
            scores[arc] = (by_frame + by_column - normalisers).where(product.cells, 0)
        chosen = chosen & ~product.cells
    for b, t, s, log_probs in _tiles(lm, am, chosen):
        scores[:, b, t, s] = log_probs.gather(1, pairs[b, s]).T
    return scores


def _trace_gradients(lm: Tensor, am: Tensor, *_: Tensor) -> Tensor:
    return am.new_empty((am.shape[0], lm.shape[1] + am.shape[1], am.shape[2]))


def _gradients(lm: Tensor, am: Tensor, pairs: Tensor, chosen: Tensor, upstream: Tensor) -> Tensor:
    """The gradient of `lm`, then along axis 1 that of `am`. `upstream` is the scores' gradient."""
    both = _trace_gradients(lm, am).zero_()
    chosen = chosen & upstream.any(0)  # Cells far from every likely path have no gradient.
    if not chosen.any():
        return both
    both = both.double()
    of_lm, of_am = both.split([lm.shape[1], am.shape[1]], 1)
    if _are_many(chosen):
        product = _Product(lm, am, chosen)
        of_sums = (-upstream.sum(0) / product.sums).where(product.cells, 0)
        of_sums = of_sums.sum_to_size(product.sums.shape)
        of_lm.addcmul_(product.lm_terms, of_sums.mT @ product.am_terms)
        of_am.addcmul_(product.am_terms, of_sums @ product.lm_terms)
        for of_arc, symbols in zip(upstream.where(product.cells, 0), pairs.unbind(2), strict=True):
            of_lm.scatter_add_(2, _by_row(symbols, lm), _by_row(of_arc.sum(1), lm))
            of_am.scatter_add_(2, _in_each_frame(symbols, am), of_arc)
        chosen = chosen & ~product.cells
    for b, t, s, log_probs in _tiles(lm, am, chosen):
        of_arcs = upstream[:, b, t, s].T
        of_logits = log_probs.exp_().mul_(-of_arcs.sum(1, keepdim=True))
        of_logits.scatter_add_(1, pairs[b, s], of_arcs)
        of_lm.index_put_((b, s % lm.shape[1]), of_logits, accumulate=True)
        of_am.index_put_((b, t), of_logits, accumulate=True)
    return both.to(am.dtype)


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the arcs have no second derivative where am and lm favour different symbols by so "
        "much; use get_rnnt_logprobs_joint on their sum"
    )


_INPUTS = "Tensor lm, Tensor am, Tensor pairs, Tensor chosen"
_gradients_operator = with_derivative(
    define(
        "k2_cell_gradients", f"({_INPUTS}, Tensor upstream) -> Tensor", _gradients, _trace_gradients
    ),
    _refuse_second_derivative,
)


def _derivative(_needs: Any, upstream: Tensor, lm: Tensor, am: Tensor, *rest: Tensor) -> Any:
    both = _gradients_operator(lm, am, *rest, upstream)
    return both[:, : lm.shape[1]].to(lm.dtype), both[:, lm.shape[1] :], None, None


_scores_operator = with_derivative(
    define("k2_cell_scores", f"({_INPUTS}) -> Tensor", _scores, _trace_scores), _derivative
)


def cell_scores(lm: Tensor, am: Tensor, pairs: Tensor, chosen: Tensor) -> Tensor:
    """`[2, B, T, S+1]` float64: `log_softmax(am[b, t] + lm[b, s])` at the symbols `pairs[b, s]`.

    Cells that `chosen`, `[B, T, S+1]`, leaves out get 0. No chosen cell may hold NaN or +inf.
    `lm` may be `[B, 1, C]`, whose one row then serves every column.
    """
    return _scores_operator(lm, am, pairs, chosen)
