"""Reading each framework's arrays without a copy, and answering in kind."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from transduct import _core

_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_LEGACY_STREAM = 1  # DLPack's and CUDA's name for stream 0.

IntegerViews = tuple[_core.View, _core.View, _core.View, _core.View | None]


def _is(array: object, module: str, name: str) -> bool:
    """Whether `array` is a `module.name`, without importing the module."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _on_cuda(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA


class Framework:
    """Where one call's arrays come from. This base class answers with NumPy."""

    cuda_stream = 0
    torch_threads = 0
    allows_tf32 = False

    def view(self, array: Any, name: str) -> _core.View:
        """An input, which may belong to another framework or be a list."""
        if _is(array, "torch", "Tensor"):
            array = array.detach()
        if isinstance(array, np.ndarray):
            if not _is_plain(array):
                array = np.array(array, array.dtype.newbyteorder("="))
            return _numpy_view(array, name)
        if isinstance(array, list | tuple):
            try:
                values = np.array(array)
            except ValueError as error:
                raise ValueError(f"{name} has rows of different lengths; pad them") from error
            return _numpy_view(values if values.size else values.astype(np.int64), name)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
        order = {"stream": self.cuda_stream or _LEGACY_STREAM} if _on_cuda(array) else {}
        return _core.View.from_dlpack(name, array.__dlpack__(**order))

    def optional_view(self, array: Any, name: str) -> _core.View | None:
        """An input that may be None."""
        return None if array is None else self.view(array, name)

    def integer_views(
        self, targets: Any, logit_lengths: Any, target_lengths: Any, windows: Any
    ) -> IntegerViews:
        """The integers that every loss takes."""
        return (
            self.view(targets, "targets"),
            self.view(logit_lengths, "logit_lengths"),
            self.view(target_lengths, "target_lengths"),
            self.optional_view(windows, "windows"),
        )

    def output_view(self, array: Any, name: str) -> _core.View:
        """An array that will be written."""
        if isinstance(array, np.ndarray) and not (array.flags.writeable and _is_plain(array)):
            raise ValueError(f"{name} must be writeable, aligned and in native byte order")
        if isinstance(array, list | tuple) or _is(array, "jax", "Array"):
            raise TypeError(f"{name} must be an array that can be written in place")
        return self.view(array, name)

    def mark_written(self, array: Any) -> None:
        """Let autograd know, so that a graph that saved the old values refuses to use the new."""
        if _is(array, "torch", "Tensor"):
            sys.modules["torch"].autograd.graph.increment_version(array)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        """Uninitialised memory beside the logits."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return _core.host_bytes(size).view(dtype).reshape(shape)

    def answer(self, *arrays: Any) -> tuple[Any, ...]:
        """Results made by `empty`, as the caller gets them."""
        return arrays


def _is_plain(array: np.ndarray[Any, Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _numpy_view(array: np.ndarray[Any, Any], name: str) -> _core.View:
    # Not through DLPack, by which NumPy exports no bfloat16.
    strides = [stride // max(array.itemsize, 1) for stride in array.strides]
    return _core.View(name, array, array.ctypes.data, array.dtype.name, array.shape, strides, -1)


class _Cupy(Framework):
    def __init__(self, logits: Any) -> None:
        self._cupy = sys.modules["cupy"]
        self._device = logits.device
        with self._device:
            self.cuda_stream = self._cupy.cuda.get_current_stream().ptr

    def view(self, array: Any, name: str) -> _core.View:
        with self._device:
            return super().view(array, name)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        with self._device:
            return self._cupy.empty(shape, dtype)


class _Jax(Framework):
    def __init__(self, logits: Any, name: str) -> None:
        self._jax = sys.modules["jax"]
        if isinstance(logits, self._jax.core.Tracer):
            raise TypeError(f"{name} is being traced by JAX; call the loss outside jit and grad")
        self._gpu = logits.device if _on_cuda(logits) else None

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        if self._gpu is None:
            return super().empty(shape, dtype)
        # JAX holds most of the card's memory, so ours comes from it: fresh, and not yet shared.
        with self._jax.default_device(self._gpu):
            return self._jax.numpy.zeros(shape, dtype, device=self._gpu)

    def answer(self, *arrays: Any) -> tuple[Any, ...]:
        if self._gpu is None:
            return tuple(self._adopt(x) if isinstance(x, np.ndarray) else x for x in arrays)
        # JAX has no current stream that could be ordered after ours.
        _core.synchronize_default_stream(self._gpu.local_hardware_id)
        return arrays

    def _adopt(self, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype.name != "bfloat16":
            return self._jax.dlpack.from_dlpack(array)
        return self._adopt(array.view(np.uint16)).view(array.dtype)  # NumPy exports no bfloat16.


def framework_of(logits: Any, name: str = "logits") -> Framework:
    """The framework that the results of a call belong to, by its first argument."""
    if _is(logits, "torch", "Tensor"):
        from transduct._arrays.torch_tensors import Torch

        return Torch(logits)
    if _is(logits, "cupy", "ndarray"):
        return _Cupy(logits)
    if _is(logits, "jax", "Array"):
        return _Jax(logits, name)
    if not isinstance(logits, np.ndarray) and _on_cuda(logits):
        raise TypeError(f"{name} on a GPU must be a PyTorch, CuPy or JAX array")
    return Framework()
