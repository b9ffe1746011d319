"""The `Framework` for PyTorch, which uses PyTorch's current stream, allocator and threads."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from transduct import _core
from transduct._arrays.frameworks import Framework
from transduct._arrays.route import has_kernels, uses_torch_operators
from transduct._torch_internals import is_profiling

# Host results of at least this many bytes come from our pool, which saves the page faults of fresh
# memory. Smaller tensors don't incur those.
_SMALLEST_POOLED = 1 << 16
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


def dtype_name(dtype: torch.dtype) -> str:
    """The name that NumPy uses."""
    return _DTYPE_NAMES[dtype]


def check_dense(tensor: torch.Tensor, name: str) -> None:
    """Raise for a sparse tensor, or any other that has no strides."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}, but must be a dense tensor")


def check_beside(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    """Raise unless the tensor is on the host or on the device of a call's other inputs."""
    if not tensor.is_cpu and tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but must be on the host or with the other inputs, on "
            f"{device}"
        )


class Torch(Framework):
    """Reads tensors, and allocates results on the device of `logits`."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._device = logits.device
        if is_profiling():
            self.stage_range = torch.profiler.record_function
        if logits.is_cuda and has_kernels(self._device):
            self.cuda_stream = torch.cuda.current_stream(self._device).cuda_stream
            self.allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        else:
            self.torch_threads = torch.get_num_threads()

    def needs_torch_operators(self, logits: Any) -> bool:
        return uses_torch_operators(logits)

    def view(self, array: Any, name: str) -> _core.View:
        if not isinstance(array, torch.Tensor):
            return super().view(array, name)
        is_cpu = array.is_cpu
        if not (is_cpu or has_kernels(array.device)):
            check_beside(array, name, self._device)
            raise ValueError(
                f"{name} is on {array.device}, for which this build has no kernels. Call the loss "
                "from Python there, outside any exported program"
            )
        if array.layout is not torch.strided:  # Tested here to save a Python call for each view.
            check_dense(array, name)
        if array.is_neg():  # A lazily negated view's memory holds the opposite signs.
            array = array.resolve_neg()
        dtype, index = _DTYPE_NAMES[array.dtype], -1 if is_cpu else array.get_device()
        return _core.View(name, array, array.data_ptr(), dtype, array.shape, array.stride(), index)

    def empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        kind: torch.dtype = getattr(torch, dtype)
        size = math.prod(shape) * kind.itemsize
        if size < _SMALLEST_POOLED or self._device.type != "cpu":
            return torch.empty(shape, dtype=kind, device=self._device)
        storage = torch.from_numpy(_core.host_bytes(size)).untyped_storage()
        return torch.empty(0, dtype=kind, device=self._device).set_(storage, 0, shape, ())
