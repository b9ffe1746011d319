"""The pruning step of the pruned transducer loss.

A cheap first loss gives the posteriors of the lattice's arcs. From those, each frame gets a
*range*: a run of consecutive columns (label positions) that holds most of the paths. The real
joiner is then computed only on the ranges.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from transduct._arrays.route import has_kernels
from transduct._arrays.torch_tensors import Torch, dtype_name
from transduct._runtime.arguments import integer
from transduct.k2._checks import check_arcs, check_boundary, check_ranges, check_tensor
from transduct.k2._operators import can_read, define
from transduct.k2._precision import to_lattice_device
from transduct.torch._tensors import are_plain


class _TakeRows(torch.autograd.Function):
    """`table[rows]` in memory from our pool, since on a CPU fresh pages cost more than the copy."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = len(table)
        out = Torch(table).empty([*rows.shape, table.shape[1]], dtype_name(table.dtype))
        torch.index_select(table, 0, rows.flatten(), out=out.flatten(0, -2))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (rows,) = ctx.saved_tensors
        return None, torch.ops.aten.embedding_dense_backward(gradient, rows, ctx.count, -1, False)


def _least_from_here_on(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1).values.flip(1)


def _choose_ranges(
    px_grad: Tensor,
    py_grad: Tensor,
    end_label: Tensor,
    end_frame: Tensor,
    width: int,
    by_visits: bool,
) -> Tensor:
    """`[B, T, width]`: each frame's best run of columns, adjusted so that a path can pass."""
    batch, columns, frames = py_grad.shape
    is_regular = px_grad.shape[2] != frames
    if is_regular and batch > 0:  # A frame moves on by at most width - 1 labels.
        sizes = torch.stack([end_label, end_frame], 1).tolist()
        pace = max((-(-labels // length) for labels, length in sizes if length > 0), default=0)
        width = max(width, max(pace, 1) + 1)
    width = min(width, columns)

    if by_visits:  # The paths that visit each cell of a run, added up.
        visits = py_grad + pad(px_grad[:, :, :frames], (0, 0, 0, 1))
        below = pad(visits, (0, 0, 1, 0)).cumsum(1)
        held = below[:, width:] - below[:, :-width]
    else:  # The paths that leave a frame within a run, less those that entered the run from below.
        entered = pad(px_grad[:, : columns - width, :frames], (0, 0, 1, 0))
        held = py_grad.unfold(1, width, 1).sum(3) - entered
    times = torch.arange(frames, device=py_grad.device)
    last_start = (end_label - (width - 1)).clamp_(min=0)
    starts = held.max(1).indices.where(times < end_frame[:, None] - 1, last_start[:, None])

    # Adjust the starts so that they never decrease, never rise faster than a path can follow, and
    # begin at column 0.
    fastest = times * (width - 1 if is_regular else 1)
    lag = _least_from_here_on(fastest - _least_from_here_on(starts)).clamp(min=0)
    return ((fastest - lag)[..., None] + torch.arange(width, device=py_grad.device)).contiguous()


def _trace_ranges(
    px_grad: Tensor, py_grad: Tensor, end_label: Tensor, _end_frame: Tensor, width: int, _: bool
) -> Tensor:
    batch, columns, frames = py_grad.shape
    if px_grad.shape[2] == frames or batch == 0 or columns == 1:
        return end_label.new_empty((batch, frames, torch.sym_min(width, columns)))
    # The boundary decides whether the runs are widened. Knowing that the width is not 1 lets the
    # compiler settle broadcasts and strides.
    return end_label.new_empty((batch, frames, torch.library.get_ctx().new_dynamic_size(min=2)))


_ranges_operator = define(
    "k2_ranges",
    "(Tensor px_grad, Tensor py_grad, Tensor end_label, Tensor end_frame, SymInt width,"
    " bool by_visits) -> Tensor",
    _choose_ranges,
    _trace_ranges,
)


def _ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int, by_visits: bool
) -> Tensor:
    check_arcs(px_grad, py_grad, "px_grad", "py_grad")
    batch, columns, frames = py_grad.shape
    bounds = check_boundary(boundary, batch, columns - 1, frames, py_grad.device)
    width = integer(s_range, "s_range")
    if width < 1:
        raise ValueError(f"s_range is {width}, but must be at least 1")
    tensors = px_grad.detach(), py_grad.detach(), bounds.end_label, bounds.end_frame
    choose: Any = _choose_ranges if can_read(*tensors) else _ranges_operator
    ranges: Tensor = choose(*map(to_lattice_device, tensors), width, by_visits)
    return ranges.to(py_grad.device)


def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int
) -> Tensor:
    """For each frame, the run of `s_range` columns that holds most of the paths.

    The runs are then moved as little as lets a path through. For the regular type they are widened
    if an utterance has too many labels for its frames, and they are never wider than S+1.

    Args:
        px_grad: With `py_grad`, as `rnnt_loss_simple` or `rnnt_loss_smoothed` returns them.

    Returns:
        `[B, T, width]` int64.
    """
    return _ranges(px_grad, py_grad, boundary, s_range, by_visits=False)


def get_rnnt_prune_ranges_deprecated(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int
) -> Tensor:
    """`get_rnnt_prune_ranges` by k2's earlier rule: the run whose cells are visited most."""
    return _ranges(px_grad, py_grad, boundary, s_range, by_visits=True)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, T, C]` am and `[B, S+1, C]` lm at the cells of `ranges`, each `[B, T, s_range, C]`.

    The first is a view. The two may differ in C.
    """
    check_tensor(am, "am", "[B, T, C]", (None,) * 3)
    batch, frames, _ = am.shape
    check_tensor(lm, "lm", "[B, S+1, C]", (batch, None, None))
    check_tensor(ranges, "ranges", "[B, T, s_range]", (batch, frames, None), integers=True)
    ranges = check_ranges(ranges.to(lm.device), lm.shape[1] - 1)
    rows = ranges + lm.shape[1] * torch.arange(batch, device=lm.device)[:, None, None]
    # Whole rows are copied, and their gradient summed, where a gather would go by element.
    take: Any = _TakeRows.apply if are_plain(lm, rows) and has_kernels(lm.device) else embedding
    pruned = take(rows, lm.flatten(0, 1))
    return am[:, :, None].expand(-1, -1, ranges.shape[2], -1), pruned
