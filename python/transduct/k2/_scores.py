"""Computes the arcs' log-probabilities for k2's simple and smoothed losses, without the logits.

`am` is `[B, T, C]` and `lm` is `[B, S+1, C]`. A *column* is a label position s, and a *cell* is a
frame and a column. A cell's logits would be `am[b, t] + lm[b, s]`, so its softmax denominator is
the dot product of exp(am[t]) and exp(lm[s]), and one small matrix product gives them all.

Where `am` and `lm` favour very different symbols, that product underflows. An eager call then
starts again in float64, and cells that still underflow get their arcs from `cell_scores`. While a
graph is traced, `read_any` gives None, since no value is known. So a graph never starts again, and
always calls `cell_scores`, which at run time works only on the cells that have underflowed.

On a device without our kernels, which may lack float64, `double` also moves a tensor to the CPU.

Smoothing mixes the log-probabilities of three models: the joint one, `lm` alone (by `lm_scale`),
and `am` with a unigram prior (by `am_scale`).
"""

import math
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.route import has_kernels, require_infinities
from transduct.k2._cells import LEAST_SUM, cell_scores
from transduct.k2._checks import Boundary, between, check_scalar, checked
from transduct.k2._derivatives import drop_negligible, product
from transduct.k2._operators import can_read, read_any
from transduct.k2._precision import double, to_lattice_device
from transduct.torch._tensors import are_plain

Scale = float | Tensor


