"""Runs the fused loss inside the hooks of the output layer, whose `linear` the loss replaces.

The loss needs only the layer's weight and bias. But FSDP, offloading, weight norm and pruning
prepare the weight in hooks round the layer's call, and FSDP also hooks the backward pass of the
result. So a layer that has hooks is really called, with `encoder_out` as its input. A
`TorchFunctionMode` intercepts the `linear` inside that call, and computes the `[B]` costs in its
place. The layer itself is never changed, so threads and replicas may share it.

The hooks thus see `encoder_out` where they expect activations, and costs where they expect logits.
That is harmless if they only look at these tensors, move them or cast them. Anything else would
give a wrong loss, and raises: `_Unchanged` detects it in forward, and `GradientGuard` in backward.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transduct import _torch_internals as internals
from transduct._torch_internals import count_writes
from transduct.torch._gradient_guard import GradientGuard

# A function that computes the `[B]` costs from the layer's input, weight and bias.
Costs = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# The moves and casts that a hook may apply.
_COPIES = (
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.clone, Tensor.contiguous),
    *(Tensor.type_as, Tensor.double, Tensor.float, Tensor.half, Tensor.bfloat16),
)
_WAY_OUT = (
    "The fused loss makes no logits: remove the hook, or use tiled_rnnt_loss, which calls the "
    "joiner with its hooks"
)


def _has_backward_hooks(layer: Any) -> bool:
    return internals.has_backward_hooks(layer) or internals.has_global_backward_hooks()


def _has_forward_hooks(layer: Any) -> bool:
    """Whether any hook runs with forward. Accelerate's offloading replaces `layer.forward`."""
    has_own = internals.has_forward_hooks(layer) or "forward" in layer.__dict__
    return has_own or internals.has_global_forward_hooks()


def _is_unwritten(tensor: Tensor, writes: int | None) -> bool:
    """Whether the tensor's count of writes is still `writes`. An unknown count (None) passes."""
    return writes is None or count_writes(tensor) in (writes, None)


