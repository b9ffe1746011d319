"""The losses that take whole logits, such as `rnnt_loss`, on a device without our kernels.

`HostLattices` (`_loss/tiled/lattices.py`) does the work with PyTorch's operators, and this file
adds autograd. `sum_lattices` and `read_lattices` stand in for the operators of `_rnnt_ops.py`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from transduct._loss.keywords import Options
from transduct._loss.tiled.arguments import Arguments, check_gradient
from transduct._loss.tiled.lattices import HostLattices
from transduct._loss.tiled.stored import KeptRows, make_gradient, write_gradient
from transduct._torch_internals import has_saved_tensor_hooks, is_functional
from transduct.torch._schema import with_numbers
from transduct.torch._tensors import refuse_second_derivative
from transduct.torch._tiled.eager import runs_eagerly


class _Gradient(torch.autograd.Function):
    """Computes the gradient, as an autograd node so that a second derivative raises."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, upstream: Tensor, reducer: Any, kept: KeptRows) -> Tensor:
        return make_gradient(reducer, logits, kept, upstream, logits.dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        refuse_second_derivative()


def _can_hold_gradient(logits: Tensor) -> bool:
    """Whether the logits can be overwritten by their gradient, which broadcast ones can't."""
    if is_functional(logits):  # A functional tensor's strides don't show whether it is broadcast.
        return False
    try:
        check_gradient(logits, logits)
    except ValueError:  # The logits are broadcast.
        return False
    return True


class _Costs(torch.autograd.Function):
    """Attaches the costs, which `HostLattices` has already computed, to the logits in autograd."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, lattices: HostLattices, inplace: bool) -> Tensor:
        ctx.save_for_backward(logits, *lattices.kept_rows())
        ctx.reducer, ctx.inplace = lattices.reducer, inplace
        ctx.set_materialize_grads(False)
        return lattices.costs.clone()

    @staticmethod
    @runs_eagerly
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        if upstream is None:
            return None, None, None
        logits, *saved = ctx.saved_tensors
        kept = KeptRows(*(x.cpu() for x in saved))  # Saved-tensor hooks may have moved them.
        # With `create_graph=True` the recorded graph needs the logits, so they are not overwritten.
        if ctx.inplace and not torch.is_grad_enabled() and _can_hold_gradient(logits):
            torch.autograd.graph.increment_version(logits)
            write_gradient(ctx.reducer, logits, kept, upstream, logits)
            return logits.detach(), None, None
        return _Gradient.apply(logits, upstream, ctx.reducer, kept), None, None


@runs_eagerly
def sum_lattices(
    options: Options,
    logits: Tensor,
    integers: Mapping[str, Tensor | None],
    starts: Tensor | None,
    inplace: bool,
) -> tuple[Tensor, HostLattices]:
    """The differentiable `[B]` costs, and the lattices that they come from."""
    lattices = HostLattices(Arguments(with_numbers(options), logits, integers, starts))
    if not (torch.is_grad_enabled() and logits.requires_grad):
        return lattices.costs, lattices
    # Autograd does not notice writes to what is saved through hooks, as under checkpointing.
    return _Costs.apply(logits, lattices, inplace and not has_saved_tensor_hooks()), lattices


read_lattices = runs_eagerly(HostLattices.read)
