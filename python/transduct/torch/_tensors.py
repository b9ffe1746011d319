"""Checks a call's tensors, and tells an ordinary eager call from a traced or transformed one."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from transduct._torch_internals import (
    are_transforms_active,
    count_dispatch_modes,
    has_storage,
    is_exporting,
    is_in_forward_mode,
)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def are_plain(*values: Any) -> bool:
    """Whether C++ may read the memory of the tensors among `values` directly.

    They must be ordinary tensors with data, and nothing may be tracing or intercepting operators.
    """
    if (
        torch.compiler.is_compiling()
        or are_transforms_active()
        or count_dispatch_modes() > 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    ):
        return False
    for x in values:
        if type(x) in _PLAIN_TYPES:
            if x.is_meta or not has_storage(x):
                return False
        elif x is not None and isinstance(x, Tensor):
            return False
    return True


def may_be_differentiated(*inputs: Tensor | None) -> bool:
    """False only if no backward pass can reach these tensors through the call being made."""
    # `torch.compile` compiles again if the gradient mode or a `requires_grad` changes.
    is_compiled_for_this_mode = (
        torch.compiler.is_dynamo_compiling() and not is_exporting() and not are_transforms_active()
    )
    if not (is_compiled_for_this_mode or are_plain(*inputs)):
        return True  # A traced program may later run with gradients.
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def refuse_forward_mode() -> NoReturn:
    """Raise the error for `jvp`, `jacfwd`, `hessian` and dual tensors."""
    raise RuntimeError(
        "the transducer loss has no forward-mode derivative, and no second derivative; use "
        "backward, or torch.func's grad, vjp or jacrev"
    )


def refuse_second_derivative() -> NoReturn:
    """Raise where a gradient of the loss is itself differentiated."""
    raise RuntimeError(
        "the transducer loss has no second derivative: detach its gradient, or take finite "
        "differences of it"
    )


def check_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """Raise for an argument that is no tensor, a DTensor or a dual tensor.

    A meta tensor is refused too, unless the first required tensor is also on the meta device.
    """
    first_name, first = next(iter(required.items()))
    may_be_dual = not torch.compiler.is_compiling() and is_in_forward_mode()
    for name, tensor in (*required.items(), *optional.items()):
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if type(tensor) is not Tensor and hasattr(tensor, "placements"):
            raise TypeError(
                f"{name} is a DTensor, but the loss needs whole tensors. For an output layer that "
                "FSDP shards, give the layer to JointRNNTLoss inside the model's forward, which "
                "lets FSDP gather it. Logits and layers split by tensor parallelism must be "
                "gathered first"
            )
        if tensor.is_meta and not first.is_meta:
            raise ValueError(f"{name} is on the meta device, but {first_name} is on {first.device}")
        if may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None:
            refuse_forward_mode()
