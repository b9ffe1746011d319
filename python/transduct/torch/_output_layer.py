"""Runs the fused loss as the forward of the output layer that it stands for.

FSDP, offloading, weight norm and pruning prepare a layer's weight in hooks round its call, and FSDP
also hooks the backward pass of its result. So the layer is called, on `encoder_out`, and the loss
takes the place of the one `linear` inside it. The layer itself is never changed, so threads and
replicas may share it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# From the layer's input, weight and bias to the `[B]` costs.
Costs = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_WAY_OUT = "The fused loss makes no logits: remove the hook, or make them and use rnnt_loss"


def check_layer(layer: Any) -> None:
    """Only a layer that is no more than its `weight` and `bias` can stand for them."""
    if isinstance(layer, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            "output_layer is a DistributedDataParallel, which averages its gradients only if the "
            "loss is computed inside its forward: wrap a module that holds the layer and the loss"
        )
    if getattr(type(layer), "forward", None) is not torch.nn.Linear.forward:
        raise TypeError(
            f"output_layer must be a torch.nn.Linear, but {type(layer).__name__} has another "
            "forward. If that is affine, pass its weight and bias to joint_rnnt_loss"
        )


def _has_hooks(layer: Any) -> bool:
    """Accelerate's offloading puts its hook in an attribute `forward` of the layer itself."""
    before = len(layer._forward_pre_hooks) + len(layer._backward_pre_hooks)
    after = len(layer._forward_hooks) + len(layer._backward_hooks)
    return before + after > 0 or "forward" in layer.__dict__


class _Unchanged:
    """Tells whether a tensor comes back from hooks with its values, but for a move or a cast."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._version = self._version_now()

    def _version_now(self) -> int:
        has_none = torch.compiler.is_compiling() or self.tensor.is_inference()
        return 0 if has_none else self.tensor._version

    def matches(self, other: Any) -> bool:
        if self._version_now() != self._version:
            return False
        if other is self.tensor:
            return True
        if not isinstance(other, Tensor) or other.shape != self.tensor.shape:
            return False
        if hasattr(other, "placements"):  # A DTensor, which the loss refuses by name.
            return True
        ours = self.tensor.detach().to(other)
        return ours.is_set_to(other) or bool(((ours == other) | ours.isnan()).all())


class _InPlaceOfLinear(TorchFunctionMode):
    """On this thread, runs `costs` in place of the `linear` that is given `encoder_out`."""

    def __init__(self, encoder_out: Tensor, costs: Costs) -> None:
        super().__init__()
        self._input, self._costs = _Unchanged(encoder_out), costs
        self.result: _Unchanged | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            function is not torch.nn.functional.linear
            or self.result is not None
            or not self._input.matches(args[0])
        ):
            return function(*args, **(kwargs or {}))
        self.result = _Unchanged(self._costs(*args))
        return self.result.tensor


def as_forward_of(layer: Any, encoder_out: Tensor, costs: Costs) -> Tensor:
    """`costs(encoder_out, layer.weight, layer.bias)`, inside the layer's hooks."""
    if not _has_hooks(layer) or not isinstance(encoder_out, Tensor):
        return costs(encoder_out, layer.weight, layer.bias)
    mode = _InPlaceOfLinear(encoder_out, costs)
    try:
        with mode:
            returned: Tensor = layer(encoder_out)
    except (RuntimeError, IndexError, ValueError) as error:
        if mode.result is None:
            raise
        raise RuntimeError(
            f"a hook on output_layer failed on the costs, which it got for logits. {_WAY_OUT}"
        ) from error
    if mode.result is None:
        raise RuntimeError(f"a hook on output_layer changes its input or its forward. {_WAY_OUT}")
    if not mode.result.matches(returned):
        raise RuntimeError(f"a hook on output_layer changes its output. {_WAY_OUT}")
    return returned.to(mode.result.tensor.dtype)
