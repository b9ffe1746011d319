"""Registers custom operators for the steps of the k2 functions that branch on tensors' values.

Python can't read a value under `torch.compile`, `torch.export` or `vmap`. A custom operator is
opaque to them, and its implementation gets real tensors when it runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.route import has_kernels
from transduct._torch_internals import are_transforms_active, count_dispatch_modes, never_compiled
from transduct.k2._derivatives import differentiable
from transduct.torch._tensors import are_plain, refuse_forward_mode

_library = torch.library.Library("transduct", "FRAGMENT")


def can_read(*tensors: Tensor) -> bool:
    """Whether Python may read the tensors' values directly, without a custom operator.

    In an eager call, that includes tensors without storage on a device that lacks our kernels.
    """
    return are_plain(*tensors) or (
        are_plain()
        and all(are_plain(x) or not (x.is_meta or has_kernels(x.device)) for x in tensors)
    )


def _member(arguments: Sequence[Any], axes: Sequence[Any], index: int) -> list[Any]:
    """The arguments of one of a `vmap`'s calls. `axes` has an int for each that is mapped."""
    return [
        x.select(axis, index) if isinstance(axis, int) else x
        for x, axis in zip(arguments, axes, strict=True)
    ]


def define(name: str, schema: str, run: Callable[..., Tensor], trace: Callable[..., Tensor]) -> Any:
    """Register an operator, as yet without a derivative. `trace` gives its result's shape alone."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    operator = getattr(torch.ops.transduct, name).default

    def run_each(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        if info.batch_size == 0:
            raise ValueError("the transducer loss can't be under a vmap over no members")
        results = [operator(*_member(arguments, axes, i)) for i in range(info.batch_size)]
        # Only the pruning ranges have a shape that depends on the values.
        if any(result.shape != results[0].shape for result in results):
            raise ValueError(
                "under vmap every member's ranges must have one width, but s_range is too small "
                f"for some; raise it to {max(result.shape[-1] for result in results)}"
            )
        return torch.stack(results), 0

    # Where a graph breaks at the operator, torch.compile would go on to compile `run` itself.
    _library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, trace, lib=_library)
    torch.library.register_vmap(operator, run_each, lib=_library)
    return operator


def with_derivative(operator: Any, derivative: Callable[..., Any]) -> Callable[..., Tensor]:
    """Give a custom operator a derivative, both by `differentiable` and for exported programs."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    def backward(ctx: Any, upstream: Tensor) -> Any:
        return derivative(ctx.needs_input_grad, upstream, *ctx.saved_tensors)

    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    return differentiable(operator, derivative, lambda *_: refuse_forward_mode())


# `Tensor.any`, but that under `vmap` it has one answer for all members, which Python can read.
_library.define("k2_any(Tensor flags) -> Tensor")
_library.impl("k2_any", torch.any, "CompositeExplicitAutograd")
_any = torch.ops.transduct.k2_any.default
torch.library.register_vmap(_any, lambda _info, _axes, flags: (_any(flags), None), lib=_library)


def read_any(flags: Tensor) -> bool | None:
    """Whether any flag is set, or None while a graph is being traced, when that is unknown."""
    if can_read(flags):
        return bool(flags.any())
    is_traced = torch.compiler.is_compiling() or count_dispatch_modes() > 0 or flags.is_meta
    return bool(_any(flags)) if are_transforms_active() and not is_traced else None
