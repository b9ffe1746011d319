"""The operators behind `joint_rnnt_loss`, with their shapes for tracing and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch
from transduct._loss.joint import INPUT_NAMES, JointRun
from transduct._loss.keywords import Options
from transduct.torch._library import Derivative, Operator
from transduct.torch._schema import Schema
from transduct.torch._workspace import integers_without_data, sizes_of, workspace_size

_INPUTS = "Tensor encoder_out, Tensor predictor_out, Tensor weight, Tensor? bias"


def _forward(
    options: Options,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    windows: Tensor | None,
    seed: Tensor | None,
    for_backward: bool,
    **inputs: Any,
) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and the workspace that backward needs unless `for_backward` is false."""
    arrays = Torch(inputs["encoder_out"])
    integers = arrays.integer_views(targets, logit_lengths, target_lengths, windows)
    run = JointRun(arrays, inputs, integers, options)
    costs, workspace = run.forward_outputs()
    run.call("forward" if for_backward else "run", workspace, loss=costs, seed_offset=seed)
    return costs, workspace


def _trace_forward(options: Options, **given: Any) -> tuple[Tensor, Tensor]:
    encoder_out = given["encoder_out"]
    inputs = [given[name] for name in INPUT_NAMES]
    float64 = any(x is not None and x.dtype == torch.float64 for x in inputs)
    formula = _core.JointCall.workspace_formula(options, float64, encoder_out.is_cuda)
    batch, frames, _ = encoder_out.shape
    cells = batch * frames * given["predictor_out"].shape[1]
    return (
        encoder_out.new_empty([batch], dtype=torch.float64 if float64 else torch.float32),
        encoder_out.new_empty(
            [workspace_size(formula, given["targets"], cells)], dtype=torch.uint8
        ),
    )


def _backward(
    options: Options,
    workspace: Tensor,
    upstream: Tensor,
    sizes: Sequence[int],
    wanted: Sequence[bool],
    **inputs: Any,
) -> tuple[Tensor, ...]:
    """The four gradients, scaled by `upstream`. One that is not `wanted` is empty."""
    run = JointRun(Torch(inputs["encoder_out"]), inputs, integers_without_data(sizes), options)
    gradients = run.gradients([n for n, needed in zip(INPUT_NAMES, wanted, strict=True) if needed])
    run.call("backward", workspace, gradients=gradients, upstream=upstream.contiguous())
    return tuple(gradients.get(name, upstream.new_empty(0)) for name in INPUT_NAMES)


def _trace_backward(
    _options: Options, upstream: Tensor, wanted: Sequence[bool], **given: Any
) -> tuple[Tensor, ...]:
    return tuple(
        given[name].new_empty(given[name].shape) if needed else upstream.new_empty(0)
        for name, needed in zip(INPUT_NAMES, wanted, strict=True)
    )


def _keep(
    targets: Tensor, windows: Tensor | None, **given: Any
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    return {name: given[name] for name in INPUT_NAMES}, {"sizes": sizes_of(targets, windows)}


def _differentiate(options: Options, wanted: Sequence[str], **saved: Any) -> dict[str, Tensor]:
    made = joint_backward(options, wanted=[name in wanted for name in INPUT_NAMES], **saved)
    return {name: x for name, x in zip(INPUT_NAMES, made, strict=True) if name in wanted}


joint_forward = Operator(
    "joint_forward",
    Schema(
        f"{_INPUTS}, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
        " Tensor? windows, Tensor? seed",
        fused=True,
        flags=["for_backward"],
    ),
    "(Tensor, Tensor)",
    _forward,
    _trace_forward,
    Derivative(INPUT_NAMES, _keep, _differentiate),
    may_wait=True,
)
joint_backward = Operator(
    "joint_backward",
    Schema(
        f"{_INPUTS}, Tensor workspace, Tensor upstream, SymInt[] sizes, bool[] wanted", fused=True
    ),
    "(Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _trace_backward,
    may_wait=True,
)
