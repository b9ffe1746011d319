"""Detects a user's hook that changes a gradient on its way through the output layer.

Such a hook expects the gradient of the logits or of the activations. The fused loss makes neither,
so the hook would change another gradient (see `_output_layer.py`), and training would be wrong.
Hooks that only look at a gradient are allowed. In forward, the guard brackets the hooks:

    tensor -> hand_over -> the user's hooks -> take_back -> tensor

Backward runs from right to left. It records the gradient at `take_back`, and at `hand_over` it
requires the same memory with no write in between.
"""

from typing import Any

import torch
from torch import Tensor

from transduct._torch_internals import count_writes, has_storage


class _Alias(torch.autograd.Function):
    """The identity as a new autograd node. It shares memory but is no view, which FSDP warns of.

    `anchor` is an unused input. It makes backward visit this node even when only `anchor` needs a
    gradient.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, anchor: Tensor | None) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        return gradients[0], None


def _alias(tensor: Tensor, anchor: Tensor | None = None) -> Tensor:
    alias: Tensor = _Alias.apply(tensor, anchor)
    return alias


def _needs_guard(*tensors: Tensor | None) -> bool:
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return is_recorded and any(x is not None and x.requires_grad for x in tensors)


class GradientGuard:
    """Checks one tensor's path through hooks. Calls of `hand_over` and `take_back` alternate.

    A changed gradient raises RuntimeError with `message`. PyTorch's version counter misses a write
    through `.data`, which is detected only if `compares_values` is true. Comparing values costs a
    copy of the gradient and a wait for its device.
    """

    def __init__(self, message: str, compares_values: bool) -> None:
        self._message, self._compares_values = message, compares_values
        # What `_record` saw: the gradient, its count of writes, and perhaps a copy of its values.
        # If `_check` finds None, the gradient has come by a path that bypasses `take_back`.
        self._sent: tuple[Tensor, int | None, Tensor | None] | None = None

    def hand_over(self, tensor: Tensor, anchor: Tensor | None = None) -> Tensor:
        """An alias of `tensor` to give to the hooks.

        The check also runs if `anchor` needs a gradient and `tensor` does not.
        """
        if not _needs_guard(tensor, anchor):
            return tensor
        hidden = _alias(tensor, anchor)  # A hook can reach the second alias, but not this one.
        hidden.register_hook(self._check)
        return _alias(hidden)

    def take_back(self, tensor: Tensor) -> Tensor:
        """An alias of what the hooks have passed on."""
        if not _needs_guard(tensor):
            return tensor
        hidden = _alias(tensor)  # The caller's own hooks on the second alias run before ours.
        hidden.register_hook(self._record)
        return _alias(hidden)

    def _record(self, gradient: Tensor) -> None:
        values = gradient.clone() if self._compares_values else None
        self._sent = gradient, count_writes(gradient), values

    def _check(self, gradient: Tensor) -> None:
        sent, self._sent = self._sent, None
        if not has_storage(gradient):  # `vmap` has batched the gradient, so it has no address.
            return
        if sent is None or not _is_unchanged(gradient, *sent):
            raise RuntimeError(self._message)


def _is_unchanged(got: Tensor, sent: Tensor, writes: int | None, values: Tensor | None) -> bool:
    if got.data_ptr() != sent.data_ptr() or count_writes(sent) != writes:
        return False
    return values is None or torch.allclose(got, values, rtol=0, atol=0, equal_nan=True)