def _is_in_place(function: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a function writes to its first argument, going by PyTorch's naming convention.

    This serves compiled graphs and inference tensors, which have no version counter.
    """
    name = getattr(function, "__name__", "")
    is_named_so = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_named_so or name == "__setitem__" or bool(kwargs.get("inplace"))


class _Unchanged:
    """Tells whether a tensor comes back from hooks as it was, but for a move or a cast.

    It tracks memory and writes, and never compares values: a clamp that happens to leave the costs
    as they are would still have changed the logits.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies = [(tensor, count_writes(tensor))]  # The tensor and its moved or cast copies.

    def add_copy(self, copy: Tensor) -> None:
        self._copies.append((copy, count_writes(copy)))

    def forget(self) -> None:
        """Count the tensor as changed, so that nothing matches from now on."""
        self._copies = []

    def matches(self, other: Any) -> bool:
        """Whether `other` has the tensor's values, and passes its gradient back as it is."""
        if not self.is_in(other):
            return False
        if not torch.is_grad_enabled() or other is self.tensor:
            return True
        return other.requires_grad == self.tensor.requires_grad and not self._has_own_backward(
            other
        )

    def _has_own_backward(self, view: Tensor) -> bool:
        """Whether a hook made `view` by a custom autograd Function, such as gradient reversal."""
        if torch.compiler.is_compiling():  # In a compiled graph only our own copies match.
            return False
        node: Any = view.grad_fn
        ours = [copy.grad_fn for copy, _ in self._copies]
        while (function := internals.function_of(node)) and node not in ours:
            if not function.__module__.startswith("torch."):
                return True
            node = node.next_functions[0][0]
        return False

    def is_in(self, other: Any) -> bool:
        """Whether `other` is the memory of the tensor or of a copy, unwritten."""
        if not isinstance(other, Tensor) or other.shape != self.tensor.shape:
            return False
        for copy, writes in self._copies:
            if other is copy:
                return _is_unwritten(copy, writes)
        # FSDP and backward hooks pass on a view of the whole tensor.
        return any(
            other.device == copy.device and other.is_set_to(copy) and _is_unwritten(copy, writes)
            for copy, writes in self._copies
        )


class _InPlaceOfLinear(TorchFunctionMode):
    """On this thread, runs `costs` in place of the `linear` that is given `encoder_out`.

    Until that call it tracks what hooks do to the input, and afterwards what they do to the costs.
    `result` stays None if no `linear` gets the unchanged input.
    """

    def __init__(self, encoder_out: Tensor, costs: Costs, guard: GradientGuard) -> None:
        super().__init__()
        self._input, self._costs, self._guard = _Unchanged(encoder_out), costs, guard
        self.result: _Unchanged | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and self.result is None:
            # Only a DTensor has `placements`. Pass it on, so that the loss raises its error for it.
            is_dtensor = hasattr(args[0], "placements")
            if is_dtensor or self._input.matches(args[0]):
                costs = self._costs(self._guard.take_back(args[0]), *args[1:])
                self.result = _Unchanged(self._guard.hand_over(costs))
                return self.result.tensor
        kwargs = kwargs or {}
        if len(args) == 0 or hasattr(args[0], "placements"):
            return function(*args, **kwargs)
        followed = self._input if self.result is None else self.result
        if function in _COPIES and followed.matches(args[0]):
            # A move or a cast rightly changes the gradient, so it runs outside the guard.
            copy = function(self._guard.take_back(args[0]), *args[1:], **kwargs)
            if copy.is_floating_point():
                copy = self._guard.hand_over(copy)
                followed.add_copy(copy)
            return copy
        if function is Tensor.register_hook and torch.compiler.is_compiling():
            followed.forget()  # Compiled code has no guard to show that the hook only looks.
        made = function(*args, **kwargs)
        if _is_in_place(function, kwargs) and followed.is_in(args[0]):
            followed.forget()
        return made


class _WithValues(torch.autograd.Function):
    """The costs as they were before a hook cast them, with the gradient going through the hook."""

    @staticmethod
    def forward(cast: Tensor, values: Tensor) -> Tensor:
        return values.to(cast.device, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.dtype = inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        return gradients[0].to(ctx.dtype), None


def as_forward_of(layer: Any, encoder_out: Tensor, predictor_out: Tensor, costs: Costs) -> Tensor:
    """`costs(encoder_out, layer.weight, layer.bias)`, computed inside the layer's hooks."""
    if isinstance(encoder_out, Tensor) and isinstance(predictor_out, Tensor):
        if _has_backward_hooks(layer):  # The guard does not work in compiled code.
            return _inside_hooks_eagerly(layer, encoder_out, predictor_out, costs)
        if _has_forward_hooks(layer):
            return _inside_hooks(layer, encoder_out, predictor_out, costs)
    return costs(encoder_out, layer.weight, layer.bias)


def _inside_hooks(layer: Any, encoder_out: Tensor, predictor_out: Tensor, costs: Costs) -> Tensor:
    message = f"a hook on output_layer changes a gradient. {_WAY_OUT}"
    guard = GradientGuard(message, compares_values=_has_backward_hooks(layer))
    layer_input = guard.hand_over(encoder_out, anchor=predictor_out)
    mode = _InPlaceOfLinear(layer_input, costs, guard)
    try:
        with mode:
            returned: Tensor = layer(layer_input)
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
    found, returned = mode.result.tensor, guard.take_back(returned)
    if returned.dtype == found.dtype:
        return returned
    # A hook has cast the costs as if they were logits, as under FSDP's `output_dtype`.
    unrounded: Tensor = _WithValues.apply(returned, found.detach())
    return unrounded


_inside_hooks_eagerly: Callable[..., Tensor] = internals.never_compiled(_inside_hooks)
