"""Registers the C++ fused loss as PyTorch operators: forward, backward, best path and occupancy.

Each operator has a function that runs it, and a `_trace_` function that gives only its results'
shapes, for `torch.compile` and `torch.export`. `Operator` (`_library.py`) calls both with the
options and with the schema's arguments by name. Forward returns the costs and a *workspace*: an
opaque byte tensor from which backward reads the lattices. *Upstream* is the costs' gradient.
"""

from collections.abc import Mapping, Sequence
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
_FORWARD_ARGUMENTS = (
    f"{_INPUTS}, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
    " Tensor? windows, Tensor? seed"
)


def _plan(
    options: Options,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    windows: Tensor | None,
    **inputs: Any,
) -> JointRun:
    arrays = Torch(inputs["encoder_out"])
    integers = arrays.integer_views(targets, logit_lengths, target_lengths, windows)
    return JointRun(arrays, inputs, integers, options)


def _real_dtype(given: Mapping[str, Any]) -> torch.dtype:
    """That of the costs."""
    inputs = [given[name] for name in INPUT_NAMES]
    float64 = any(x is not None and x.dtype == torch.float64 for x in inputs)
    return torch.float64 if float64 else torch.float32


def _forward(
    options: Options, seed: Tensor | None, for_backward: bool, **given: Any
) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and the workspace that backward needs unless `for_backward` is false."""
    run = _plan(options, **given)
    costs, workspace = run.forward_outputs()
    run.call("forward" if for_backward else "run", workspace, loss=costs, seed_offset=seed)
    return costs, workspace


def _trace_forward(options: Options, **given: Any) -> tuple[Tensor, Tensor]:
    encoder_out, real = given["encoder_out"], _real_dtype(given)
    formula = _core.JointCall.workspace_formula(options, real == torch.float64, encoder_out.is_cuda)
    batch, frames, _ = encoder_out.shape
    cells = batch * frames * given["predictor_out"].shape[1]
    return (
        encoder_out.new_empty([batch], dtype=real),
        encoder_out.new_empty(
            [workspace_size(formula, given["targets"], cells)], dtype=torch.uint8
        ),
    )


def _empty_path(given: Mapping[str, Any]) -> dict[str, Tensor]:
    dtypes = {"frames": torch.int64, "durations": torch.int64, "confidences": _real_dtype(given)}
    return {
        f"label_{name}": given["encoder_out"].new_empty(given["targets"].shape, dtype=dtype)
        for name, dtype in dtypes.items()
    }


def _best_path(options: Options, seed: Tensor | None, **given: Any) -> tuple[Tensor, ...]:
    """The labels' frames, durations and confidences, and the `[B]` costs."""
    run, path = _plan(options, **given), _empty_path(given)
    costs = run.align(seed, **path)
    return *path.values(), costs


def _trace_best_path(_options: Options, **given: Any) -> tuple[Tensor, ...]:
    encoder_out = given["encoder_out"]
    costs = encoder_out.new_empty(encoder_out.shape[:1], dtype=_real_dtype(given))
    return *_empty_path(given).values(), costs


def _empty_occupancy(_options: Options, **given: Any) -> Tensor:
    encoder_out: Tensor = given["encoder_out"]
    shape = [*encoder_out.shape[:2], given["predictor_out"].shape[1]]
    return encoder_out.new_empty(shape, dtype=_real_dtype(given))


def _occupancy(options: Options, seed: Tensor | None, **given: Any) -> Tensor:
    run, occupancy = _plan(options, **given), _empty_occupancy(options, **given)
    run.align(seed, occupancy=occupancy)
    return occupancy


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
    Schema(_FORWARD_ARGUMENTS, fused=True, flags=["for_backward"]),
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
joint_best_path = Operator(
    "joint_best_path",
    Schema(_FORWARD_ARGUMENTS, fused=True),
    "(Tensor, Tensor, Tensor, Tensor)",
    _best_path,
    _trace_best_path,
    may_wait=True,
)
joint_occupancy = Operator(
    "joint_occupancy",
    Schema(_FORWARD_ARGUMENTS, fused=True),
    "Tensor",
    _occupancy,
    _empty_occupancy,
    may_wait=True,
)
