"""The operators behind `joint_rnnt_loss`, with their shapes for tracing and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch
from transduct._loss.joint import JointRun
from transduct._loss.options import Joiner, Options
from transduct.torch._library import define, schema_of, sizes_of, stand_ins, workspace_size

_INPUTS = "Tensor encoder_out, Tensor predictor_out, Tensor weight, Tensor? bias"


def _records(fields: Sequence[Any]) -> tuple[Joiner, Options]:
    count = len(Joiner._fields)
    return Joiner(*fields[:count]), Options(*fields[count:])


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and the workspace that backward needs."""
    inputs, integers, (seed, *fields) = arguments[:4], arguments[4:8], arguments[8:]
    arrays = Torch(inputs[0])
    call = JointRun(arrays, inputs, arrays.integer_views(*integers), *_records(fields))
    costs, workspace = call.forward_outputs()
    call.run(workspace, loss=costs, seed_offset=seed)
    return costs, workspace


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The four gradients, scaled by `upstream`. One that is not `wanted` is empty."""
    inputs, (workspace, upstream, sizes, wanted, *fields) = arguments[:4], arguments[4:]
    call = JointRun(Torch(inputs[0]), inputs, stand_ins(sizes), *_records(fields))
    gradients = call.gradients(wanted)
    call.run(workspace, gradients=gradients, upstream=upstream.contiguous())
    return tuple(upstream.new_empty(0) if x is None else x for x in gradients)


def _trace_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    encoder_out, predictor_out, _, _, targets = arguments[:5]
    float64 = any(x is not None and x.dtype == torch.float64 for x in arguments[:4])
    terms = _core.joint_workspace_terms(_records(arguments[9:])[1], float64, encoder_out.is_cuda)
    batch, frames, _ = encoder_out.shape
    size = workspace_size(terms, targets, batch * frames * predictor_out.shape[1])
    return (
        encoder_out.new_empty([batch], dtype=torch.float64 if float64 else torch.float32),
        encoder_out.new_empty([size], dtype=torch.uint8),
    )


def _trace_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (_, upstream, _, wanted) = arguments[:4], arguments[4:8]
    return tuple(
        x.new_empty(x.shape) if needed else upstream.new_empty(0)
        for x, needed in zip(inputs, wanted, strict=True)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.sizes = sizes_of(inputs[4], inputs[7])
    ctx.fields = inputs[9:]
    ctx.set_materialize_grads(False)  # Or autograd would zero a second workspace.


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:4])
    gradients = [None] * 4
    if upstream is not None:
        made = torch.ops.transduct.joint_backward(
            *ctx.saved_tensors, upstream, ctx.sizes, wanted, *ctx.fields
        )
        gradients = [x if needed else None for x, needed in zip(made, wanted, strict=True)]
    return *gradients, *[None] * (5 + len(ctx.fields))


def joint_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The differentiable costs and the workspace, from the arguments of the schema below."""
    costs, workspace = torch.ops.transduct.joint_forward(*arguments)
    return costs, workspace


def kept_cells(costs: Tensor) -> int:
    """How many cells the backward pass of unreduced costs computes: the workspace's first word."""
    workspace: Tensor = costs.grad_fn.saved_tensors[-1]  # type: ignore[union-attr]
    return int(workspace[:8].view(torch.int64))


define(
    f"joint_forward({_INPUTS}, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
    f" Tensor? windows, Tensor? seed, {schema_of(Joiner, Options)}) -> (Tensor, Tensor)",
    _forward,
    _trace_forward,
    (_save, _differentiate),
    may_wait=True,
)
define(
    f"joint_backward({_INPUTS}, Tensor workspace, Tensor upstream, SymInt[] sizes, bool[] wanted,"
    f" {schema_of(Joiner, Options)}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _trace_backward,
    may_wait=True,
)
