"""Checks any framework's array, and exports it by DLPack for the extension, without a copy."""

import sys
from typing import Any

import numpy as np

from transduct._arrays.frameworks import LEGACY_STREAM, capsule_of, is_instance, on_cuda
from transduct._runtime.arguments import integer

_NO_STREAM = -1  # DLPack's request for no ordering.
_USER_DEFINED = 2  # NumPy's `dtype.isbuiltin` for a type that another package adds.


def int32(value: Any, name: str) -> int:
    """Return `value` as a rank, a size or a tag. Raise unless it is an integer of 32 bits."""
    number = value if type(value) is int else integer(value, name)
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"{name} is {number}, which does not fit in 32 bits")
    return number


def export(array: Any, sending: bool, blocking: bool) -> tuple[Any, str | None]:
    """Return `array` in a form that DLPack takes, and the name of its dtype or None.

    The name is given only if DLPack can't carry the dtype, so that the array is viewed as integers.
    A blocking call on a GPU comes after the work on the framework's current stream.
    """
    call = "send" if sending else "recv"
    if isinstance(array, np.ndarray):
        return _export_numpy(array, call)
    if is_instance(array, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if blocking and array.is_cuda:
            device = array.device
            torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))
        return export_tensor(torch, array, call)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{call}: array must be an array, not {type(array).__name__}")
    if not sending and is_instance(array, "jax", "Array"):
        raise TypeError("recv: array is a JAX array, which can't be written")
    name, written = f"{call}: array", not sending
    if not on_cuda(array):
        return capsule_of(array, name, written), None
    if is_instance(array, "jax", "Array"):  # JAX has no stream that the user could wait for.
        return array.block_until_ready().__dlpack__(), None
    return capsule_of(array, name, written, stream=LEGACY_STREAM if blocking else _NO_STREAM), None


def export_tensor(torch: Any, tensor: Any, call: str) -> tuple[Any, str | None]:
    """Do `export` for a PyTorch tensor. Unlike `__dlpack__`, it is quick and orders no stream."""
    check_tensor(torch, tensor, call)
    dtype = tensor.dtype
    if dtype.itemsize == 1 and dtype not in (torch.uint8, torch.int8, torch.bool):
        # The small float dtypes go by name, since PyTorch 2.9 exports none of them.
        return torch.to_dlpack(tensor.view(torch.uint8)), str(dtype).removeprefix("torch.")
    return torch.to_dlpack(tensor), None


def check_tensor(torch: Any, tensor: Any, call: str) -> None:
    """Raise unless a PyTorch tensor's memory holds its values as they are."""
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"{call}: the tensor is {tensor.layout} on {tensor.device}, but must be dense and on "
            "the CPU or a CUDA device"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{call}: the tensor is a conjugated or negated view; use resolve_conj and resolve_neg"
        )


def _export_numpy(array: np.ndarray[Any, Any], call: str) -> tuple[Any, str | None]:
    dtype = array.dtype
    if call == "recv" and not array.flags.writeable:
        raise ValueError("recv: array is read-only")
    if not dtype.isnative:
        raise TypeError(f"{call}: array has dtype {dtype.str}, which is not in native byte order")
    # The kinds are bool, numbers, and V, which added types such as bfloat16 have. Records, raw
    # bytes and long doubles (g and G) are refused.
    if dtype.kind not in "biufcV" or dtype.names or dtype.char in "gG" or dtype.type is np.void:
        raise TypeError(f"{call}: array has dtype {dtype}, which is not supported")
    if not array.flags.c_contiguous and any(stride % dtype.itemsize for stride in array.strides):
        raise ValueError(f"{call}: array has strides {array.strides}, which split its elements")
    if dtype.isbuiltin == _USER_DEFINED:  # bfloat16 and float8, which NumPy does not export.
        return array.view(f"u{dtype.itemsize}"), dtype.name
    return array, None
