"""Gives a function a custom derivative that works in autograd, `torch.compile` and `torch.func`.

No single form of `autograd.Function` suits all three, so `differentiable` makes two and picks one
at each call. `product` and `drop_negligible`, at the end, are made with it for `_scores.py`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transduct._arrays.route import has_kernels, is_autocasting
from transduct._torch_internals import are_transforms_active, nonstrict_trace


def differentiable(
    function: Callable[..., Tensor], derivative: Callable[..., Any], tangent: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """`function`, of tensors alone, with these rules.

    Args:
        derivative: From `(which inputs need one, upstream, *inputs)` to the inputs' gradients.
        tangent: From `(*inputs, *their tangents)` to the result's tangent.
    """

    class Plain(torch.autograd.Function):
        """Dynamo can trace this form, and it is the quicker to call."""

        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return function(*inputs)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            return derivative(ctx.needs_input_grad, *upstream, *ctx.saved_tensors)

    class Transformed(Plain):
        """`torch.func` needs this form."""

        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Tensor:
            return function(*inputs)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
            return tangent(*ctx.saved_tensors, *tangents)

    def transformed(*inputs: Tensor) -> Any:
        return Transformed.apply(*inputs)

    def call(*inputs: Tensor) -> Any:
        if not are_transforms_active():
            needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            return Plain.apply(*inputs) if needs_gradient else function(*inputs)
        # Dynamo can't trace `Transformed`, so it is left to the compiler's next stage.
        if torch.compiler.is_dynamo_compiling():
            return nonstrict_trace(transformed)(*inputs)
        return transformed(*inputs)

    return call


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    # A compiled gradient may run under an autocast that was off while forward was traced. A device
    # with kernels always has autocast, and asking would break the graph on older PyTorch.
    may_be_cast_later = torch.compiler.is_compiling() and (
        has_kernels(left.device) or torch.amp.is_autocast_available(left.device.type)
    )
    if not (may_be_cast_later or is_autocasting(left.device)):
        return left @ right.mT
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.mT


def _product_gradients(needs: Any, upstream: Tensor, left: Tensor, right: Tensor) -> Any:
    return (
        _multiply(upstream, right.mT) if needs[0] else None,
        _multiply(upstream.mT, left.mT) if needs[1] else None,
    )


def _product_tangent(left: Tensor, right: Tensor, of_left: Tensor, of_right: Tensor) -> Tensor:
    return _multiply(of_left, right) + _multiply(left, of_right)


# `left @ right.mT`, in their dtype. Turning autocast off round a plain product is not enough:
# `torch.compile` and `torch.func` make its gradient under the caller's autocast.
product = differentiable(_multiply, _product_gradients, _product_tangent)


def _without_negligible(_needs: Any, upstream: Tensor, _scores: Tensor) -> Tensor:
    sizes = upstream.abs()
    return upstream.masked_fill(sizes < 1e-12 * sizes.amax((1, 2, 3), keepdim=True), 0)


# The identity on `[B, T, S+1, 2]` scores, whose gradient is zero below 1e-12 of an utterance's
# largest. Posteriors far from the paths would be subnormal in float32, which makes the products of
# the backward pass, ours and the model's, tens of times slower on a CPU.
drop_negligible = differentiable(
    lambda x: x.view_as(x), _without_negligible, lambda _, tangent: tangent.view_as(tangent)
)
