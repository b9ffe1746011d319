"""Registers the C++ fused loss as PyTorch operators: forward, backward, best path and occupancy.

Each operator has a function that runs it, and a `_trace_` function that gives only its results'
shapes, for `torch.compile` and `torch.export`. `Operator` (`_library.py`) calls both with the
options and with the schema's arguments by name. Forward returns the costs and a *workspace*: an
opaque byte tensor from which backward reads the lattices. *Upstream* is the costs' gradient.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from transduct import _core
from transduct._arrays.torch_tensors import Torch
from transduct._loss.joint import INPUT_NAMES, JointRun
from transduct._loss.keywords import Options
from transduct.torch._library import Derivative, Operator
from transduct.torch._schema import Schema
from transduct.torch._workspace import integers_without_data, sizes_of, workspace_size

if TYPE_CHECKING:
    from typing_extensions import Unpack

_INPUTS = "Tensor encoder_out, Tensor predictor_out, Tensor weight, Tensor? bias"
_FORWARD_ARGUMENTS = (
    f"{_INPUTS}, Tensor targets, Tensor logit_lengths, Tensor target_lengths,"
    " Tensor? windows, Tensor? seed"
)


class _Inputs(TypedDict):
    """The float arguments, which are those that have a gradient."""

    encoder_out: Tensor
    predictor_out: Tensor
    weight: Tensor
    bias: Tensor | None


class _Batch(_Inputs):
    """The tensor arguments of every operator but backward."""

    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor
    windows: Tensor | None
    seed: Tensor | None


def _float_inputs(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensors[name] for name in INPUT_NAMES}


def _plan(options: Options, batch: _Batch) -> JointRun:
    arrays = Torch(batch["encoder_out"])
    integers = arrays.integer_views(
        batch["targets"], batch["logit_lengths"], batch["target_lengths"], batch["windows"]
    )
    return JointRun(arrays, batch, integers, options)


def _costs_dtype(batch: _Batch) -> torch.dtype:
    float64 = any(x is not None and x.dtype == torch.float64 for x in _float_inputs(batch).values())
    return torch.float64 if float64 else torch.float32


def _empty_costs(batch: _Batch) -> Tensor:
    encoder_out = batch["encoder_out"]
    return encoder_out.new_empty(encoder_out.shape[:1], dtype=_costs_dtype(batch))


def _forward(
    options: Options, for_backward: bool, **batch: "Unpack[_Batch]"
) -> tuple[Tensor, Tensor]:
    """The `[B]` costs, and a workspace, which backward can use only if `for_backward` is true."""
    run = _plan(options, batch)
    costs, workspace = run.forward_outputs()
    run.call("forward" if for_backward else "run", workspace, loss=costs, seed_offset=batch["seed"])
    return costs, workspace


def _trace_forward(
    options: Options, for_backward: bool, **batch: "Unpack[_Batch]"
) -> tuple[Tensor, Tensor]:
    encoder_out, costs = batch["encoder_out"], _empty_costs(batch)
    is_float64 = costs.dtype == torch.float64
    formula = _core.JointCall.workspace_formula(options, is_float64, encoder_out.is_cuda)
    utterances, frames, _ = encoder_out.shape
    cells = utterances * frames * batch["predictor_out"].shape[1]
    size = workspace_size(formula, batch["targets"], cells)
    return costs, encoder_out.new_empty([size], dtype=torch.uint8)


def _empty_path(batch: _Batch) -> dict[str, Tensor]:
    dtypes = {"frames": torch.int64, "durations": torch.int64, "confidences": _costs_dtype(batch)}
    return {
        f"label_{name}": batch["encoder_out"].new_empty(batch["targets"].shape, dtype=dtype)
        for name, dtype in dtypes.items()
    }


def _best_path(options: Options, **batch: "Unpack[_Batch]") -> tuple[Tensor, ...]:
    """The labels' frames, durations and confidences, and the `[B]` costs."""
    run, path = _plan(options, batch), _empty_path(batch)
    costs = run.align(batch["seed"], **path)
    return *path.values(), costs


def _trace_best_path(_options: Options, **batch: "Unpack[_Batch]") -> tuple[Tensor, ...]:
    return *_empty_path(batch).values(), _empty_costs(batch)


def _occupancy(options: Options, **batch: "Unpack[_Batch]") -> Tensor:
    """The `[B, T, U+1]` probabilities that a path visits each cell."""
    run, occupancy = _plan(options, batch), _trace_occupancy(options, **batch)
    run.align(batch["seed"], occupancy=occupancy)
    return occupancy


def _trace_occupancy(_options: Options, **batch: "Unpack[_Batch]") -> Tensor:
    encoder_out = batch["encoder_out"]
    shape = [*encoder_out.shape[:2], batch["predictor_out"].shape[1]]
    return encoder_out.new_empty(shape, dtype=_costs_dtype(batch))


def _backward(
    options: Options,
    workspace: Tensor,
    upstream: Tensor,
    sizes: Sequence[int],
    wanted: Sequence[bool],
    **inputs: "Unpack[_Inputs]",
) -> tuple[Tensor, ...]:
    """The four gradients, scaled by `upstream`. One that is not `wanted` is empty."""
    run = JointRun(Torch(inputs["encoder_out"]), inputs, integers_without_data(sizes), options)
    gradients = run.gradients([n for n, needed in zip(INPUT_NAMES, wanted, strict=True) if needed])
    run.call("backward", workspace, gradients=gradients, upstream=upstream.contiguous())
    return tuple(gradients.get(name, upstream.new_empty(0)) for name in INPUT_NAMES)


def _trace_backward(
    _options: Options,
    workspace: Tensor,
    upstream: Tensor,
    sizes: Sequence[int],
    wanted: Sequence[bool],
    **inputs: "Unpack[_Inputs]",
) -> tuple[Tensor, ...]:
    return tuple(
        x.new_empty(x.shape) if needed else upstream.new_empty(0)
        for x, needed in zip(_float_inputs(inputs).values(), wanted, strict=True)
    )


def _keep(
    for_backward: bool, **batch: "Unpack[_Batch]"
) -> tuple[dict[str, Tensor | None], dict[str, Any]]:
    return _float_inputs(batch), {"sizes": sizes_of(batch["targets"], batch["windows"])}


def _differentiate(
    options: Options,
    wanted: Sequence[str],
    workspace: Tensor,
    upstream: Tensor,
    sizes: Sequence[int],
    **inputs: "Unpack[_Inputs]",
) -> dict[str, Tensor]:
    flags = [name in wanted for name in INPUT_NAMES]
    made = joint_backward(
        options, workspace=workspace, upstream=upstream, sizes=sizes, wanted=flags, **inputs
    )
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
    _trace_occupancy,
    may_wait=True,
)
