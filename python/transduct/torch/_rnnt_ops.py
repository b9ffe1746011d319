"""The operators behind every loss of logits, with their shapes for tracing and their derivative.

`starts` is `[B, T]` for pruned logits: the column of each frame's first row.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch
from transduct._loss.options import Options
from transduct._loss.rnnt import real_dtype
from transduct.torch._library import (
    are_plain,
    define,
    schema_of,
    sizes_of,
    stand_ins,
    workspace_size,
)


def _forward(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    windows: Tensor | None,
    starts: Tensor | None,
    inplace: bool,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and the workspace that backward needs."""
    arrays = Torch(logits)
    scores = arrays.view(logits, "logits")
    integers = arrays.integer_views(targets, logit_lengths, target_lengths, windows)
    call = _core.RnntCall(scores, integers, arrays.optional_view(starts, "ranges"), None, options)
    costs = arrays.empty(logit_lengths.shape, real_dtype(scores))
    workspace = arrays.empty([call.workspace_size], "uint8")
    views = arrays.view(workspace, "workspace"), arrays.view(costs, "loss")
    call.run(*views, None, None, arrays.cuda_stream, arrays.torch_threads)
    return costs, workspace


def _backward(
    logits: Tensor,
    workspace: Tensor,
    upstream: Tensor,
    starts: Tensor | None,
    sizes: Sequence[int],
    *options: Any,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient, scaled by `upstream`, in the logits' dtype."""
    arrays = Torch(logits)
    scores = arrays.view(logits, "logits")
    if out is None:
        out = arrays.empty(logits.shape, scores.dtype)
    ranges, gradient = arrays.optional_view(starts, "ranges"), arrays.view(out, "gradient")
    _core.RnntCall(scores, stand_ins(sizes), ranges, gradient, options).run(
        arrays.view(workspace, "workspace"),
        None,
        arrays.view(upstream.contiguous(), "upstream"),
        None,
        arrays.cuda_stream,
        arrays.torch_threads,
    )
    return out


def _posteriors(
    logits: Tensor,
    workspace: Tensor,
    starts: Tensor | None,
    sizes: Sequence[int],
    frames: int,
    columns: int,
    *options: Any,
) -> Tensor:
    arrays = Torch(logits)
    scores = arrays.view(logits, "logits")
    out = arrays.empty([sizes[0], frames, columns, 2], real_dtype(scores))
    ranges = arrays.optional_view(starts, "ranges")
    _core.RnntCall(scores, stand_ins(sizes), ranges, None, options).run(
        arrays.view(workspace, "workspace"),
        None,
        None,
        arrays.view(out, "posteriors"),
        arrays.cuda_stream,
        arrays.torch_threads,
    )
    return out


def _real_like(logits: Tensor, shape: Sequence[int]) -> Tensor:
    return logits.new_empty(shape, dtype=torch.promote_types(logits.dtype, torch.float32))


def _trace_forward(logits: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, _, starts, _, *options = rest
    terms = _core.workspace_terms(options, logits.dtype == torch.float64)
    cells = math.prod(
        logits.shape[:-1] if starts is None else (*starts.shape, targets.shape[1] + 1)
    )
    size = workspace_size(terms, targets, cells)
    return _real_like(logits, targets.shape[:1]), logits.new_empty([size], dtype=torch.uint8)


def _trace_backward(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _trace_posteriors(logits: Tensor, *rest: Any) -> Tensor:
    _, _, sizes, frames, columns, *_ = rest
    return _real_like(logits, [sizes[0], frames, columns, 2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, targets, _, _, windows, starts, inplace, *options = inputs
    # Autograd does not notice writes to what is saved through hooks, as under checkpointing.
    ctx.inplace = inplace and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    ctx.save_for_backward(logits, output[1], starts)
    ctx.rest = (sizes_of(targets, windows), *options)
    ctx.set_materialize_grads(False)  # Or autograd would zero a second workspace.


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    logits, workspace, starts = ctx.saved_tensors
    arguments: Any = (logits, workspace, upstream, starts, *ctx.rest)
    if upstream is None:
        gradient = None
    elif ctx.inplace and _can_overwrite(logits):
        torch.autograd.graph.increment_version(logits)
        gradient = _backward(*arguments, out=logits.detach())
    elif are_plain(logits, upstream) and not torch.is_grad_enabled():
        gradient = _backward(*arguments)
    else:
        gradient = torch.ops.transduct.rnnt_backward(*arguments)
    return gradient, *[None] * (6 + len(Options._fields))


def _can_overwrite(logits: Tensor) -> bool:
    """Not broadcast logits, nor while a graph of the backward pass is being recorded."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or _core.overlaps_itself(logits.shape, logits.stride())
    )


class _Direct(torch.autograd.Function):
    """`rnnt_forward` without the dispatcher, which costs more than a small batch does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *upstream)


class Lattices:
    """The summed lattices of a batch, and their differentiable `[B]` costs."""

    def __init__(
        self,
        logits: Tensor,
        integers: tuple[Tensor, Tensor, Tensor],
        options: Options,
        *,
        windows: Tensor | None = None,
        starts: Tensor | None = None,
        inplace: bool = False,
    ) -> None:
        tensors = (logits, *integers, windows, starts)
        forward: Any = _Direct.apply if are_plain(*tensors) else torch.ops.transduct.rnnt_forward
        inplace = bool(inplace) and not torch.compiler.is_compiling()
        self.costs: Tensor
        self.costs, workspace = forward(*tensors, inplace, *options)
        self._state = (logits, workspace, starts, sizes_of(integers[0], windows))
        self._options = options

    def posteriors(self, frames: int, columns: int) -> Tensor:
        """`[B, frames, columns, 2]`: of each cell's blank arcs, and of its label arcs."""
        logits, *rest = self._state
        run: Any = _posteriors if are_plain(logits) else torch.ops.transduct.rnnt_posteriors
        result: Tensor = run(logits.detach(), *rest, frames, columns, *self._options)
        return result


define(
    "rnnt_forward(Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
    f" Tensor? windows, Tensor? starts, bool inplace, {schema_of(Options)}) -> (Tensor, Tensor)",
    _forward,
    _trace_forward,
    (_save, _differentiate),
    may_wait=True,
)
define(
    "rnnt_backward(Tensor logits, Tensor workspace, Tensor upstream, Tensor? starts,"
    f" SymInt[] sizes, {schema_of(Options)}) -> Tensor",
    _backward,
    _trace_backward,
)
define(
    "rnnt_posteriors(Tensor logits, Tensor workspace, Tensor? starts, SymInt[] sizes,"
    f" SymInt frames, SymInt columns, {schema_of(Options)}) -> Tensor",
    _posteriors,
    _trace_posteriors,
)
