"""The fused loss and its alignments on a device that our kernels don't support.

`TiledJoint` (`_loss/tiled/joint.py`) does the work with PyTorch's operators, and this file adds
autograd. `tiled_costs`, `tiled_best_path` and `tiled_occupancy` stand in for the operators of
`_joint_ops.py`. Each takes the options and the named tensors that `joint_arguments` returns.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from transduct._loss.joint import INPUT_NAMES, INTEGER_NAMES
from transduct._loss.keywords import Options
from transduct._loss.tiled.joint import Inputs, TiledJoint
from transduct.torch._schema import with_numbers
from transduct.torch._tensors import refuse_second_derivative
from transduct.torch._tiled.eager import runs_eagerly


def _by_name(inputs: Sequence[Tensor | None]) -> Inputs:
    return dict(zip(INPUT_NAMES, inputs, strict=True))


class _Gradients(torch.autograd.Function):
    """Computes the gradients, as an autograd node so that a second derivative raises."""

    @staticmethod
    def forward(
        ctx: Any, joint: TiledJoint, wanted: Sequence[str], upstream: Tensor, *inputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        return tuple(map(joint.gradients(_by_name(inputs), upstream, wanted).get, INPUT_NAMES))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        refuse_second_derivative()


class _Costs(torch.autograd.Function):
    """Computes the costs. The workspace becomes a saved tensor, which backward then frees."""

    @staticmethod
    def forward(ctx: Any, joint: TiledJoint, *inputs: Tensor | None) -> Tensor:
        costs = joint.forward(_by_name(inputs), for_backward=True)
        ctx.save_for_backward(joint.lattice.workspace, *inputs)
        ctx.joint, joint.lattice.workspace = joint, None
        ctx.set_materialize_grads(False)
        return costs

    @staticmethod
    @runs_eagerly
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        workspace, *inputs = ctx.saved_tensors
        needs = zip(INPUT_NAMES, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, needed in needs if needed]
        ctx.joint.lattice.workspace = workspace.cpu()  # Saved-tensor hooks may have moved it.
        try:
            return None, *_Gradients.apply(ctx.joint, wanted, upstream, *inputs)
        finally:
            ctx.joint.lattice.workspace = None


def _plan(options: Options, tensors: Mapping[str, Any]) -> tuple[TiledJoint, Inputs]:
    inputs = {name: tensors[name] for name in INPUT_NAMES}
    integers = {name: tensors[name] for name in INTEGER_NAMES}
    seed = 0 if tensors["seed"] is None else int(tensors["seed"].cpu())  # None without dropout.
    return TiledJoint(with_numbers(options), inputs, integers, seed), inputs


@runs_eagerly
def tiled_costs(options: Options, **tensors: Any) -> Tensor:
    """The differentiable `[B]` costs."""
    joint, inputs = _plan(options, tensors)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs.values()):
        costs: Tensor = _Costs.apply(joint, *inputs.values())
        return costs
    return joint.forward(inputs, for_backward=False)


@runs_eagerly
def tiled_best_path(options: Options, **tensors: Any) -> tuple[Tensor, ...]:
    """The labels' frames, durations and confidences, and the `[B]` costs."""
    joint, inputs = _plan(options, tensors)
    shape = tensors["targets"].shape
    return joint.align(
        inputs,
        label_frames=torch.empty(shape, dtype=torch.int64, device="cpu"),
        label_durations=torch.empty(shape, dtype=torch.int64, device="cpu"),
        label_confidences=torch.empty(shape, dtype=joint.lattice.real_dtype, device="cpu"),
    )


@runs_eagerly
def tiled_occupancy(options: Options, **tensors: Any) -> Tensor:
    """The `[B, T, U+1]` probabilities that a path visits each cell."""
    joint, inputs = _plan(options, tensors)
    shape = [*tensors["encoder_out"].shape[:2], tensors["predictor_out"].shape[1]]
    occupancy = torch.empty(shape, dtype=joint.lattice.real_dtype, device="cpu")
    return joint.align(inputs, occupancy=occupancy)[0]
