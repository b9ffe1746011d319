"""Picks the `Framework` for a call from its first array, and defines those for CuPy and JAX.

No framework is imported here: if the caller has one of its arrays, it is in `sys.modules` already.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from transduct import _core
from transduct._arrays.frameworks import Framework, is_instance, on_cuda, refuse_jax_tracer


class _Cupy(Framework):
    def __init__(self, logits: Any) -> None:
        self._cupy = sys.modules["cupy"]
        self._device = logits.device
        with self._device:
            self.cuda_stream = self._cupy.cuda.get_current_stream().ptr

    def _dlpack_view(self, array: Any, name: str, written: bool) -> _core.View:
        with self._device:
            return super()._dlpack_view(array, name, written)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        with self._device:
            return self._cupy.empty(shape, dtype)


class _Jax(Framework):
    def __init__(self, logits: Any, name: str) -> None:
        self._jax = sys.modules["jax"]
        refuse_jax_tracer(logits, name)
        if len(logits.devices()) > 1:
            raise ValueError(f"{name} is sharded over several devices; use transduct.jax")
        (self._device,) = logits.devices()
        self._gpu = self._device if on_cuda(logits) else None  # None for an array on the host.

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        if self._gpu is None:
            return super().empty(shape, dtype)
        # JAX reserves most of the GPU's memory, so we allocate through JAX. Writing to this array
        # is safe, since nothing else refers to it yet.
        with self._jax.default_device(self._gpu):
            return self._jax.numpy.zeros(shape, dtype, device=self._gpu)

    def answer(self, *arrays: Any) -> tuple[Any, ...]:
        if self._gpu is None:
            return tuple(self._adopt(x) if isinstance(x, np.ndarray) else x for x in arrays)
        # JAX has no current stream that could be ordered after ours.
        _core.synchronize_default_stream(self._gpu.local_hardware_id)
        return arrays

    def _adopt(self, array: np.ndarray[Any, Any]) -> Any:
        """A host result as a JAX array on the input's device."""
        if array.dtype.name != "bfloat16":
            adopted = self._jax.dlpack.from_dlpack(array)
            if adopted.device == self._device:
                return adopted
            return self._jax.device_put(adopted, self._device)
        return self._adopt(array.view(np.uint16)).view(array.dtype)  # NumPy exports no bfloat16.


def framework_of(logits: Any, name: str = "logits") -> Framework:
    """The framework of `logits`, to which the results of the call will belong."""
    if is_instance(logits, "torch", "Tensor"):
        from transduct._arrays.torch_tensors import Torch

        return Torch(logits)
    if is_instance(logits, "cupy", "ndarray"):
        return _Cupy(logits)
    if is_instance(logits, "jax", "Array"):
        return _Jax(logits, name)
    if not isinstance(logits, np.ndarray) and on_cuda(logits):
        raise TypeError(f"{name} on a GPU must be a PyTorch, CuPy or JAX array")
    return Framework()
