"""What kind of tensors a call has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether they hold data, and nothing traces or intercepts their operators."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._len_torch_dispatch_stack() == 0
        and all(
            x is None
            or (
                type(x) in (Tensor, torch.nn.Parameter)
                and torch._C._has_storage(x)
                and not x.is_meta
            )
            for x in tensors
        )
    )


def check_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """Raise for what the operators can't take. The first tensor decides the device."""
    first_name, first = next(iter(required.items()))
    given = {**required, **{name: x for name, x in optional.items() if x is not None}}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_meta and not first.is_meta:
            raise ValueError(f"{name} is on the meta device, but {first_name} is on {first.device}")
        if (
            not torch.compiler.is_compiling()
            and tensor.is_floating_point()
            and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise RuntimeError("the transducer loss has no forward-mode derivative")