def _largest(scores: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    """The maximum along `axes`, raised to a finite number so that it can be subtracted."""
    return scores.detach().amax(axes, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)


def _terms(scores: Tensor, largest: Tensor, inside: Tensor) -> Tensor:
    """exp of each row less its largest, which cancels in a softmax. Rows not `inside` are 1."""
    below, outside = scores - largest, ~inside[..., None]
    fill = below.masked_fill_ if are_plain(below) else below.masked_fill
    return fill(outside, 0).exp_()


def _log(sums: Tensor) -> Tensor:
    """The logarithm in float64. Rounding the scores to float32 would cost most of the precision."""
    return double(sums + torch.finfo(sums.dtype).tiny).log()


def _may_count(scale: Scale) -> bool:
    """Whether the scale may be nonzero. It is a tensor only where its value can't be read."""
    return isinstance(scale, Tensor) or scale != 0


def _scaled(scores: Tensor, scale: Scale) -> Tensor:
    """`scores * scale`, where -inf (a masked symbol) stays -inf at any scale."""
    if isinstance(scale, Tensor) or scale <= 0:
        return (scores * scale).masked_fill(scores == -math.inf, -math.inf)
    return scores if scale == 1 else scores * scale


def _rows_of_unigram(lm: Tensor, largest: Tensor, inside: Tensor, am_scale: Scale) -> Tensor:
    """The rows of `lm` that the unigram averages: all of them, padding included, as in k2.

    A row that is all -inf, or a row of padding with NaN or +inf, is replaced by zeros.
    """
    lowest = torch.finfo(lm.dtype).min
    # Usually every row's largest is finite, and nothing needs replacing.
    if not isinstance(am_scale, Tensor) and read_any(~(largest.abs() < -lowest)) is False:
        return lm
    is_masked = largest == lowest
    counts = ~is_masked & (inside[..., None] | largest.isfinite())
    if isinstance(am_scale, Tensor):  # At 0 nothing may pass between utterances, not even NaN.
        counts = counts & (am_scale.to(lm.device) != 0)
    return lm.where(counts, 0)


def _log_unigram(rows: Tensor) -> Tensor:
    """`[1, 1, C]`: the log of the rows' mean softmax, right even where that mean underflows."""
    log_probs = double(rows).log_softmax(2)
    largest = _largest(log_probs, (0, 1))
    return _log((log_probs - largest).exp().mean((0, 1))) + largest


def _arc_scores(
    lm: Tensor, am: Tensor, pairs: Tensor, bounds: Boundary, lm_scale: Scale, am_scale: Scale
) -> Tensor:
    """`[2, B, T, S+1]`: the scores of each cell's blank arc and label arc.

    `pairs` is `[B, S+1, 2]`: the symbols of those two arcs in each column. The three steps are to
    find the `[B, T, S+1]` denominators, to form the scores, and to mend the cells that underflow.
    """
    in_time = between(bounds.first_frame, bounds.end_frame, am.shape[1])
    in_text = between(bounds.first_label, bounds.end_label + 1, lm.shape[1])
    am_largest, lm_largest = _largest(am, 2), _largest(lm, 2)
    am_terms, lm_terms = _terms(am, am_largest, in_time), _terms(lm, lm_largest, in_text)
    least = LEAST_SUM[am.dtype]
    if _may_count(am_scale):  # The unigram is one more column of the product.
        rows = _rows_of_unigram(lm, lm_largest, in_text, am_scale)
        unigram = rows.softmax(2).mean((0, 1))
        columns = torch.cat([lm_terms, unigram.expand(lm.shape[0], 1, -1)], 1)
        all_sums = product(am_terms, columns)
        sums, am_sums = all_sums[..., :-1], all_sums[..., -1:]
        at_pairs = unigram[pairs]
        underflows = sums < least
        if read_any(unigram < least) is not False:  # Otherwise no `am_sums` is below `least`.
            is_rare = (at_pairs < least).any(2) & in_text
            underflows = underflows | (((am_sums < least) | is_rare[:, None]) & in_time[..., None])
    else:
        sums = product(am_terms, lm_terms)
        underflows = sums < least
    any_underflows = read_any(underflows)
    # Starting again is quicker than mending cells.
    if any_underflows and am.dtype == torch.float32:
        lm, am = double(lm), double(am)
        return _arc_scores(lm, am, pairs.to(am.device), bounds.to(am.device), lm_scale, am_scale)

    # Each of the three models' log-probabilities is a sum of terms by frame, by column and by cell.
    # The last column's label is the blank.
    labels = pairs[:, None, :, 1].expand(-1, am.shape[1], -1)
    lm_below = double(lm.gather(2, pairs)) - double(lm_largest)
    by_frame = _scaled(double(am.gather(2, labels)) - double(am_largest), 1 - lm_scale)
    by_column = _scaled(lm_below, 1 - am_scale)
    by_cell = _log(sums) * (lm_scale + am_scale - 1)
    if _may_count(lm_scale):
        lm_normaliser = _log(lm_terms.sum(2, keepdim=True))
        by_column = by_column - lm_scale * lm_normaliser
    if _may_count(am_scale):
        by_column = by_column + am_scale * _log(at_pairs)
        by_frame = by_frame - am_scale * _log(am_sums)
    blanks = by_cell + by_frame[..., -1:] + by_column[:, None, :, 0]
    scores = torch.stack([blanks, by_cell + by_frame + by_column[:, None, :, 1]])
    if any_underflows is False or scores.numel() == 0:
        return scores

    # `cell_scores` must get no NaN, so such cells keep the scores that they have.
    underflows = underflows & in_text[:, None] & ~sums.isnan()
    lm, am, pairs, underflows = map(to_lattice_device, (lm, am, pairs, underflows))
    joint = cell_scores(lm, am, pairs, underflows)
    mixed = joint * (1 - lm_scale - am_scale)
    if _may_count(lm_scale):
        mixed = mixed + lm_scale * (lm_below - lm_normaliser).movedim(2, 0)[:, :, None]
    if _may_count(am_scale):
        prior = _log_unigram(rows).expand(lm.shape[0], 1, -1)
        mixed = mixed + am_scale * cell_scores(prior, am, pairs, underflows)
    # A masked symbol stays -inf, which a scale of 0 or below would have made NaN or +inf.
    return mixed.masked_fill(joint == -math.inf, -math.inf).where(underflows, scores)


def _check_scales(lm_only_scale: Any, am_only_scale: Any) -> list[Scale]:
    given = {"lm_only_scale": lm_only_scale, "am_only_scale": am_only_scale}
    scales = tuple(check_scalar(value, name) for name, value in given.items())
    if not all(isinstance(x, Tensor) or math.isfinite(x) for x in scales):
        raise ValueError(f"lm_only_scale and am_only_scale are {scales}, but must be finite")
    return [
        checked(~x.isfinite(), x, name, "but must be finite") if isinstance(x, Tensor) else x
        for name, x in zip(given, scales, strict=True)
    ]


def smoothed_scores(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    blank: int,
    bounds: Boundary,
    lm_only_scale: Scale,
    am_only_scale: Scale,
) -> Tensor:
    """`[B, T, S+1, 2]` float64, on the lattices' device: the scores of blank and of the label."""
    scales = _check_scales(lm_only_scale, am_only_scale)
    if not has_kernels(am.device) and can_read(am):
        require_infinities(am.device)
    labels = torch.nn.functional.pad(symbols, (0, 1), value=blank)
    pairs = torch.stack([torch.full_like(labels, blank), labels], 2)
    scores = _arc_scores(lm, am, pairs, bounds, *scales).movedim(0, 3)
    if am.dtype == torch.float32 and scores.numel() > 0:
        scores = drop_negligible(scores)  # Keeps the scores, and drops tiny gradients for speed.
    return scores
