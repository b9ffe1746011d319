"""Runs the fused loss as the forward of the output layer that it stands for.

FSDP, offloading, weight norm and pruning prepare a layer's weight in hooks round its call, and FSDP
also hooks the backward pass of its result. So the layer is called, on `encoder_out`, and the loss
takes the place of the one `linear` inside it. The layer itself is never changed, so threads and
replicas may share it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# From the layer's input, weight and bias to the `[B]` costs.
Costs = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_COPIES = (
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.clone, Tensor.contiguous),
    *(Tensor.type_as, Tensor.double, Tensor.float, Tensor.half, Tensor.bfloat16),
)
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


def _version_of(tensor: Tensor) -> int | None:
    """The count of writes to it, where PyTorch keeps one."""
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def _is_unwritten(tensor: Tensor, version: int | None) -> bool:
    return version is None or _version_of(tensor) in (version, None)


def _is_in_place(function: Any, kwargs: Mapping[str, Any]) -> bool:
    """By PyTorch's naming, for the compiled graphs and inference tensors that count no writes."""
    name = getattr(function, "__name__", "")
    is_named_so = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_named_so or name == "__setitem__" or bool(kwargs.get("inplace"))


class _Unchanged:
    """Tells whether a tensor comes back from hooks as it was, but for a move or a cast.

    It goes by what was done, never by the values: a clamp that leaves the costs as they are would
    still have changed the logits.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies = [(tensor, _version_of(tensor))]

    def add_copy(self, copy: Tensor) -> None:
        self._copies.append((copy, _version_of(copy)))

    def forget(self) -> None:
        """Nothing matches from now on."""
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
        """Whether a hook made it by an autograd Function of its own, such as gradient reversal."""
        if torch.compiler.is_compiling():  # Only our own copies match there.
            return False
        node: Any = view.grad_fn
        ours = [copy.grad_fn for copy, _ in self._copies]
        while hasattr(node, "_forward_cls") and node not in ours:
            if not node._forward_cls.__module__.startswith("torch."):
                return True
            node = node.next_functions[0][0]
        return False

    def is_in(self, other: Any) -> bool:
        """Whether `other` is the memory of the tensor or of a copy, unwritten."""
        if not isinstance(other, Tensor) or other.shape != self.tensor.shape:
            return False
        for copy, version in self._copies:
            if other is copy:
                return _is_unwritten(copy, version)
        # FSDP and backward hooks pass on a view of the whole tensor.
        return any(
            other.device == copy.device and other.is_set_to(copy) and _is_unwritten(copy, version)
            for copy, version in self._copies
        )


class _InPlaceOfLinear(TorchFunctionMode):
    """On this thread, runs `costs` in place of the `linear` that is given `encoder_out`."""

    def __init__(self, encoder_out: Tensor, costs: Costs) -> None:
        super().__init__()
        self._input, self._costs = _Unchanged(encoder_out), costs
        self.result: _Unchanged | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and self.result is None:
            is_dtensor = hasattr(args[0], "placements")  # The loss refuses it by name.
            if is_dtensor or self._input.matches(args[0]):
                self.result = _Unchanged(self._costs(*args))
                return self.result.tensor
        made = function(*args, **(kwargs or {}))
        if len(args) == 0 or hasattr(args[0], "placements"):
            return made
        followed = self._input if self.result is None else self.result
        if function in _COPIES:
            if made.is_floating_point() and followed.matches(args[0]):
                followed.add_copy(made)
        elif _is_in_place(function, kwargs or {}) and followed.is_in(args[0]):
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
    found = mode.result.tensor
    if returned.dtype == found.dtype:
        return returned
    unrounded: Tensor = _WithValues.apply(returned, found.detach())  # type: ignore[no-untyped-call]
    return unrounded
