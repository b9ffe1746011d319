"""Choosing a few columns for each frame, and taking the joiner's inputs at them."""

from typing import Any

import torch
from torch import Tensor

from transduct._arrays.torch_tensors import Torch, dtype_name
from transduct._runtime.arguments import integer
from transduct.k2._checks import check_boundary, check_ranges, check_tensor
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


@torch.no_grad()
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
    check_tensor(py_grad, "py_grad", "[B, S+1, T]", (None,) * 3)
    batch, columns, frames = py_grad.shape
    is_regular = not (isinstance(px_grad, Tensor) and px_grad.shape[-1:] == (frames,))
    check_tensor(px_grad, "px_grad", "[B, S, T+1]", (batch, columns - 1, frames + is_regular))
    bounds = check_boundary(boundary, batch, columns - 1, frames, py_grad.device)
    width = integer(s_range, "s_range")
    if width < 1:
        raise ValueError(f"s_range is {width}, but must be at least 1")
    if is_regular and batch > 0:  # A frame moves on by at most width - 1 labels.
        pace = -(-bounds.end_label // bounds.end_frame.clamp(min=1)) * (bounds.end_frame > 0)
        width = max(width, max(int(pace.max()), 1) + 1)
    width = min(width, columns)

    # The paths that leave a frame within a run, less those that entered the run from below.
    entered = torch.nn.functional.pad(px_grad[:, : columns - width, :frames], (0, 0, 1, 0))
    held = py_grad.unfold(1, width, 1).sum(3) - entered
    times = torch.arange(frames, device=py_grad.device)
    last_start = (bounds.end_label - width + 1).clamp(min=0)
    starts = held.max(1).indices.where(times < bounds.end_frame[:, None] - 1, last_start[:, None])

    # They never go down, never rise faster than a path can follow, and begin at column 0.
    fastest = times * (width - 1 if is_regular else 1)
    lag = _least_from_here_on(fastest - _least_from_here_on(starts)).clamp(min=0)
    return (fastest - lag)[..., None] + torch.arange(width, device=py_grad.device)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, T, C]` am and `[B, S+1, C]` lm at the cells of `ranges`, each `[B, T, s_range, C]`.

    The first is a view. The two may differ in C.
    """
    check_tensor(am, "am", "[B, T, C]", (None,) * 3)
    batch, frames, _ = am.shape
    check_tensor(lm, "lm", "[B, S+1, C]", (batch, None, None))
    check_tensor(ranges, "ranges", "[B, T, s_range]", (batch, frames, None), integers=True)
    ranges = ranges.to(lm.device)
    check_ranges(ranges, lm.shape[1] - 1)
    rows = ranges + lm.shape[1] * torch.arange(batch, device=lm.device)[:, None, None]
    # Whole rows are copied, and their gradient summed, where a gather would go by element.
    take: Any = _TakeRows.apply if are_plain(lm, rows) else torch.nn.functional.embedding
    pruned = take(rows, lm.flatten(0, 1))
    return am[:, :, None].expand(-1, -1, ranges.shape[2], -1), pruned
