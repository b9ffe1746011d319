"""Chooses what computes the loss of a PyTorch tensor: our kernels, or PyTorch's operators.

We have kernels for the CPU and, in a CUDA build, for NVIDIA's GPUs. Every other device uses
`_loss/tiled`, and so does every device if TRANSDUCT_KERNELS is `torch`.
"""

import functools
import math

import torch

from transduct import _core
from transduct._runtime.machine import is_torch_requested

_HAS_CUDA_KERNELS = _core.built_with_cuda()


def has_kernels(device: torch.device) -> bool:
    """Whether this build has kernels for the device."""
    kind = device.type
    # ROCm's tensors call their device `cuda` too, but our kernels can't read them.
    return kind == "cpu" or (kind == "cuda" and _HAS_CUDA_KERNELS and torch.version.hip is None)


def uses_torch_operators(tensor: torch.Tensor) -> bool:
    """Whether the loss of this tensor is computed by PyTorch's operators, a tile at a time.

    A meta tensor never is: it needs only shapes, which our registered operators give.
    """
    if is_torch_requested():
        return not tensor.is_meta
    return not (tensor.is_cpu or tensor.is_meta or has_kernels(tensor.device))


def is_autocasting(device: torch.device) -> bool:
    """Whether autocast is on. On a device without autocast, even turning it off would raise."""
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@functools.cache
def require_infinities(device: torch.device) -> None:
    """Raise if the device overflows to a finite number, not to infinity. Success is cached."""
    given = torch.tensor([-1e30, 1e30, math.nan], dtype=torch.float32, device="cpu")
    low, high, undefined = (given.to(device) * 1e30).cpu().tolist()
    if not (low == -math.inf and high == math.inf and math.isnan(undefined)):
        raise RuntimeError(
            f"the transducer loss needs infinities and NaN, but the arithmetic of {device} "
            "saturates. On an Ascend card that has them, set INF_NAN_MODE_ENABLE=1; on any other, "
            "give the loss its inputs on the CPU"
        )
